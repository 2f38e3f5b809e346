"""Activation checkpointing: the pass behind the `recompute` setting, in whichever form PopART accepts for the build.

Without pipelining the nodes are marked Recompute. A pipeline refuses that mark, so there PopART is told to recompute
everything from each stage's inputs and from Identity checkpoints. No other node may be a checkpoint: PopART stashes
every checkpoint that the backward pass depends on, however indirectly, and fails unless a recomputed node reads it.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

from ipu_kit.errors import Problem
from ipu_kit.graph import ops
from ipu_kit.graph.factors import stashes_weights
from ipu_kit.graph.ir import Graph, Node, Scope
from ipu_kit.graph.random_draws import draws_to_keep, with_repeatable_draws
from ipu_kit.graph.scope_settings import ScopeTable, Settings
from ipu_kit.graph.stages import stage_ipus, stage_positions
from ipu_kit.graph.tied_tables import SPARSE, sparse_readers
from ipu_kit.graph.transfers import KEEP_IDENTITY
from ipu_kit.graph.updates import updates

ATTRIBUTE = "__recompute_output_in_backward_pass"
CHECKPOINT, RECOMPUTE = 1, 2  # popart.RecomputeType
_SIDE_EFFECTS = ops.SIDE_EFFECTS | {"PrintTensor"}
_UNSCOPED, _KEPT = "unscoped", "kept"


def automatic_mode(graph: Graph, asked: str | None, *, pipelined: bool) -> str | None:
    """The `auto_recomputation` that the session needs for the marks on `graph`."""
    if not graph.training:
        return None
    if asked not in (None, "NoRecompute"):
        return asked
    if not pipelined:
        return None
    is_wasteful = may_recompute_unasked(graph, asked) and (
        any(SPARSE in node.settings for node in graph.nodes) or stashes_weights(graph)
    )
    return "Pipeline" if is_wasteful or any(map(_wishes_recomputation, graph.nodes)) else None


def may_recompute_unasked(graph: Graph, asked: str | None) -> bool:
    """A pipeline does so where it would stash whole weights. A stage that reads a written buffer cannot run twice."""
    return asked is None and not updates(graph)


def recompute_for_loss_scaling(graph: Graph, asked: str | None) -> Graph:
    """A pipeline with automatic loss scaling needs it if the loss's IPU also trains weights in another stage.

    In any other mode PopART stashes the loss scale between them, and then finds no order for its operators.
    """
    loss = graph.producers().get(graph.loss or "")
    if loss is None or automatic_mode(graph, asked, pipelined=True) == "Pipeline":
        return graph
    positions, consumers = stage_positions(graph), graph.consumers()
    readers = [consumers[name] for name, weight in graph.weights.items() if weight.trainable]
    firsts = [min(nodes, key=positions.__getitem__) for nodes in readers if nodes]
    # Other IPUs are sent the scale from the loss's stage.
    if len({positions[node if node.placement.ipu == loss.placement.ipu else loss] for node in firsts}) < 2:
        return graph
    if may_recompute_unasked(graph, asked):
        wishing = replace(loss, settings={**loss.settings, "recompute": True})
        return replace(graph.copy(), nodes=[wishing if node is loss else node for node in graph.nodes])
    message = (
        f"The pipeline returns to IPU {loss.placement.ipu} for its loss. There PopART can scale the loss "
        "automatically only with Pipeline recomputation."
    )
    fix = "Set auto_recomputation to 'Pipeline', or loss_scaling to a number."
    return replace(graph.copy(), problems=[*graph.problems, Problem("config", message, fix)])


def stages_that_wait_for_last(graph: Graph, *, scales_loss: bool) -> set[int]:
    """The earlier stages of the last one's IPU whose backward passes take up something of the last one's.

    That is its share of a tied weight's gradient, or its statistics for automatic loss scaling.
    """
    positions, consumers, sparse = stage_positions(graph), graph.consumers(), sparse_readers(graph)
    ipus = stage_ipus(graph)
    last, waiting = len(ipus) - 1, set()
    training: set[int] = set()
    for name in (name for name, weight in graph.weights.items() if weight.trainable):
        training.update(positions[node] for node in consumers[name] if node.placement.ipu == ipus[last])
        stages = {positions[node] for node in consumers[name] if node not in sparse}
        if last in stages:
            waiting.add(min(stages))
    if scales_loss and last in training:
        waiting.add(min(training))
    return waiting - {last}


def restore_problems(graph: Graph, *, scales_loss: bool) -> list[Problem]:
    """Pipeline recomputation restores the last stage's inputs for each of those stages, and can for only one."""
    stages = sorted(stages_that_wait_for_last(graph, scales_loss=scales_loss))
    message = (
        f"The last stage shares weights{', or the automatic loss scale,' * scales_loss} with stages {stages} of its "
        "IPU. PopART recomputes such a pipeline only if that is one stage."
    )
    fix = "Cut so that it is, or drop `recompute` and set auto_recomputation to 'NoRecompute'"
    return [Problem("placement", message, f"{fix}{' and loss_scaling to a number' * scales_loss}.")] * (
        len(stages) > 1
    )


def _wishes_recomputation(node: Node) -> bool:
    return bool(node.settings.get("recompute", node.attrs.get(ATTRIBUTE) == RECOMPUTE))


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
    if pipelined and mode is not None and not graph.problems:
        graph = with_repeatable_draws(graph, mode)
    wishing = [node for node in graph.nodes if "recompute" in node.settings]
    if not graph.training or not (wishing or mode == "Pipeline"):
        return graph
    if mode is not None and not recomputes_unmarked(mode, pipelined=pipelined):
        graph.problems += [_mixed_modes(node, mode, pipelined) for node in wishing[:1]]
        return graph

    regions = _regions(graph, ScopeTable(patterns), everywhere=mode is not None)
    data_nodes = set(graph.data_nodes())
    if mode == "Pipeline":
        regions = {node: _KEPT if region is None else region for node, region in regions.items()}
        marks = {node: CHECKPOINT if node.op in ops.SIDE_EFFECTS else None for node in graph.nodes}
    else:
        if mode is None:
            regions = {node: None if graph.loss in node.outputs else regions[node] for node in graph.nodes}
        marks = {
            node: _mark(regions[node], node in data_nodes, automatic=mode is not None) for node in regions
        }
    graph.nodes = _with_checkpoints(graph, regions, marks, data_nodes, pipelined=pipelined)
    if mode == "Pipeline":
        _copy_anchored_inputs(graph)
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
    return CHECKPOINT if region is None and reads_data else None


def _copy_anchored_inputs(graph: Graph) -> None:
    """PopART restores a stashed input in place, which it cannot do for an anchor."""
    consumers, inputs = graph.consumers(), {port.tensor for port in graph.inputs}
    for index, port in enumerate(graph.outputs):
        if port.tensor in inputs and consumers[port.tensor]:
            reader, copy = consumers[port.tensor][0], f"{port.tensor}@output{index}"
            graph.types[copy] = graph.types[port.tensor]
            graph.nodes.append(
                Node("Identity", (port.tensor,), (copy,), scope=reader.scope, placement=reader.placement)
            )
            graph.outputs[index] = replace(port, tensor=copy)


def _place(node: Node) -> tuple[int | None, int]:
    return node.placement.stage, node.placement.ipu


def _with_checkpoints(
    graph: Graph,
    regions: Mapping[Node, Hashable],
    marks: Mapping[Node, int | None],
    data_nodes: set[Node],
    *,
    pipelined: bool,
) -> list[Node]:
    producers = graph.producers()
    nodes: list[Node] = []
    copies: dict[str, str] = {}
    draws = draws_to_keep(graph) if pipelined else set()

    def is_made_near(name: str, reader: Node) -> bool:
        return producers.get(name) in data_nodes and _place(producers[name]) == _place(reader)

    def leaves_region(name: str, reader: Node) -> bool:
        region = regions[producers[name]] if is_made_near(name, reader) else None
        return region is not None and region != regions[reader]

    def follows_from_stash(name: str, reader: Node) -> bool:
        """By operators with one input. PopART may drop them all, and leave a stash that only a checkpoint reads."""
        while is_made_near(name, reader):
            reader = producers[name]
            name, *others = [each for each in reader.inputs if each and each not in graph.constants]
            if others:
                return False
            if leaves_region(name, reader) and regions[producers[name]] != _UNSCOPED:
                break
        return True

    def needs_checkpoint(name: str, reader: Node) -> bool:
        if name in draws:
            return _place(producers[name]) == _place(reader)
        if not leaves_region(name, reader):
            return False
        # What feeds the first layer, a mask above all, is larger than the stage's inputs from which it follows.
        return not pipelined or not (
            regions[producers[name]] == _UNSCOPED or follows_from_stash(name, reader)
        )

    def checkpoint(name: str, reader: Node) -> str:
        if name not in copies:
            output = copies[name] = f"{name}@checkpoint{len(copies)}"
            if name in graph.types:
                graph.types[output] = graph.types[name]
            identity = Node("Identity", (name,), (output,), {ATTRIBUTE: CHECKPOINT, **KEEP_IDENTITY})
            nodes.append(
                replace(identity, scope=reader.scope, settings=reader.settings, placement=reader.placement)
            )
        return copies[name]

    for node in graph.nodes:
        inputs = tuple(
            checkpoint(name, node) if needs_checkpoint(name, node) else name for name in node.inputs
        )
        attrs = {key: value for key, value in node.attrs.items() if key != ATTRIBUTE or not pipelined}
        attrs = attrs if marks[node] is None else {**attrs, ATTRIBUTE: marks[node]}
        nodes.append(replace(node, inputs=inputs, attrs=attrs))
    return nodes
