"""Memory totals: adds a survey up for each IPU and for each scope."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ipu_kit.graph.ir import Node, Scope
from ipu_kit.plan.hardware import least_code, most_code
from ipu_kit.plan.loads import Load, combined, lower_bound, upper_bound
from ipu_kit.plan.result import IpuMemory, ScopeMemory
from ipu_kit.plan.setup import Setup
from ipu_kit.plan.survey import Survey
from ipu_kit.plan.traffic import received_bytes


def stash_depth(position: int, stages: int, setup: Setup) -> int:
    """How many micro-batches lie between a stage's forward and backward pass."""
    return 2 * (stages - 1 - position) + 1 if setup.pipelined and setup.training else 1


def ipu_memory(found: Survey, setup: Setup, count: int) -> list[IpuMemory]:
    """For `count` IPUs, the spare ones included."""
    depths, received = _depths(found, setup), received_bytes(found, setup)
    nodes: dict[int, list[Node]] = defaultdict(list)
    for node in found.graph.nodes:
        nodes[node.placement.ipu].append(node)
    result = []
    for ipu in range(count):
        loads = [(found.loads[node], depths[node]) for node in nodes[ipu]]
        total = combined(load for load, _ in loads)
        total.temporaries += received[ipu]
        result.append(_bounded(ipu, total, loads, setup))
    return result


def scope_memory(found: Survey, setup: Setup) -> list[ScopeMemory]:
    """Every scope with all that is inside it, in program order."""
    depths = _depths(found, setup)
    paths: dict[Scope, tuple[str, ...]] = {}
    nodes: dict[tuple[str, ...], list[Node]] = defaultdict(list)
    for node in found.graph.nodes:
        if node.scope not in paths:
            paths[node.scope] = node.scope.path
        for depth in range(1, len(paths[node.scope]) + 1):
            nodes[paths[node.scope][:depth]].append(node)
    result = []
    for path, inside in nodes.items():
        total = combined(found.loads[node] for node in inside)
        kept = total.stashed + sum(found.loads[node].kept * depths[node] for node in inside)
        ipus = tuple(sorted({node.placement.ipu for node in inside}))
        activations = kept if setup.training else total.stashed + total.live
        result.append(
            ScopeMemory(
                ".".join(path),
                ipus,
                total.weights,
                total.gradients,
                total.optimizer_state,
                activations,
                total.flops,
            )
        )
    return result


def _depths(found: Survey, setup: Setup) -> dict[Node, int]:
    stages = 1 + max(found.positions.values(), default=0)
    return {node: stash_depth(position, stages, setup) for node, position in found.positions.items()}


def _bounded(ipu: int, total: Load, loads: Sequence[tuple[Load, int]], setup: Setup) -> IpuMemory:
    stashes = total.stashed + sum(load.kept * depth for load, depth in loads if depth > 1)
    activations = total.stashed + _peak([(load.kept, load.live, depth) for load, depth in loads])
    least = _peak([(load.least_kept, load.least_live, depth) for load, depth in loads])
    in_use = bool(loads)
    return IpuMemory(
        ipu=ipu,
        weights=total.weights,
        gradients=total.gradients,
        optimizer_state=total.optimizer_state,
        activations=activations,
        stashes=stashes,
        constants=total.constants,
        temporaries=total.temporaries,
        code_low=in_use * int(least_code(total.operators)),
        code_high=in_use * int(most_code(total.operators)),
        low=in_use * int(lower_bound(total, least, accumulating=setup.accumulating)),
        high=in_use * int(upper_bound(total, activations)),
        off_chip=total.off_chip,
        cache=total.cache,
    )


def _peak(steps: Sequence[tuple[int, int, int]]) -> int:
    """Stashes are always there. Other kept activations pile up in program order, and go in reverse."""
    stashed = piled = peak = 0
    for kept, live, depth in steps:
        if depth > 1:
            stashed += kept * depth
        else:
            piled += kept
        peak = max(peak, piled + live)
    return stashed + peak
