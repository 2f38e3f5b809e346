"""How many micro-batches to run at once."""

from __future__ import annotations

from typing import Collection, Mapping

from ipu_kit.emulator.engine.definition import Kernel, call_of
from ipu_kit.emulator.engine.inference import define
from ipu_kit.emulator.engine.model import Graph, Node

# Merging pays while the weights outweigh the activations, so the allowance grows with the weights.
_BASE_ALLOWANCE = 32 * 2**20
_ALLOWANCE_PER_WEIGHT_BYTE = 2
# With fewer weights than this, float16 micro-batches run one by one, and each is rounded exactly by itself.
_LEAST_WEIGHTS_TO_MERGE_HALVES = 2**16


def varying_tensors(graph: Graph) -> set[str]:
    """The tensors that may differ from one micro-batch to the next."""
    varying = {*graph.streams, *graph.updated}
    for node in graph.nodes:
        if not varying.isdisjoint(node.reads) or define(call_of(graph, node)).random:
            varying.update(node.writes)
    return varying


def largest_group(graph: Graph, varying: set[str], watched: Collection[str]) -> int:
    """The most micro-batches that may be stacked, within a bounded memory. Only rounding may change.

    The gradients of the `watched` tensors are needed for each micro-batch.
    """
    kernels = {node: define(call_of(graph, node)) for node in graph.nodes}
    if not _may_merge(graph, varying, watched) or not _statistics_are_private(graph, kernels, varying):
        return 1
    allocated = [name for node, kernel in kernels.items() if not kernel.view for name in node.writes]
    activations = sum(
        graph.types[name].storage_bytes for name in (*graph.streams, *allocated) if name in varying
    )
    weights = sum(graph.types[name].storage_bytes for name in (*graph.variables, *graph.constants))
    return max(1, (_BASE_ALLOWANCE + _ALLOWANCE_PER_WEIGHT_BYTE * weights) // max(activations, 1))


def _may_merge(graph: Graph, varying: set[str], watched: Collection[str]) -> bool:
    if graph.options.floating_point_checks or any(
        node.op in ("Branch", "CopyVarUpdate") for node in graph.nodes
    ):
        return False
    # Merging sums the gradient of a shared tensor before anything can round or anchor one micro-batch's.
    shared = graph.differentiated - varying
    if any(name == graph.loss or name in watched for name in shared):
        return False
    rounded = graph.types if graph.options.stochastic_rounding else shared
    weights = sum(graph.types[name].size for name in graph.trained)
    return weights >= _LEAST_WEIGHTS_TO_MERGE_HALVES or not any(graph.types[name].is_half for name in rounded)


def _statistics_are_private(graph: Graph, kernels: Mapping[Node, Kernel], varying: set[str]) -> bool:
    """Whether each operator can carry its running statistics from one micro-batch to the next by itself."""
    if not graph.training:
        return True
    pairs = [
        (node.inputs[source], node.outputs[target])
        for node, kernel in kernels.items()
        for source, target in kernel.statistics.items()
    ]
    uses = [*graph.anchors, *(name for node in kernels for name in node.reads)]
    return (
        sorted(pairs) == sorted(graph.statistics.items())
        and sum(name in graph.statistics for name in uses) == len(pairs)
        and all(new in varying and not graph.types[new].is_half for _, new in pairs)
    )
