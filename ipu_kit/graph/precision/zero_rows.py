"""Keeps gradients finite in fp16 where only an epsilon stands between an operator and its pole.

For a row of zeros, `x / max(norm, 1e-12)` multiplies the gradient by 1e12. In fp32 the zeros cancel that further
back. In fp16 it is infinite by then, and makes NaN of them. No forward result changes here.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

from ipu_kit.graph import ops
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.gradients import tensors_with_gradients
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.lowering.value import Value
from ipu_kit.graph.precision.values import MOVES, Values

_LARGEST_EPSILON = 1e-3
_LARGEST_GAIN = 2048.0  # Beyond it, little of fp16's range is left for the gradient and the loss scale.
_KEEP_ZERO = MOVES | ops.POOLS | ops.REDUCTIONS | {"Abs", "Dropout", "Gelu", "GeluErf", "LeakyRelu", "Neg"}
_KEEP_ZERO |= {"Div", "Scale", "Swish", "Tanh"}


def norms_of_zero_rows(values: Values) -> set[Node]:
    """The normalisations whose epsilon is too small for fp16, where a whole row may be zero."""
    graph = values.graph
    zero = {port.tensor for port in graph.inputs}
    zero.update(name for name, size in values.sizes.items() if not size)
    nodes = set()
    for node in graph.nodes:
        is_zero = [name in zero for name in values.operands[node]]
        if node.op in ops.NORMS:
            if is_zero[0] and node.attrs.get("epsilon", 1e-5) < _LARGEST_GAIN**-2:
                nodes.add(node)
        elif _may_be_zero(graph, node, is_zero):
            zero.update(node.outputs)
    return nodes


def _may_be_zero(graph: Graph, node: Node, is_zero: list[bool]) -> bool:
    if node.op == "Relu" or not is_zero:
        return True
    if node.op in ops.GATHERS:  # A table may have a row of zeros for padding.
        return is_zero[0] or node.inputs[1] not in graph.constants
    if node.op in ops.PRODUCTS:
        return any(is_zero[:2]) and all(is_zero[2:])
    if node.op in ("Mul", "Where"):
        return any(is_zero)
    return all(is_zero) if node.op in ("Add", "Concat", "Sub") else node.op in _KEEP_ZERO and is_zero[0]


def bound_gradients(values: Values, half: Container[Node]) -> Graph:
    """The graph itself, if none of the `half` nodes needs it."""
    graph, at_guard = values.graph, _values_at_guards(values)
    norms = norms_of_zero_rows(values)
    if not at_guard and not norms:
        return graph
    emitter, has_gradient = Emitter(graph), tensors_with_gradients(graph)
    for node in graph.nodes:
        inputs = [Value(emitter.at(node), name) for name in node.inputs]
        if node in half and node in norms and node.op != "BatchNormalization":
            if node.inputs[0] in has_gradient:
                inputs[0] = _scaled_zero_rows(inputs[0], node.attrs["epsilon"])
        elif node in half and not at_guard.keys().isdisjoint(node.inputs):
            inputs = _bounded(values, node, inputs, at_guard, has_gradient)
        names = tuple(each.name for each in inputs)
        emitter.keep(node if names == node.inputs else replace(node, inputs=names))
    return graph if len(emitter.graph.nodes) == len(graph.nodes) else emitter.graph


def _scaled_zero_rows(x: Value, epsilon: float) -> Value:
    is_zero = x.detach().op("Abs").reduce("Max", range(1, x.rank), keepdims=1).equals(0)
    return x * is_zero.where(x.constant(math.sqrt(epsilon)), 1)


def _bounded(
    values: Values, node: Node, inputs: list[Value], at_guard: dict[str, float], has_gradient: Container[str]
) -> list[Value]:
    if node.op in ("Div", "Mul"):
        # Zero times any factor is zero, so there the gradient may pass as through a factor of 1.
        index = 1 if node.op == "Div" or node.inputs[1] in at_guard else 0
        x, factor = inputs[1 - index], inputs[index]
        gain = at_guard.get(factor.name, 1.0) ** (-1 if node.op == "Div" else 1)
        if gain > _LARGEST_GAIN and x.name in has_gradient and x.name not in at_guard:
            size = factor.detach().op("Abs")
            steep = (
                size.op("Less", 1 / _LARGEST_GAIN) if node.op == "Div" else size.op("Greater", _LARGEST_GAIN)
            )
            inputs[index] = (steep & x.equals(0)).where(1, factor)
        return inputs
    x, power = inputs[0], 0.0 if node.op == "Log" else _exponent(values, node)
    has_pole = (
        power is not None and 0 <= power < 1 and at_guard.get(x.name, 1.0) ** (power - 1) > _LARGEST_GAIN
    )
    if has_pole and x.name in has_gradient:
        inputs[0] = x.op("Less", 1.002 * at_guard[x.name]).where(x.detach(), x)
    return inputs


def _exponent(values: Values, node: Node) -> float | None:
    return values.scalar(node.inputs[1]) if node.op == "Pow" else {"Reciprocal": -1, "Sqrt": 0.5}.get(node.op)


def _values_at_guards(values: Values) -> dict[str, float]:
    """For each tensor made from `x + epsilon` or `max(x, epsilon)`, its value where x is zero."""
    found: dict[str, float] = {}
    for node in values.graph.nodes:
        operands = values.operands[node]
        known = [found[name] for name in operands if name in found]
        if node.op in ("Add", "Clip", "Max"):
            known = [each for each in map(values.scalar, operands) if each and 0 < each <= _LARGEST_EPSILON]
            value = min(known, default=None)
        elif not known:
            continue
        elif node.op in MOVES or (node.op == "Mul" and len(known) == 2):
            value = math.prod(known) if node.op == "Mul" else known[0]
        elif node.op == "Div" and (numerator := values.scalar(node.inputs[0])):
            value = abs(numerator) / known[0]
        else:
            power = _exponent(values, node)
            value = known[0] ** power if power is not None and abs(power) <= 1 else None
        if value:
            found.update(dict.fromkeys(node.outputs, value))
    return found
