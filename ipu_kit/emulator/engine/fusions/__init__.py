"""Rewrites of a few neighbouring nodes, made just before code is generated."""

from __future__ import annotations

from typing import Collection

from ipu_kit.emulator.engine.fusions import convolution, in_place, linear, pooling, softmax
from ipu_kit.emulator.engine.fusions.rewriter import Rewriter, Rule
from ipu_kit.emulator.engine.model import Graph

# These change no result beyond float32 rounding.
_FOR_SPEED: list[Rule] = [
    linear.from_matmul,
    linear.from_gemm,
    linear.absorb_bias,
    convolution.absorb_batch_norm,
    convolution.pack,
    pooling.from_comparisons,
    pooling.before_relu,
    linear.absorb_activation,
    linear.pack,
]


def fuse(graph: Graph, keep: Collection[str]) -> Graph:
    """The tensors in `keep` survive with their values and gradients."""
    graph = Rewriter(graph, keep).apply(softmax.differentiate_directly)
    if not graph.options.floating_point_checks:
        for rule in _FOR_SPEED:
            graph = Rewriter(graph, keep).apply(rule)
    return in_place.donate_variables(graph, keep)
