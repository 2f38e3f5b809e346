"""The pass behind the `recompute` setting, in whichever form PopART accepts for the build.

Without pipelining the nodes are marked Recompute. A pipeline refuses that mark, so there PopART is told to
recompute everything, and what must be kept is marked Checkpoint.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph, Node, Scope
from ipu_kit.graph.scope_settings import ScopeTable, Settings

ATTRIBUTE = "__recompute_output_in_backward_pass"
CHECKPOINT, RECOMPUTE = 1, 2  # popart.RecomputeType
# Without the exclusions PopART would remove the Identity, and its mark with it.
_CHECKPOINT_ATTRIBUTES = {ATTRIBUTE: CHECKPOINT, "__exclude_patterns": ["PreUniRepl", "PostNRepl"]}
_SIDE_EFFECTS = frozenset({"Abort", "CopyVarUpdate", "PrintTensor"})
_UNSCOPED = "unscoped"


def automatic_mode(graph: Graph, asked: str | None, *, pipelined: bool) -> str | None:
    """The `auto_recomputation` that the session needs for the marks on `graph`."""
    if not graph.training:
        return None
    if asked not in (None, "NoRecompute"):
        return asked
    return "Pipeline" if pipelined and any(node.settings.get("recompute") for node in graph.nodes) else None


def recomputes_unmarked(mode: str | None, *, pipelined: bool) -> bool:
    """Whether PopART recomputes every node but the checkpoints."""
    return mode == ("Pipeline" if pipelined else "RecomputeAll")


def mark_recomputation(
    graph: Graph, patterns: Mapping[str, Settings], asked: str | None, *, pipelined: bool
) -> Graph:
    """`asked` is the strategy's `auto_recomputation`. The outputs of a recomputed scope become checkpoints."""
    graph = graph.copy()
    graph.nodes = [_with_mark_as_setting(node) for node in graph.nodes]
    mode = automatic_mode(graph, asked, pipelined=pipelined)
    wishing = [node for node in graph.nodes if "recompute" in node.settings]
    if not graph.training or not (wishing or mode == "Pipeline"):
        return graph
    if mode is not None and not recomputes_unmarked(mode, pipelined=pipelined):
        graph.problems += [_mixed_modes(node, mode, pipelined) for node in wishing[:1]]
        return graph

    regions = _regions(graph, ScopeTable(patterns), everywhere=mode is not None and mode == asked)
    if mode is None:
        regions = {node: None if graph.loss in node.outputs else regions[node] for node in graph.nodes}
    data_nodes = set(graph.data_nodes())
    if mode == "Pipeline":
        regions.update(dict.fromkeys(_read_on_return(graph, data_nodes)))
    marks = {
        node: _mark(regions[node], node in data_nodes, automatic=mode is not None) for node in graph.nodes
    }
    unrestorable = _unrestorable(graph, data_nodes) if mode == "Pipeline" else set()
    graph.nodes = _with_checkpoints(graph, regions, marks, data_nodes, unrestorable)
    return graph


def _with_mark_as_setting(node: Node) -> Node:
    """An ONNX file or a Builder may bring PopART's own mark, which a scope's setting overrides."""
    if node.attrs.get(ATTRIBUTE) != RECOMPUTE:
        return node
    attrs = {key: value for key, value in node.attrs.items() if key != ATTRIBUTE}
    return replace(node, attrs=attrs, settings={"recompute": True, **node.settings})


def _mixed_modes(node: Node, mode: str, pipelined: bool) -> Problem:
    return node.problem(
        "config",
        f"`recompute` is set here, but with auto_recomputation {mode!r} PopART chooses what to recompute.",
        f"Leave auto_recomputation out, or set it to {'Pipeline' if pipelined else 'RecomputeAll'!r}.",
    )


def _regions(graph: Graph, table: ScopeTable, *, everywhere: bool) -> dict[Node, Hashable]:
    """Nodes of one region are recomputed together. None is no region: the node's results are kept."""
    parents = {link.parent for scope in {node.scope for node in graph.nodes} for link in scope.chain()}

    def region(node: Node) -> Hashable:
        is_kept = node.op in _SIDE_EFFECTS or node.attrs.get(ATTRIBUTE) == CHECKPOINT
        if is_kept or not node.settings.get("recompute", everywhere):
            return None
        scope: Scope | None = node.settings.get("recompute_scope")
        if scope is None:
            return _UNSCOPED
        # `**` sets every leaf as well, and a checkpoint after each would leave nothing to recompute.
        repeats_parent = scope.parent is not None and table.own(scope.parent).get("recompute")
        return scope.parent if repeats_parent and scope not in parents else scope

    return {node: region(node) for node in graph.nodes}


def _mark(region: Hashable, reads_data: bool, *, automatic: bool) -> int | None:
    if not automatic:
        return None if region is None else RECOMPUTE
    # What is derived from weights alone is better recomputed than stashed once for each micro-batch.
    return CHECKPOINT if region is None and reads_data else None


def _read_on_return(graph: Graph, data_nodes: set[Node]) -> set[Node]:
    """Nodes with a reader in a later stage of the same IPU. PopART recomputes a node for one stage only."""
    consumers = graph.consumers()
    return {
        node
        for node in data_nodes
        for name in node.outputs
        for reader in consumers[name]
        if reader.placement.ipu == node.placement.ipu and reader.placement.stage != node.placement.stage
    }


def _unrestorable(graph: Graph, data_nodes: set[Node]) -> set[str]:
    """PopART restores a stashed tensor in place, which it cannot do for an anchor or in two stages of an IPU."""
    stages: dict[tuple[str, int], set[int | None]] = defaultdict(set)
    for node in data_nodes:
        for name in node.inputs:
            stages[name, node.placement.ipu].add(node.placement.stage)
    shared = {name for (name, _), readers in stages.items() if len(readers) > 1}
    streamed = {port.tensor for port in graph.inputs} | {name for node in data_nodes for name in node.outputs}
    return (shared | {port.tensor for port in graph.outputs}) & streamed - {""}


def _place(node: Node) -> tuple[int | None, int]:
    return node.placement.stage, node.placement.ipu


def _with_checkpoints(
    graph: Graph,
    regions: Mapping[Node, Hashable],
    marks: Mapping[Node, int | None],
    data_nodes: set[Node],
    unrestorable: set[str],
) -> list[Node]:
    producers = graph.producers()
    nodes: list[Node] = []
    copies: dict[tuple[str, int | None, int], str] = {}

    def needs_checkpoint(name: str, reader: Node) -> bool:
        producer = producers.get(name)
        if producer in data_nodes and _place(producer) == _place(reader) and regions[producer] is not None:
            return regions[producer] != regions[reader]
        return name in unrestorable and regions[reader] is not None

    def checkpoint(name: str, reader: Node) -> str:
        key = (name, *_place(reader))
        if key not in copies:
            output = copies[key] = f"{name}@checkpoint{len(copies)}"
            if name in graph.types:
                graph.types[output] = graph.types[name]
            identity = Node("Identity", (name,), (output,), _CHECKPOINT_ATTRIBUTES)
            nodes.append(
                replace(identity, scope=reader.scope, settings=reader.settings, placement=reader.placement)
            )
        return copies[key]

    for node in graph.nodes:
        inputs = tuple(
            checkpoint(name, node) if needs_checkpoint(name, node) else name for name in node.inputs
        )
        attrs = node.attrs if marks[node] is None else {**node.attrs, ATTRIBUTE: marks[node]}
        nodes.append(replace(node, inputs=inputs, attrs=attrs))
    return nodes
