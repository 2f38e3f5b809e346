"""Expansions of single operators whose own kernel, gradient or cost will not do. `spec.limits` gives each reason."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np

from ipu_kit.graph.dtypes import FLOAT32, Unsupported
from ipu_kit.graph.ir import Node
from ipu_kit.graph.legalize.rewriting import Form, Survey, again, limits_of
from ipu_kit.graph.lowering.indexing import take_along
from ipu_kit.graph.lowering.reductions import scan, shared_among
from ipu_kit.graph.lowering.rules import ints
from ipu_kit.graph.lowering.shaping import pad, strided
from ipu_kit.graph.lowering.value import Value, concat
from ipu_kit.spec import GRAPHCORE_DOMAIN

# With more values than this in a channel, the unbiased variance moves a gradient by less than 0.05% and 0.007%.
_FEW_VALUES = {"float16": 1024, "float32": 8192}
# Kept as it is for inference, where models such as MobileNetV3 have many.
_TORCH_HARD_SIGMOID = {"alpha": 1 / 6, "beta": 0.5}


def pick(survey: Survey, node: Node) -> Form | None:
    if not limits_of(node):
        return None
    if node.op in _WITH_GRADIENT and survey.is_differentiated(node):
        return _WITH_GRADIENT[node.op]
    return _ALWAYS.get(node.op)


def _unkeyed(node: Node) -> dict[str, Any]:
    """PopART takes two operators that differ only in these for the same, so each may be emitted with one value."""
    return {name: node.attrs.get(name, default) for name, default in limits_of(node)["unkeyed"].items()}


def _reversed_order(x: Value) -> Value:
    return -x if x.is_float else x.widened().graphcore("BitwiseNot").cast(x.dtype)


def _sort(x: Value, axis: int, descending: int) -> list[Value]:
    keys = _reversed_order(x) if descending else x
    values, indices = keys.multi_op("Sort", 2, domain=GRAPHCORE_DOMAIN, axis=x.axis(axis), stable=1)
    return [_reversed_order(values) if descending else values, indices]


def _top_k(node: Node, x: Value, k: Value) -> list[Value]:
    axis, largest = node.attrs.get("axis", -1), _unkeyed(node)["largest"]
    if k.scalar == x.shape[axis]:  # Only Sort keeps equal elements in their order.
        return _sort(x, axis, largest)
    values, indices = again(node, x if largest else _reversed_order(x), k, largest=1, sorted=1)
    return [values if largest else _reversed_order(values), indices]


def _cum_sum(node: Node, x: Value, axis: Value) -> Value:
    return scan(operator.add, 0, x, x.axis(ints(axis, "axis")[0]), **_unkeyed(node))


def _elu(node: Node, x: Value) -> Value:
    given = _unkeyed(node)
    # Min passes the gradient at zero, and Relu does not.
    return (x.op("Relu") + x.minimum(0).graphcore("Expm1") * given["alpha"]) * given.get("gamma", 1)


def _hard_sigmoid(node: Node, x: Value) -> Value:
    given = _unkeyed(node)
    return (x * given["alpha"] + given["beta"]).clip(0, 1)


def _hard_sigmoid_without_gradient(node: Node, x: Value) -> Value:
    is_usual = np.allclose(list(_unkeyed(node).values()), list(_TORCH_HARD_SIGMOID.values()), rtol=1e-6)
    return x.op("HardSigmoid", **_TORCH_HARD_SIGMOID) if is_usual else _hard_sigmoid(node, x)


def _shrink(node: Node, x: Value) -> Value:
    bound, bias = node.attrs.get("lambd", 0.5), node.attrs.get("bias", 0.0)
    return (x.op("Abs") <= bound).where(0, (x < 0).where(x + bias, x - bias))


def _asinh(node: Node, x: Value) -> Value:
    sign = (x < 0).where(x.constant(-1), 1)
    return (x * sign).op("Asinh") * sign


def _atan2(node: Node, y: Value, x: Value) -> Value:
    origin = y.equals(0) & x.equals(0)
    return origin.where(again(node, y.detach(), x.detach())[0], again(node, y, origin.where(1, x))[0])


def _loss(node: Node, x: Value) -> Value:
    given = _unkeyed(node)
    terms = x.op("Abs") * given["lambda"] if node.op == "L1" else x
    if given["reduction"] == "None":
        return terms
    wide = terms.cast(FLOAT32) if x.is_float else terms
    total = wide.reduce("Sum", range(x.rank))
    return (total / (x.size if given["reduction"] == "Mean" else 1)).cast(x.dtype)


def _local_response_norm(node: Node, x: Value) -> Value:
    size, attrs = node.attrs["size"], node.attrs
    squares = pad(x * x, {1: ((size - 1) // 2, size // 2)})
    sums = functools.reduce(operator.add, (squares.slice(1, i, i + x.shape[1]) for i in range(size)))
    return x * (sums * (attrs["alpha"] / size) + attrs["bias"]).op("Pow", -attrs["beta"])


def _max_pool(node: Node, x: Value) -> Value:
    """The last axis goes first, so that a tie's gradient goes to the first of them in reading order."""
    kernel, strides, pads = (node.attrs[name] for name in ("kernel_shape", "strides", "pads"))
    counts = x.emitter.type(node.outputs[0]).shape[2:]
    x = pad(x, dict(enumerate(zip(pads, pads[len(kernel) :]), 2)), -np.inf)
    for index in reversed(range(len(kernel))):
        x = _sliding_maximum(x, index + 2, kernel[index], strides[index], counts[index])
    return x


def _sliding_maximum(x: Value, axis: int, kernel: int, stride: int, count: int) -> Value:
    """Each round doubles the span that an element covers, and keeps just the positions that later rounds read."""
    shifts: list[int] = []
    while (span := 1 + sum(shifts)) < kernel:
        shifts.append(min(span, kernel - span))
    spacing, last = 1, (count - 1) * stride
    for index, shift in enumerate(shifts):
        later = shifts[index + 1 :]
        wanted = functools.reduce(math.gcd, later, stride if count > 1 else 0) or spacing
        first, second = (
            strided(
                x,
                axis,
                range(start // spacing, (start + last + sum(later)) // spacing + 1, wanted // spacing),
            )
            for start in (0, shift)
        )
        x, spacing = ((second > first) | second.op("IsNaN")).where(second, first), wanted
    return x if shifts else strided(x, axis, range(0, last + 1, stride))


def _batch_norm(node: Node, x: Value, *parameters: Value) -> list[Value]:
    """ONNX's operator has the right gradient, and tracks the biased variance. So it is given the batch stretched
    about its mean, which changes nothing but that variance.
    """
    count = x.size // x.shape[1]
    if not node.domain or not 1 < count <= _FEW_VALUES[x.dtype.name]:
        return again(node, x, *parameters)
    factor = float(x.dtype.type(math.sqrt(count / (count - 1))))
    axes = [0, *range(2, x.rank)]
    shift = (x.detach() * (1 / count)).reduce("Sum", axes, keepdims=1) * (factor - 1)
    epsilon = node.attrs.get("epsilon", 1e-5) * factor**2
    return again(node, x * factor - shift, *parameters, domain="", epsilon=epsilon)


def _product(node: Node, x: Value) -> Value:
    axes, shape = node.attrs["axes"], x.emitter.type(node.outputs[0]).shape
    if math.prod(x.shape[axis] for axis in axes) <= limits_of(node)["most"]:
        return again(node, x)[0]
    for axis in axes:
        while (size := x.shape[axis]) > 1:
            half = size // 2
            pairs = x.slice(axis, 0, half) * x.slice(axis, half, 2 * half)
            x = concat([pairs, x.slice(axis, 2 * half, size)], axis)
    return x.reshape(shape)


def _tile(node: Node, x: Value, repeats: Value) -> Value:
    counts = ints(repeats, "repeats")
    if max(counts) <= limits_of(node)["most"]:
        return again(node, x, repeats)[0]
    spread = x.reshape([n for size in x.shape for n in (1, size)])
    return spread.expand([*itertools.chain(*zip(counts, x.shape))]).reshape(
        x.emitter.type(node.outputs[0]).shape
    )


def _scatter_reduce(node: Node, x: Value, indices: Value, initial: Value | None = None) -> Value:
    reduction, axis = node.attrs.get("reduction", "sum").lower(), x.axis(node.attrs.get("axis", -1))
    if reduction in ("none", "sum"):
        return again(node, x, indices, *filter(None, [initial]))[0]
    if indices.shape != x.shape:
        fix = "Expand the indices to the shape of the data."
        raise Unsupported(f"PopART's gradient for {reduction!r} is wrong at ties and zeros.", fix, "gradient")

    def total(terms: Value) -> Value:
        return again(node, terms, indices, reduction="sum")[0]

    if reduction != "mul":
        peak = again(node, x, indices, *filter(None, [initial]))[0]
        ties = total(x.equals(take_along(peak, axis, indices)).cast(x.dtype))
        return shared_among((ties + (initial.equals(peak).cast(x.dtype) if initial else 0)).maximum(1), peak)
    # The zeros are kept out of the product. One alone still has a gradient, which their sum carries.
    zero = x.equals(0)
    product, zeros = again(node, zero.where(1, x), indices)[0], total(zero.cast(x.dtype))
    product = product * zeros.equals(0).where(1, zeros.equals(1).where(total(zero.where(x, 0)), 0))
    return product * initial if initial else product


_ALWAYS: dict[str, Form] = {
    "Asinh": _asinh,
    "Atan": lambda node, x: x.graphcore("Atan2", 1),
    "CumSum": _cum_sum,
    "Elu": _elu,
    "HardSigmoid": _hard_sigmoid_without_gradient,
    "IdentityLoss": _loss,
    "L1": _loss,
    "Selu": _elu,
    "Sort": lambda node, x: _sort(x, node.attrs.get("axis", -1), _unkeyed(node)["descending"]),
    "ThresholdedRelu": lambda node, x: (x <= _unkeyed(node)["alpha"]).where(0, x),
    "TopK": _top_k,
}
_WITH_GRADIENT: dict[str, Form] = {
    "Atan2": _atan2,
    "BatchNormalization": _batch_norm,
    "HardSigmoid": _hard_sigmoid,
    "LRN": _local_response_norm,
    "LeakyRelu": lambda node, x: (x > 0).where(x, x * node.attrs.get("alpha", 0.01)),
    "MaxPool": _max_pool,
    "ReduceProd": _product,
    "ScatterReduce": _scatter_reduce,
    "Shrink": _shrink,
    "Tile": _tile,
}
