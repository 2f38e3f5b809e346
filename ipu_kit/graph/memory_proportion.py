"""Passes `available_memory_proportion` on to the operators whose planners read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ipu_kit.graph import ops
from ipu_kit.graph.ir import Graph, Node

ATTRIBUTE = "__available_memory"


def set_memory_proportions(graph: Graph, default: float | Sequence[float] | None) -> Graph:
    """A scope's setting comes first, then the model's own attribute, then `default`, which may be per IPU."""
    per_ipu = [] if default is None else [default] if isinstance(default, (int, float)) else list(default)

    def annotated(node: Node) -> Node:
        fallback = per_ipu[min(node.placement.ipu, len(per_ipu) - 1)] if per_ipu else None
        value = node.settings.get("available_memory_proportion", node.attrs.get(ATTRIBUTE, fallback))
        return node if value is None else replace(node, attrs={**node.attrs, ATTRIBUTE: float(value)})

    result = graph.copy()
    result.nodes = [annotated(node) if node.op in ops.PLANNED else node for node in graph.nodes]
    return result
