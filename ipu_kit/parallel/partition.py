"""Tensor parallelism, the pass behind `shard`: cuts weights, and the operators around them, over a mesh of IPUs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ipu_kit.errors import Problem, warn
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.relayout import state_name
from ipu_kit.parallel.mesh import DimsMapping, Mesh
from ipu_kit.parallel.propagation import Sharding, propagate
from ipu_kit.parallel.splitting import split_graph
from ipu_kit.parallel.spmd import WHOLE, ShardingError, TensorSpec


def partition(graph: Graph, mesh: Sequence[int] | None, *, pipelined: bool) -> Graph:
    """Shard k of an operator runs k IPUs past its own, and execution then returns."""
    if not any(node.settings.get("shard") for node in graph.nodes):
        return graph
    result = graph.copy()
    grid = Mesh(tuple(mesh or ()))
    pins = _pins(graph, grid, result.problems)
    sharding = propagate(graph, grid, pins, pipelined=pipelined)
    conflicts = _stage_conflicts(graph, sharding) if pipelined else []
    if conflicts:
        result.problems += conflicts
        return result
    _warn_of_idle_shards(graph, pins, sharding)
    return split_graph(result, grid, sharding)


def _pins(graph: Graph, mesh: Mesh, problems: list[Problem]) -> dict[str, DimsMapping]:
    """The dims_mapping of each initializer that the user has sharded."""
    asking: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for name in node.settings.get("shard", ()):
            asking[name].append(node)
    pins = {}
    for name, nodes in asking.items():
        (tensor,) = graph.state[name].layout.tensors
        # The deepest setting is the one in force where the weight is read.
        nodes = [node for node in nodes if tensor in node.inputs] or nodes[:1]
        mapping, *others = dict.fromkeys(tuple(node.settings["shard"][name]) for node in nodes)
        if tensor not in graph.weights:
            fault = ("the model does not read it as a weight.", "Remove it from `shard`.")
        elif others:
            fault = (
                f"another scope that shares it has {list(others[0])}.",
                "Give a tied weight one mapping.",
            )
        else:
            fault = _misfit(graph.types[tensor].shape, mapping, mesh.shape)
        if any(fault):
            message = f"{name!r} cannot be sharded as {list(mapping)}: {fault[0]}"
            problems.append(nodes[0].problem("config", message, fault[1]))
        else:
            pins[tensor] = tuple(dim if dim != WHOLE and mesh.shape[dim] > 1 else WHOLE for dim in mapping)
    return pins


def _misfit(shape: tuple[int, ...], mapping: DimsMapping, mesh: tuple[int, ...]) -> tuple[str, str]:
    """Why `mapping` does not fit, and the fix; both empty if it does."""
    if not mesh:
        return "the strategy has no mesh.", "Set `mesh`, such as [2] for two IPUs."
    try:
        TensorSpec(shape, mapping).check_fits(mesh)
    except ShardingError as error:
        return str(error), "Give each axis a mesh dim of its own, or -1 to keep it whole."
    for axis, (size, dim) in enumerate(zip(shape, mapping)):
        if dim != WHOLE and size < mesh[dim]:
            reason = f"axis {axis} of its shape {list(shape)} is too short for {mesh[dim]} shards."
            return reason, "Shard another axis, or use a smaller mesh."
    return "", ""


def _stage_conflicts(graph: Graph, sharding: Sharding) -> list[Problem]:
    data_nodes = list(graph.data_nodes())
    split = [node for node in data_nodes if node in sharding.splits]
    if split and any(node.placement.chunk_id is not None for node in data_nodes):
        message = (
            "Sharded weights cannot be pipelined with `chunk_id`: the shards' results return to the first "
            "shard's IPU, and within a chunk data only moves to higher IPUs."
        )
        return [
            split[0].problem(
                "config", message, "Drop `chunk_id` and `chunks_per_ipu`, or turn pipelining off."
            )
        ]
    first_in_stage = {node.placement.stage: node for node in reversed(split)}
    return [
        node.problem(
            "config",
            f"This is sharded and set to stage {stage}, but a stage cannot span IPUs.",
            "Drop `stage` and cut with `ipu` alone, so that each shard gets a stage, or turn pipelining off.",
        )
        for stage, node in first_in_stage.items()
        if stage is not None
    ]


def _warn_of_idle_shards(graph: Graph, pins: Mapping[str, DimsMapping], sharding: Sharding) -> None:
    """A weight that is joined before any input meets it ends up on one IPU after all."""
    data_nodes = set(graph.data_nodes())
    read_in_blocks: set[str] = set()
    for node in reversed(graph.nodes):
        if node in sharding.splits and (node in data_nodes or not read_in_blocks.isdisjoint(node.outputs)):
            read_in_blocks.update(node.inputs)
    for tensor in pins:
        if tensor in sharding.mappings and tensor not in read_in_blocks:
            warn(
                f"Sharding {state_name(graph, tensor)!r} saves no memory: the operator that applies it to "
                "the inputs cannot be split along that axis, so the blocks are joined on one IPU."
            )
