"""Operators with several outputs, as PopART's automatic differentiation needs them.

If one output leads to the loss and gets no gradient, PopART drops the whole operator from the backward pass, with no
error. A router's TopK is the usual case: its indices choose the experts.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ipu_kit.graph.ir import Node
from ipu_kit.graph.legalize.rewriting import Form, Survey, again, limits_of, with_same_types
from ipu_kit.graph.lowering.indexing import take_along
from ipu_kit.graph.lowering.value import Value, concat


def pick(survey: Survey, node: Node) -> Form | None:
    if len(node.outputs) < 2 or not survey.is_differentiated(node):
        return None
    needed = limits_of(node).get("needs_gradient")
    lacking = [
        index
        for index, name in enumerate(node.outputs)
        if name and name not in survey.with_gradient and (name in survey.reaching_loss or index == needed)
    ]
    if not lacking:
        return None
    if limits_of(node) and node.op in _OWN_FORMS:
        return _OWN_FORMS[node.op]
    carrier = next(index for index, name in enumerate(node.outputs) if name in survey.with_gradient)
    return functools.partial(_with_every_gradient, lacking, carrier)


def _gathered(node: Node, x: Value, *others: Value) -> list[Value]:
    _, indices = again(node, x.detach(), *others)
    return [take_along(x, x.axis(node.attrs.get("axis", -1)), indices), indices]


def _dropout(node: Node, x: Value) -> list[Value]:
    factors = x.full(x.shape, 1).op("Dropout", ratio=node.attrs.get("ratio"))
    return [x * factors, factors > 0]


_OWN_FORMS: dict[str, Form] = {"Dropout": _dropout, "Sort": _gathered, "TopK": _gathered}


def _with_every_gradient(
    lacking: Sequence[int], carrier: int, node: Node, *inputs: Value | None
) -> list[Value]:
    """Floats get a gradient of zero. Integers cannot, so they come from a second run on detached inputs."""
    results = with_same_types(node, inputs)
    floats = [index for index in lacking if results[index].is_float]
    if floats:
        y = results[carrier]
        tails = [results[index].reshape([-1]).slice(0, 0, 1).cast(y.dtype) for index in floats]
        results[carrier] = concat([y.reshape([-1]), *tails], 0).slice(0, 0, y.size).reshape(y.shape)
    if len(floats) < len(lacking):
        twins = with_same_types(node, [x.detach() if x and x.is_float else x for x in inputs])
        for index in set(lacking).difference(floats):
            results[index] = twins[index]
    return results
