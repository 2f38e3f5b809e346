"""Cut points: divides a model wherever a `scopes` entry can cut it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ipu_kit.graph.ir import Graph, Node, Placement, Scope
from ipu_kit.graph.placement import scopes_entered
from ipu_kit.graph.scope_settings import LOSS_SCOPE, ScopeTable, Settings
from ipu_kit.graph.tied_tables import sparse_readers
from ipu_kit.plan.loads import Load, combined
from ipu_kit.plan.survey import Survey
from ipu_kit.strategy.scope_patterns import split_path
from ipu_kit.strategy.scope_settings import CUT_SETTINGS


@dataclass
class Unit:
    """The nodes from one possible cut to the next."""

    pattern: str | None  # matches the scope that starts here, and nothing else
    pin: Settings  # the cut settings that the user gave it
    is_cut_already: bool = False
    load: Load = field(default_factory=Load)
    crossing: int = 0  # the bytes that a cut before it would copy
    entry: int = 0  # the part of those that no later node is charged for keeping
    tied_to: list[int] = field(default_factory=list)  # earlier units that read one of its weights
    tied_gradients: int = 0  # the bytes of those weights' gradients that a pipeline would stash for them


def find_units(graph: Graph, patterns: Mapping[str, Settings]) -> tuple[list[Unit], Graph]:
    """`graph` has been through `assign_ipus`. It comes back uncut, with each node's unit as its chunk_id."""
    table, entries = ScopeTable(patterns), list(scopes_entered(graph))
    nameable = _nameable_scopes(graph, entries)
    units: list[Unit] = []
    placements: dict[Node, Placement] = {}
    base = 0  # the IPU by the user's cuts alone, from which an expert's is an offset
    for node, entered in entries:
        outside = [scope for scope in entered if not _is_detour(scope, table)]
        given = _cuts_of(outside, table)
        base = given.get("ipu", base)
        chain = node.scope.chain()
        pin = {**_cuts_of([scope for scope in chain if not _is_detour(scope, table)], table), **given}
        pattern = next((str(scope) for scope in outside if scope in nameable), None)
        if not units or given or (pattern is not None and (not pin or pin != units[-1].pin)):
            units.append(Unit(pattern, pin, is_cut_already="ipu" in given))
        placements[node] = Placement(max(node.placement.ipu - base, 0), chunk_id=len(units) - 1)
    uncut = graph.copy()
    uncut.nodes = [replace(node, placement=placements.get(node, Placement())) for node in graph.nodes]
    return units, uncut


def measure_units(units: Sequence[Unit], found: Survey) -> None:
    """`found` surveys the graph from `find_units`, after the passes."""
    loads: dict[int, list[Load]] = defaultdict(list)
    visits: dict[str, list[int]] = defaultdict(list)
    for node in found.graph.nodes:
        index = _unit_of(node)
        loads[index].append(found.loads[node])
        weights = [
            name for name in node.inputs if name in found.graph.weights and _ties(found.graph, name, node)
        ]
        for name in (*weights, *found.buffers.of((*node.inputs, *node.outputs))):
            visits[name].append(index)
    sparse = {node.inputs[0] for node in sparse_readers(found.graph)}
    for index, unit in enumerate(units):
        unit.load = combined(loads[index])
    for name, indices in visits.items():
        first = min(indices)
        if name in found.graph.weights:
            for index in set(indices) - {first}:
                units[index].tied_to.append(first)
                if name in found.with_gradient and name not in sparse:
                    units[index].tied_gradients += found.buffers.size(name)
            continue
        size, keeper = found.buffers.size(name), found.keepers.get(name)
        for index in range(first + 1, max(indices) + 1):
            units[index].crossing += size
            units[index].entry += size if keeper is None or _unit_of(keeper) < index else 0


def _ties(graph: Graph, weight: str, reader: Node) -> bool:
    """A fixed buffer does not: where several IPUs read it, it becomes a constant."""
    entry = graph.state.get(weight)
    return entry is None or entry.is_parameter or entry.value is None or reader.op == "BatchNormalization"


def _unit_of(node: Node) -> int:
    return node.placement.chunk_id or 0


def _is_detour(scope: Scope, table: ScopeTable) -> bool:
    return any("ipu_offset" in table.own(link) for link in scope.chain())


def _cuts_of(scopes: Sequence[Scope], table: ScopeTable) -> dict[str, int]:
    return {key: value for scope in scopes for key, value in table.own(scope).items() if key in CUT_SETTINGS}


def _nameable_scopes(graph: Graph, entries: Sequence[tuple[Node, list[Scope]]]) -> set[Scope]:
    """The scopes that hold work, are entered once, and whose path as a pattern matches only them."""
    entered = Counter(scope for _, scopes in entries for scope in scopes)
    owners = Counter(
        path
        for scope in {*graph.scopes, *entered}
        if scope.name
        for path in {scope.path, *scope.module_paths}
    )
    occupied = {link for scope in {node.scope for node, _ in entries} for link in scope.chain()}
    return {
        scope
        for scope in occupied
        if scope.name
        and entered[scope] == owners[scope.path] == 1
        and scope.path[0] != LOSS_SCOPE
        and split_path(str(scope)) == scope.path
        and not any(character in str(scope) for character in "*{")
    }
