"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import operator
from typing import Callable

import numpy as np

from ipu_kit.graph.dtypes import BOOL, FLOAT32, INT32, from_code
from ipu_kit.graph.lowering.fusions import fuse_activation, fuse_layer_norm
from ipu_kit.graph.lowering.rules import Site, choice, rule
from ipu_kit.graph.lowering.value import Value
from ipu_kit.spec import GRAPHCORE_DOMAIN


def _power(base: Value, exponent: Value) -> Value:
    if exponent.is_float and not base.is_float:
        return base.cast(FLOAT32).op("Pow", exponent.cast(FLOAT32)).cast(base.dtype)
    return base.arithmetic("Pow", exponent.cast(base.dtype))


_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": lambda a, b: fuse_layer_norm(a + b),
    "And": operator.and_,
    "Div": operator.truediv,
    "Equal": Value.equals,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Mul": lambda a, b: fuse_activation(a * b),
    "Or": operator.or_,
    "Pow": _power,
    "Sub": operator.sub,
    "Xor": lambda a, b: (a | b) & ~(a & b),
}
_NEUTRAL = {"Add": 0, "Div": 1, "Mul": 1, "Pow": 1, "Sub": 0}


@rule(*_BINARY)
def binary(site: Site, a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
    if broadcast and axis is not None:  # opset 6 lines the shapes up at `axis`
        b = b.reshape([*b.shape, *[1] * (a.rank - a.axis(axis) - b.rank)])
    if site.op in _NEUTRAL and b.scalar == _NEUTRAL[site.op] and b.rank <= a.rank:
        return a
    return _BINARY[site.op](a, b)


@rule("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Exp", "IsNaN", "Log", "Not")
@rule("Reciprocal", "Sin", "Sinh", "Sqrt", "Tan")
def unary(site: Site, x: Value) -> Value:
    if site.op == "IsNaN" and not x.is_float:
        return x.constant(False, BOOL).expand(x.shape)
    return x.op(site.op)


@rule("Abs", "Neg", "Sign")
def signed(site: Site, x: Value) -> Value:
    return x.widened().op(site.op).cast(x.dtype)


@rule("Erf")
def erf(site: Site, x: Value) -> Value:
    return x.op("Erf") if x.is_float else x.cast(FLOAT32).op("Erf").cast(x.dtype)


@rule("Ceil", "Floor")
def ceil_or_floor(site: Site, x: Value) -> Value:
    return x.op(site.op) if x.is_float else x


@rule("Round")
def round_to_even(site: Site, x: Value) -> Value:
    return x.round()


@rule("Expm1", "Log1p")
def near_zero(site: Site, x: Value) -> Value:
    return x.graphcore(site.op)


@rule("IsInf")
def is_inf(site: Site, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if not x.is_float or not (detect_negative or detect_positive):
        return x.constant(False, BOOL).expand(x.shape)
    if detect_negative and detect_positive:
        return x.op("Abs").equals(np.inf)
    return x.equals(np.inf if detect_positive else -np.inf)


@rule("Max", "Min")
def extreme(site: Site, *inputs: Value) -> Value:
    def pair(a: Value, b: Value) -> Value:
        result = a.maximum(b) if site.op == "Max" else a.minimum(b)
        if site.training and a.is_float and a.array is None and b.array is None:
            # PopART gives both sides of a tie the whole gradient, and torch half each.
            return a.equals(b).where(a * 0.5 + b * 0.5, result)
        return result

    return functools.reduce(pair, inputs)


@rule("Mean", "Sum")
def total(site: Site, *inputs: Value) -> Value:
    return functools.reduce(operator.add, inputs) / (len(inputs) if site.op == "Mean" else 1)


@rule("Mod")
def mod(site: Site, a: Value, b: Value, *, fmod: int = 0) -> Value:
    fixed = b.detach() if b.is_float else b
    rest = a.arithmetic("Fmod", fixed, domain=GRAPHCORE_DOMAIN)
    if not fmod and a.dtype.kind != "u":
        rest = (((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))).where(rest + fixed, rest)
    if site.training and b.is_float and b.array is None:
        # PopART has no gradient for the divisor. This term is zero, and carries it.
        rest = rest - ((a - rest) / b).round().detach() * (b - fixed)
    return rest


@rule("Clip")
def clip(site: Site, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    low, high = (bound if bound is None else x.like(bound).cast(x.dtype) for bound in (min, max))
    lowest, highest = low.scalar if low else -np.inf, high.scalar if high else np.inf
    # At its bounds PopART's Clip has no gradient. That suits ReLU6, but torch's clamp has one there.
    suits = not site.training or (lowest, highest) == (0, 6)
    if (
        suits
        and x.is_float
        and (low or high)
        and lowest is not None
        and highest is not None
        and lowest <= highest
    ):
        return x.clip(lowest, highest)
    x = x.maximum(low) if low else x
    return x.minimum(high) if high else x


@rule("Where")
def where(site: Site, condition: Value, chosen: Value, other: Value) -> Value:
    return condition.cast(BOOL).where(chosen, other)


@rule("Identity")
def identity(site: Site, x: Value) -> Value:
    return x


@rule("Cast", note="64-bit types become 32-bit, bfloat16 becomes float32; no strings or types under 8 bits")
def cast(site: Site, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    # The last two concern only the 8-bit floats, which `from_code` refuses.
    return x.cast(from_code(to))


@rule("CastLike")
def cast_like(site: Site, x: Value, model: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return x.cast(model.dtype if model.array is None else model.array.dtype)


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bitwise(site: Site, a: Value, b: Value) -> Value:
    return a.arithmetic(site.op, b, domain=GRAPHCORE_DOMAIN)


@rule("BitwiseNot")
def bitwise_not(site: Site, x: Value) -> Value:
    return ~x if x.dtype == BOOL else x.widened().graphcore("BitwiseNot").cast(x.dtype)


@rule("BitShift")
def bit_shift(site: Site, x: Value, count: Value, *, direction: str) -> Value:
    choice("direction", direction, ("LEFT", "RIGHT"))
    wide, count = x.widened(), count.cast(INT32)
    # A signed 32-bit integer cannot hold 2**31, so the shift is made in two halves.
    count = (count < 0).where(32, count.minimum(32))
    half = count / 2
    powers = wide.constant(2 ** np.arange(17))
    for factor in (powers.take(0, half), powers.take(0, count - half)):
        kept = wide if direction == "LEFT" else wide - wide.graphcore("BitwiseAnd", factor - 1)
        wide = kept * factor if direction == "LEFT" else kept / factor
    return wide.cast(x.dtype)
