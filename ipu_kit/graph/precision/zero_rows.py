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
# Padding cancels its gradient whatever the weights are, so there the usual epsilon of 1e-5 is handled too.
_LARGEST_GAIN_OF_PADDING = 128.0
_KEEP_ZERO = MOVES | ops.POOLS | ops.REDUCTIONS | {"Abs", "Dropout", "Gelu", "GeluErf", "LeakyRelu", "Neg"}
_KEEP_ZERO |= {"Div", "Relu", "Scale", "Swish", "Tanh"}


def norms_of_zero_rows(values: Values) -> set[Node]:
    """The normalisations whose epsilon is too small for fp16, where a whole row may be zero."""
    graph, nodes = values.graph, set()
    possible, padded = _zero_rows(values, only_padding=False), _zero_rows(values, only_padding=True)
    has_gradient = tensors_with_gradients(graph) if graph.training else set()
    for node in (node for node in graph.nodes if node.op in ops.NORMS):
        x, gain = node.inputs[0], (node.attrs.get("epsilon") or 1e-5) ** -0.5
        is_layer_norm = node.op == "GroupNormalization" and len(graph.types[x].shape) == 2
        is_padded = is_layer_norm and x in padded and x in has_gradient
        if x in possible and gain > (_LARGEST_GAIN_OF_PADDING if is_padded else _LARGEST_GAIN):
            nodes.add(node)
    return nodes


def _zero_rows(values: Values, *, only_padding: bool) -> set[str]:
    """The tensors that may have a row of zeros: from an input or a mask, or else also from a Relu or a table."""
    graph = values.graph
    zero = {port.tensor for port in graph.inputs}
    zero.update(name for name, size in values.sizes.items() if not size)
    for node in graph.nodes:
        is_zero = [name in zero for name in values.operands[node]]
        makes_zeros = node.op == "Relu" or (node.op in ops.GATHERS and node.inputs[1] not in graph.constants)
        if not is_zero or (makes_zeros and not only_padding) or _keeps_zero(node.op, is_zero):
            zero.update(node.outputs)
    return zero


def _keeps_zero(op: str, is_zero: list[bool]) -> bool:
    if op in ops.PRODUCTS or op == "GroupNormalization":  # The third operand is the bias.
        return is_zero[0] and all(is_zero[2:])
    if op in ("Mul", "Where"):
        return any(is_zero)
    return all(is_zero) if op in ("Add", "Concat", "Sub") else op in _KEEP_ZERO and is_zero[0]


def bound_gradients(values: Values, half: Container[Node]) -> Graph:
    """The graph itself, if none of the `half` nodes needs it."""
    graph, at_guard = values.graph, _values_at_guards(values)
    norms = norms_of_zero_rows(values)
    if not at_guard and not norms:
        return graph
    emitter, padded = Emitter(graph), _zero_rows(values, only_padding=True)
    largest_gains = {
        name: _LARGEST_GAIN_OF_PADDING if name in padded else _LARGEST_GAIN
        for name in tensors_with_gradients(graph)
    }
    for node in graph.nodes:
        inputs = [Value(emitter.at(node), name) for name in node.inputs]
        if node in half and node in norms and node.op != "BatchNormalization":
            if node.inputs[0] in largest_gains:
                inputs[0] = _scaled_zero_rows(inputs[0], node.attrs.get("epsilon") or 1e-5)
        elif node in half and not at_guard.keys().isdisjoint(node.inputs):
            inputs = _bounded(values, node, inputs, at_guard, largest_gains)
        names = tuple(each.name for each in inputs)
        emitter.keep(node if names == node.inputs else replace(node, inputs=names))
    return graph if len(emitter.graph.nodes) == len(graph.nodes) else emitter.graph


def _scaled_zero_rows(x: Value, epsilon: float) -> Value:
    is_zero = x.detach().op("Abs").reduce("Max", range(1, x.rank), keepdims=1).equals(0)
    return x * is_zero.where(x.constant(math.sqrt(epsilon)), 1)


def _bounded(
    values: Values,
    node: Node,
    inputs: list[Value],
    at_guard: dict[str, float],
    largest_gains: dict[str, float],
) -> list[Value]:
    """`largest_gains` has an entry for each tensor with a gradient."""
    if node.op in ("Div", "Mul"):
        # Zero times any factor is zero, so there the gradient may pass as through a factor of 1.
        index = 1 if node.op == "Div" or node.inputs[1] in at_guard else 0
        x, factor = inputs[1 - index], inputs[index]
        gain = at_guard.get(factor.name, 1.0) ** (-1 if node.op == "Div" else 1)
        largest = largest_gains.get(x.name, math.inf)
        if gain > largest and x.name not in at_guard:
            size = factor.detach().op("Abs")
            steep = size.op("Less", 1 / largest) if node.op == "Div" else size.op("Greater", largest)
            inputs[index] = (steep & x.equals(0)).where(1, factor)
        return inputs
    if node.op == "Atan2":
        y, x = inputs
        if at_guard.get(x.name, 1.0) < 1 / _LARGEST_GAIN and y.name in largest_gains:
            inputs[1] = ((x > 0) & x.op("Less", 1 / _LARGEST_GAIN) & y.equals(0)).where(1, x)
        return inputs
    x, power = inputs[0], 0.0 if node.op == "Log" else _exponent(values, node)
    gain = at_guard.get(x.name, 1.0) ** (power - 1) if power is not None and 0 <= power < 1 else 1.0
    if gain > _LARGEST_GAIN and x.name in largest_gains:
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
        if node.op in ("Add", "Clip", "Max", "Where"):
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
