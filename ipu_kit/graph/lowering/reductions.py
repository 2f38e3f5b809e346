"""Reductions, running totals and rankings along axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Callable

import numpy as np

from ipu_kit.graph.dtypes import FLOAT32, INT32, INT64, Unsupported, limits
from ipu_kit.graph.lowering.rules import Site, ints, rule
from ipu_kit.graph.lowering.shaping import pad
from ipu_kit.graph.lowering.value import Value, concat


def l2_norm(x: Value, axes: Sequence[int], keepdims: int) -> Value:
    squares = x.reduce("SumSquare", axes, keepdims)
    if not x.emitter.graph.training:
        return squares.op("Sqrt")
    # At zero the gradient is zero in torch, and NaN on PopART.
    zero = squares.equals(0)
    return zero.where(0, zero.where(1, squares).op("Sqrt"))


def _finite(x: Value) -> Value:
    return x.clip(*limits(x.dtype))


def extreme(op: str, x: Value, axes: Sequence[int], keepdims: int) -> Value:
    """The "Max" or the "Min". Ties share its gradient, where PopART would give each of them the whole."""
    if not (x.is_float and x.emitter.graph.training):
        return x.reduce(op, axes, keepdims)
    peak = x.reduce(op, axes, keepdims=1)
    ties = x.equals(peak).cast(x.dtype).reduce("Sum", axes, keepdims)
    return shared_among(ties, peak.reshape(ties.shape))


def shared_among(ties: Value, x: Value) -> Value:
    """`x`, with its gradient divided by `ties`."""
    finite = _finite(x)
    return x.detach() + (finite - finite.detach()) / ties


def _log_sum_exp(x: Value, axes: Sequence[int], keepdims: int) -> Value:
    # The shift keeps the exponentials in range. It cancels, so it needs no gradient.
    peak = _finite(x.detach().reduce("Max", axes, keepdims=1))
    total = (x - peak).op("Exp").reduce("Sum", axes, keepdims)
    if x.emitter.graph.training:  # A row that is all masked would send NaN back through its mask.
        logs = total.equals(0).where(-np.inf, total.equals(0).where(1, total).op("Log"))
    else:
        logs = total.op("Log")
    return logs + peak.reshape(logs.shape)


def _mean(x: Value, axes: Sequence[int], keepdims: int) -> Value:
    if x.is_float:
        return x.reduce("Mean", axes, keepdims)
    return x.widened().reduce("Sum", axes, keepdims) / math.prod(x.shape[axis] for axis in axes)


def _native(op: str) -> Callable[[Value, Sequence[int], int], Value]:
    return lambda x, axes, keepdims: x.reduce(op, axes, keepdims)


def _in_float32(function: Callable[[Value, Sequence[int], int], Value]) -> Callable[..., Value]:
    return lambda x, axes, keepdims: function(x.cast(FLOAT32), axes, keepdims)


# Each with its result for an empty set.
_REDUCTIONS: dict[str, tuple[Callable[[Value, Sequence[int], int], Value], float]] = {
    "ReduceL1": (lambda x, axes, keepdims: x.op("Abs").reduce("Sum", axes, keepdims), 0),
    "ReduceL2": (_in_float32(l2_norm), 0),
    "ReduceLogSum": (
        _in_float32(lambda x, axes, keepdims: x.reduce("Sum", axes, keepdims).op("Log")),
        -np.inf,
    ),
    "ReduceLogSumExp": (_in_float32(_log_sum_exp), -np.inf),
    "ReduceMax": (functools.partial(extreme, "Max"), -np.inf),
    "ReduceMean": (_mean, np.nan),
    "ReduceMin": (functools.partial(extreme, "Min"), np.inf),
    "ReduceProd": (_native("Prod"), 1),
    "ReduceSum": (_native("Sum"), 0),
    "ReduceSumSquare": (_native("SumSquare"), 0),
}


@rule(*_REDUCTIONS, note="`axes` fixed")
def reduce(
    site: Site,
    x: Value,
    axes: Value | Sequence[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    function, of_nothing = _REDUCTIONS[site.op]
    chosen = ints(axes, "axes") or ([] if noop_with_empty_axes else list(range(x.rank)))
    if not chosen or not x.rank:
        plain = site.op in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
        return x if plain else function(x.unsqueeze(0), [0], 0).cast(x.dtype)
    chosen = sorted({x.axis(axis) for axis in chosen})
    if x.size:
        return function(x, chosen, keepdims).cast(x.dtype)
    if not x.is_float and not math.isfinite(of_nothing):
        low, high = limits(x.dtype)
        of_nothing = high if of_nothing > 0 else low
    return x.full(np.zeros(x.shape).sum(tuple(chosen), keepdims=bool(keepdims)).shape, of_nothing)


@rule("ArgMax", "ArgMin")
def arg_extreme(
    site: Site, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    source = x.widened().flip(axis) if select_last_index else x.widened()
    found = source.op(site.op, axis=x.axis(axis), keepdims=keepdims)
    return x.shape[axis] - 1 - found if select_last_index else found


@rule("TopK", note="`k` fixed; unless it is the whole axis, an IPU takes equal elements in any order")
def top_k(
    site: Site, x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    (count,) = ints(k, "k") if isinstance(k, Value) else [k]
    if not 0 <= count <= x.shape[x.axis(axis)]:
        raise Unsupported(f"It asks for {count} of the {x.shape[axis]} elements of axis {axis}.")
    # A sorted result also serves where any order is allowed.
    attrs = {"axis": x.axis(axis), "largest": largest, "sorted": 1}
    values, indices = x.widened().multi_op("TopK", 2, x.constant([count], INT64), **attrs)
    return values.cast(x.dtype), indices


@rule("CumSum", note="`axis` fixed")
def cum_sum(site: Site, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    along = x.constant(x.axis(ints(axis, "axis")[0]), INT32)
    return x.widened().op("CumSum", along, exclusive=exclusive, reverse=reverse).cast(x.dtype)


def _log_add_exp(a: Value, b: Value) -> Value:
    peak = _finite(a.maximum(b).detach())
    return ((a - peak).op("Exp") + (b - peak).op("Exp")).op("Log") + peak


@rule("LogCumSumExp")
def log_cum_sum_exp(site: Site, x: Value, *, axis: int = 0) -> Value:
    return _running(_log_add_exp, x.cast(FLOAT32), x.axis(axis)).cast(x.dtype)


@rule("CumProd", note="`axis` fixed")
def cum_prod(site: Site, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return scan(Value.__mul__, 1, x, x.axis(ints(axis, "axis")[0]), exclusive, reverse)


def scan(
    combine: Callable[[Value, Value], Value], neutral: int, x: Value, axis: int, exclusive: int, reverse: int
) -> Value:
    x = _running(combine, x.flip(axis) if reverse else x, axis)
    x = pad(x, {axis: (1, -1)}, neutral) if exclusive else x
    return x.flip(axis) if reverse else x


def _running(combine: Callable[[Value, Value], Value], x: Value, axis: int) -> Value:
    """An inclusive scan."""
    length, reach = x.shape[axis], 1
    while reach < length:  # each round doubles the span that every element covers
        combined = combine(x.slice(axis, reach, length), x.slice(axis, 0, length - reach))
        x = concat([x.slice(axis, 0, reach), combined], axis)
        reach *= 2
    return x
