"""Recomputation: which nodes PopART runs again in the backward pass."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.ops import NORMS
from ipu_kit.graph.recompute import ATTRIBUTE, CHECKPOINT, RECOMPUTE, recomputes_unmarked
from ipu_kit.plan.buffers import Buffers
from ipu_kit.plan.liveness import live_sets


def replayed_nodes(graph: Graph, mode: str | None, *, pipelined: bool) -> set[Node]:
    """`mode` is the session's `auto_recomputation`."""
    if mode is None:
        return {node for node in graph.nodes if node.attrs.get(ATTRIBUTE) == RECOMPUTE}
    if recomputes_unmarked(mode, pipelined=pipelined):
        return {node for node in graph.nodes if node.attrs.get(ATTRIBUTE) != CHECKPOINT}
    if pipelined:  # A pipeline treats the other modes alike: each stage starts again from its inputs.
        return set(graph.nodes)
    if mode == "NormOnly":
        return {node for node in graph.nodes if node.op in NORMS}
    return set(graph.nodes) - _standard_checkpoints(graph)


def _standard_checkpoints(graph: Graph) -> set[Node]:
    """In each of a series of ever shorter runs of nodes, Standard keeps what is live where that is least."""
    buffers = Buffers(graph, 1.0)
    sets = live_sets(graph, buffers)
    checkpoints: set[Node] = set()
    for length in _run_lengths(len(graph.nodes)):
        options = (set(held) for _, held in zip(range(length), sets))
        least = min(options, key=lambda held: sum(map(buffers.size, held)))
        checkpoints.update(buffers.producers[name] for name in least)
    return checkpoints


def _run_lengths(count: int) -> Iterator[int]:
    while count:
        length = min(count, math.isqrt(2 * count))
        count -= length
        yield length
