"""The scalar arithmetic that makes the objective out of its terms."""

from __future__ import annotations

import math
from dataclasses import replace

from ipu_kit.graph.ir import Graph


def with_fp32_objective(graph: Graph, *, has_fp32_scale: bool) -> Graph:
    """Run that arithmetic in fp32, as far back as each Nll, whose gradient takes an fp32 scale as it is.

    PopART fails if the gradient of one Cast goes to an Nll and to another term. With an fp32 scale, as in automatic
    loss scaling, it also widens the gradient of an fp16 loss, and fails at that for most operators.
    """
    scalars, tail = {graph.loss}, set()
    for node in reversed(graph.nodes):
        if node.op != "Nll" and not scalars.isdisjoint(node.outputs):
            tail.add(node)
            types = {name: graph.types[name] for name in node.inputs if name}
            scalars.update(
                name for name, type_ in types.items() if type_.is_float and math.prod(type_.shape) == 1
            )
    has_nll = any(node.op == "Nll" and not scalars.isdisjoint(node.outputs) for node in graph.nodes)
    if not (has_nll or has_fp32_scale):
        return graph
    nodes = [
        replace(node, settings={**node.settings, "precision": "fp32"}) if node in tail else node
        for node in graph.nodes
    ]
    return replace(graph.copy(), nodes=nodes)
