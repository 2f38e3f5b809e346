"""Static profiling: the memory and work of every node of a finished graph."""

from __future__ import annotations

from dataclasses import dataclass

from ipu_kit.graph import memory_proportion
from ipu_kit.graph.gradients import tensors_with_gradients
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.ops import MAYBE_VIEWS, PRODUCTS, VIEWS
from ipu_kit.graph.recompute import automatic_mode, recomputes_unmarked
from ipu_kit.graph.stages import stage_positions
from ipu_kit.plan.activations import Backward
from ipu_kit.plan.buffers import Buffers
from ipu_kit.plan.hardware import DEFAULT_MEMORY_PROPORTION, FP32_SLOWDOWN, MB
from ipu_kit.plan.liveness import live_bytes
from ipu_kit.plan.loads import Load
from ipu_kit.plan.operators import backward_passes, forward_flops
from ipu_kit.plan.replay import replayed_nodes
from ipu_kit.plan.setup import Setup
from ipu_kit.plan.stashes import Stashes
from ipu_kit.plan.variables import add_variables

# Given all the memory, a matmul's planner holds the operands twice, and small ones on several tiles each.
_SPREAD, _MOST_SPREAD = 8, 100 * MB
# The operands, of left, right and result, that each mode of serialisation cuts.
_SERIALIZED = {"input_channels": (0, 2), "output_channels": (1, 2), "reducing_dim": (0, 1)}


@dataclass(frozen=True)
class Survey:
    graph: Graph
    loads: dict[Node, Load]
    buffers: Buffers
    # The stages as PopART runs them: it merges neighbours that share an IPU.
    positions: dict[Node, int]
    with_gradient: set[str]
    keepers: dict[str, Node]  # the first node whose gradient, or recomputation, needs each kept buffer


def survey(graph: Graph, setup: Setup) -> Survey:
    loads = {node: Load() for node in graph.nodes}
    positions = stage_positions(graph)
    mode = automatic_mode(graph, setup.strategy.auto_recomputation, pipelined=setup.pipelined)
    replayed = replayed_nodes(graph, mode, pipelined=setup.pipelined) if setup.training else set()
    buffers = Buffers(graph, setup.row_share, replayed)
    with_gradient = tensors_with_gradients(graph) if setup.training else set()

    homes = positions if setup.pipelined else {node: node.placement.ipu for node in graph.nodes}
    backward = Backward(graph, buffers, with_gradient, replayed, homes)
    backward.add_to(loads, setup.row_share)
    if setup.pipelined:
        scales_loss = setup.strategy.loss_scaling == "auto"
        stashes = Stashes(graph, buffers, positions, with_gradient, mode, scales_loss=scales_loss)
        _add_stashes(stashes, positions, loads, setup)
    if not setup.training:
        for node, size in live_bytes(graph, buffers).items():
            loads[node].live = loads[node].rebuilt = size
    if (
        mode == "Standard" and not setup.pipelined
    ):  # PopART picks checkpoints on its own graph, and may do better.
        for load in loads.values():
            load.least_kept = load.least_live = 0

    ends_kept = recomputes_unmarked(mode, pipelined=setup.pipelined)
    rerun = backward.rerun - backward.last_segment() if ends_kept else backward.rerun
    for node, load in loads.items():
        gradient_passes = backward_passes(node, with_gradient) if backward.has_gradient(node) else 0
        _add_work(graph, node, load, gradient_passes + (node in rerun))
        _add_working_memory(graph, node, load, buffers, setup)
    add_variables(graph, setup, loads)
    keepers = {name: node for (name, _), node in backward.keepers.items()}
    return Survey(graph, loads, buffers, positions, with_gradient, keepers)


def _add_stashes(stashes: Stashes, positions: dict[Node, int], loads: dict[Node, Load], setup: Setup) -> None:
    """They replace what is kept in every stage but the last. A graph that is yet to be cut has no last stage."""
    last = max(positions.values(), default=0)
    stashing = {node for node in loads if setup.training and (positions[node] < last or last == 0)}
    for node in stashing:
        loads[node].kept = 0
    for stash in stashes:
        if stash.node in stashing and stash.depth == 2 * (last - positions[stash.node]) + 1:
            loads[stash.node].kept += stash.size
        elif stash.depth > 1:
            loads[stash.node].stashed += stash.size * stash.depth


def _add_work(graph: Graph, node: Node, load: Load, later_passes: int) -> None:
    flops = forward_flops(graph, node)
    if flops:
        is_half = graph.types[node.inputs[0]].dtype.itemsize <= 2
        load.forward_cost = flops * (1 if is_half else FP32_SLOWDOWN)
        load.flops, load.cost = flops * (1 + later_passes), load.forward_cost * (1 + later_passes)
    if node.op not in VIEWS and node.op not in MAYBE_VIEWS:
        load.operators = 1 + later_passes


def _add_working_memory(graph: Graph, node: Node, load: Load, buffers: Buffers, setup: Setup) -> None:
    inputs, outputs = buffers.of(node.inputs), buffers.made_by(node)
    least = [sum(map(buffers.least_size, names)) for names in (inputs, outputs)]
    load.operands = sum(least) if node.op in PRODUCTS else max(least)
    read, written = (sum(map(buffers.size, names)) for names in (inputs, outputs))
    load.temporaries = (
        (read + written if setup.training else 0) + written + _scratch(graph, node, buffers, setup)
    )


def _scratch(graph: Graph, node: Node, buffers: Buffers, setup: Setup) -> int:
    """The planner trades memory for speed, up to the proportion that it is allowed."""
    if node.op == "Gather":
        wanted = buffers.size(node.inputs[0])
    elif node.op in PRODUCTS:
        result = next(filter(None, node.outputs))
        sizes = [buffers.size(name) for name in (*node.inputs[:2], result)]
        if graph.types[result].dtype.itemsize == 2 and setup.option("partialsTypeMatMuls") != "half":
            sizes[2] *= 2
        for index in _SERIALIZED.get(node.attrs.get("__serialize_matmul_mode", ""), ()):
            sizes[index] //= node.attrs.get("__serialize_matmul_factor", 1)
        wanted = 2 * sum(sizes) + min(_SPREAD * sum(sizes), _MOST_SPREAD)
    else:
        return 0
    proportion = node.attrs.get(memory_proportion.ATTRIBUTE, DEFAULT_MEMORY_PROPORTION)
    return int(proportion * min(wanted, setup.target.capacity))
