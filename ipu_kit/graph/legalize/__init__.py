"""Legalisation: replaces each node that PopART would refuse, miscompute or find ruinous, going by `spec.limits`.

Lowering says what to compute, and the passes after it add nodes and change types. This runs once all that is
settled, so it also knows which tensors get a gradient.
"""

from __future__ import annotations

from ipu_kit.graph.ir import Graph
from ipu_kit.graph.legalize import element_types, masks, outputs, replacements
from ipu_kit.graph.legalize.rewriting import Survey, rewrite

# Each step sees the nodes that those before it made.
_STEPS = (
    element_types.pick_float32,
    replacements.pick,
    masks.pick,
    outputs.pick,
    element_types.pick,
)


def legalize(graph: Graph) -> Graph:
    survey = Survey(graph)
    for pick in _STEPS:
        forms = {node: form for node in survey.graph.nodes if (form := pick(survey, node))}
        if forms:
            survey = Survey(rewrite(survey.graph, forms))
    return survey.graph.copy()
