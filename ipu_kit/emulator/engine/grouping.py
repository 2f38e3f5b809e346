"""How many micro-batches to run at once."""

from __future__ import annotations

from typing import Collection, Mapping

from ipu_kit.emulator.engine.definition import Kernel
from ipu_kit.emulator.engine.model import Graph, Node

# Merging pays while the weights outweigh the activations, so the allowance grows with the weights.
_BASE_ALLOWANCE = 32 * 2**20
_ALLOWANCE_PER_WEIGHT_BYTE = 2


def largest_group(graph: Graph, kernels: Mapping[Node, Kernel], watched: Collection[str]) -> int:
    """The most micro-batches that may be stacked without changing any result, within a bounded memory."""
    varying = set(graph.streams)
    activation_bytes = 1
    for node, kernel in kernels.items():
        if kernel.random or not varying.isdisjoint(node.reads):
            varying.update(node.writes)
            activation_bytes += 0 if kernel.view else sum(each.carrier_bytes for each in kernel.types)
    if not _may_merge(graph, kernels, watched, varying):
        return 1
    weight_bytes = sum(graph.types[name].carrier_bytes for name in (*graph.variables, *graph.constants))
    return max(1, (_BASE_ALLOWANCE + _ALLOWANCE_PER_WEIGHT_BYTE * weight_bytes) // activation_bytes)


def _may_merge(
    graph: Graph, kernels: Mapping[Node, Kernel], watched: Collection[str], varying: set[str]
) -> bool:
    if graph.options.floating_point_checks or graph.options.stochastic_rounding:
        return False
    if graph.loss is None:
        return True
    # Merging sums the gradient of a shared tensor before anything can round or anchor one micro-batch's.
    shared = graph.differentiated - varying
    if graph.loss in shared or any(name in watched or graph.types[name].is_half for name in shared):
        return False
    return _statistics_are_private(graph, kernels, varying)


def _statistics_are_private(graph: Graph, kernels: Mapping[Node, Kernel], varying: set[str]) -> bool:
    """Whether each operator can carry its running statistics from one micro-batch to the next by itself."""
    carried = []
    for node, kernel in kernels.items():
        for source, target in kernel.statistics.items():
            name = node.inputs[source]
            if graph.statistics.get(name) != node.outputs[target] or node.inputs[0] not in varying:
                return False
            if graph.types[name].is_half:
                return False
            carried.append(name)
    uses = [*graph.anchors, *(name for node in kernels for name in node.reads)]
    return sum(name in graph.statistics for name in uses) == len(carried)
