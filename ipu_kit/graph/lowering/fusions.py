"""Recognises GELU, SiLU and LayerNorm where they are spelled out, since an IPU has a fast operator for each."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator

from ipu_kit.graph.lowering.normalization import normalize_rows
from ipu_kit.graph.lowering.value import Value

_DEPTH = 3  # of products within products: enough for 0.044715 * x * x * x


def fuse_activation(product: Value) -> Value:
    """One operator that computes `product`, or else `product` itself."""
    if not product.is_float:
        return product
    for gate in _near_factors(product):
        for op, x, factor in _gates(gate):
            if x.shape == product.shape and _is_product(product, factor, [x, gate]):
                return x.graphcore(op)
    return product


def fuse_layer_norm(total: Value) -> Value:
    """The same for a sum that ends a LayerNorm over the last axis, as exported before opset 17."""
    for product, bias in _both_orders(total, "Add"):
        for standardized, scale in _both_orders(product, "Mul"):
            if scale.shape == bias.shape == total.shape[-1:] and (found := _standardized(standardized)):
                x, epsilon = found
                return normalize_rows(x, scale, bias, epsilon) if x.shape == total.shape else total
    return total


def _standardized(value: Value) -> tuple[Value, float] | None:
    """The x and the epsilon of (x - mean) / sqrt(variance + epsilon)."""
    if not (value.is_float and (quotient := _inputs(value, "Div"))):
        return None
    centered, root = quotient
    difference, radicand = _inputs(centered, "Sub"), _inputs(root, "Sqrt")
    if not (difference and radicand and _row_mean_of(difference[1]) == difference[0]):
        return None
    for variance, epsilon in _both_orders(radicand[0], "Add"):
        squares = _row_mean_of(variance)
        if squares and epsilon.scalar is not None and _is_product(squares, 1, [centered, centered]):
            return difference[0], epsilon.scalar
    return None


def _row_mean_of(mean: Value) -> Value | None:
    return next((x for x in _inputs(mean, "ReduceMean") if mean.shape == (*x.shape[:-1], 1)), None)


def _both_orders(value: Value, op: str) -> Iterator[tuple[Value, Value]]:
    inputs = _inputs(value, op)
    return zip(inputs, inputs[::-1])


def _inputs(value: Value, *ops: str) -> list[Value]:
    node = value.producer
    return [value.named(name) for name in node.inputs] if node and node.op in ops and not node.domain else []


def _near_factors(product: Value) -> list[Value]:
    return [near for factor in _inputs(product, "Mul") for near in (factor, *_inputs(factor, "Mul"))]


def _gates(gate: Value) -> list[tuple[str, Value, float]]:
    """Each (op, x, c) for which op(x) is c * x * gate."""
    found = [("Swish", x, 1.0) for x in _inputs(gate, "Sigmoid")]
    for one, curve in _both_orders(gate, "Add"):
        if one.scalar != 1:
            continue
        for inner in _inputs(curve, "Erf"):
            found += [("GeluErf", x, 0.5) for x in _scaled(inner, math.sqrt(0.5))]
        for inner in _inputs(curve, "Tanh"):
            for total in _scaled(inner, math.sqrt(2 / math.pi)):
                pairs = _both_orders(total, "Add")
                found += [("Gelu", x, 0.5) for x, cube in pairs if _is_product(cube, 0.044715, [x, x, x])]
    return found


def _scaled(value: Value, factor: float) -> list[Value]:
    return [x for x in _inputs(value, "Mul", "Div") if _is_product(value, factor, [x])]


def _is_product(value: Value, coefficient: float, factors: list[Value]) -> bool:
    found, names = _expand(value, factors, _DEPTH)
    # As close as the dtype can write the coefficient.
    close = math.isclose(found, coefficient, rel_tol=1e-3 if value.dtype.itemsize == 2 else 1e-6)
    return close and sorted(names) == sorted(factor.name for factor in factors)


def _expand(value: Value, leaves: Container[Value], depth: int) -> tuple[float, list[str]]:
    """`value` as a number times a product of tensors."""
    if value.scalar is not None:
        return value.scalar, []
    node = value.producer
    if node and depth and value not in leaves and (inputs := _inputs(value, "Mul", "Div", "Pow")):
        (left, left_names), (right, right_names) = (_expand(x, leaves, depth - 1) for x in inputs)
        if node.op == "Mul":
            return left * right, left_names + right_names
        if node.op == "Div" and right and not right_names:
            return left / right, left_names
        if node.op == "Pow" and right in (2, 3) and not right_names:
            return left**right, left_names * int(right)
    return 1.0, [value.name]
