"""Device placement: turns the `ipu`, `stage` and `chunk_id` cuts into an IPU for each node that reads an input."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ipu_kit.graph.ir import Graph, Node, Placement, Scope
from ipu_kit.graph.scope_settings import ScopeTable, Settings


def assign_ipus(graph: Graph, patterns: Mapping[str, Settings]) -> Graph:
    """Walk the program from IPU 0, and move at each cut. `stages.number_stages` completes the placement."""
    table = ScopeTable(patterns)
    current = Placement()
    placements: dict[Node, Placement] = {}
    for node, entered in scopes_entered(graph):
        cut: dict[str, int] = {}
        for scope in entered:
            if not _is_detour(scope, table):
                cut.update(_cut_of(table.own(scope)))
        current = _after_cut(current, cut)
        placements[node] = _with_detour(current, node.scope, table)
    result = graph.copy()
    result.nodes = [replace(node, placement=placements.get(node, node.placement)) for node in graph.nodes]
    return result


def scopes_entered(graph: Graph) -> Iterator[tuple[Node, list[Scope]]]:
    """Each node with the scopes entered since the one before it, those that hold no node included."""
    nodes = list(graph.data_nodes())
    occupied = {link for scope in {node.scope for node in nodes} for link in scope.chain()}
    order = {scope: position for position, scope in enumerate(graph.scopes)}
    empty = deque(scope for scope in graph.scopes if scope not in occupied)

    def empty_before(position: int) -> Iterator[Scope]:
        while empty and order[empty[0]] < position:
            yield empty.popleft()

    previous: set[Scope] = set()
    for node in nodes:
        chain = node.scope.chain()
        new = [link for link in chain if link not in previous]
        entered = [scope for link in new for scope in (*empty_before(order.get(link, 0)), link)]
        yield node, [*entered, *empty_before(node.scopes_before)]
        # Where entries are counted each scope is one: a loop over a ModuleList does not enter it again.
        previous = previous if node.scopes_before else set()
        previous.update(chain)


def _cut_of(settings: Settings) -> dict[str, int]:
    return {key: settings[key] for key in ("ipu", "stage", "chunk_id") if key in settings}


def _after_cut(current: Placement, cut: Mapping[str, int]) -> Placement:
    if not cut:
        return current
    moved = replace(current, **cut)
    # A stage lives on one IPU, so a move that names no stage leaves the number to `number_stages`.
    return replace(moved, stage=None) if moved.ipu != current.ipu and "stage" not in cut else moved


def _is_detour(scope: Scope, table: ScopeTable) -> bool:
    return any("ipu_offset" in table.own(link) for link in scope.chain())


def _with_detour(placement: Placement, scope: Scope, table: ScopeTable) -> Placement:
    """Inside an `ipu_offset` block, such as an expert, a move ends with its scope."""
    ipu, inside = placement.ipu, False
    for link in scope.chain():
        settings = table.own(link)
        inside = inside or "ipu_offset" in settings
        if inside:
            ipu = settings.get("ipu", ipu + settings.get("ipu_offset", 0))
    return placement if ipu == placement.ipu else replace(placement, ipu=ipu)
