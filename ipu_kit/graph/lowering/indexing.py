"""The gather and scatter families. PopART reads indices as unsigned, so negative ones are wrapped first."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ipu_kit.graph.dtypes import INT32, INT64, Unsupported
from ipu_kit.graph.lowering.rules import Site, choice, known, rule
from ipu_kit.graph.lowering.value import Value, concat

_SCATTER_REDUCTIONS = {"none": "none", "add": "sum", "mul": "mul", "max": "max", "min": "min"}
_GIVE_POSITIONS = ("ArgMax", "ArgMin", "TopK")


def wrapped(indices: Value, size: int | np.ndarray) -> Value:
    """`indices` counted from the front. An array of sizes goes along their last axis."""
    if indices.is_float:
        raise Unsupported(f"Its indices are {indices.dtype}.", "Cast them to integers.", "dtype")
    array, node = indices.array, indices.producer
    if array is not None and ((array < -size) | (array >= size)).any():
        raise Unsupported(f"Its indices, {array.min()} to {array.max()}, lie outside an axis of size {size}.")
    if array is not None:
        return indices.constant(np.where(array < 0, array + size, array), INT32)
    if indices.dtype.kind != "i" or (node and node.op in _GIVE_POSITIONS):
        return indices.cast(INT32)
    indices = indices.cast(INT32)
    return (indices < 0).where(indices + size, indices)


@rule("Gather")
def gather(site: Site, x: Value, indices: Value, *, axis: int = 0, non_negative: int = 0) -> Value:
    """Capture sets `non_negative` where torch itself refuses a negative index."""
    unsigned = non_negative and indices.array is None
    indices = indices.cast(INT32) if unsigned else wrapped(indices, x.shape[x.axis(axis)])
    if indices.scalar is not None and not indices.rank:
        return x.pick(axis, int(indices.scalar))
    return x.take(axis, indices)


@rule("GatherElements")
def gather_elements(site: Site, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return take_along(x, x.axis(axis), wrapped(indices, x.shape[x.axis(axis)]))


def take_along(x: Value, axis: int, indices: Value) -> Value:
    return x.reshape([x.size]).take(0, _flat_positions(x.shape, axis, indices))


def _flat_positions(shape: Sequence[int], axis: int, indices: Value) -> Value:
    """Where the elements that `indices` names along `axis` lie in a flat tensor."""
    others = [other for other in range(len(shape)) if other != axis]
    if indices.rank != len(shape) or any(indices.shape[other] > shape[other] for other in others):
        raise Unsupported(f"Indices of shape {list(indices.shape)} do not fit data of shape {list(shape)}.")
    offsets = indices.constant(0)
    for other in others:
        if indices.shape[other] > 1:
            offsets = offsets + indices.positions(other) * math.prod(shape[other + 1 :])
    return indices * math.prod(shape[axis + 1 :]) + (0 if offsets.scalar == 0 else offsets)


def _rows(shape: Sequence[int], indices: Value) -> Value:
    """Turns index tuples on the last axis into positions among the flattened `shape`."""
    if len(shape) != indices.shape[-1]:
        raise Unsupported(f"Its index tuples have {indices.shape[-1]} entries, more than the data has axes.")
    indices = wrapped(indices, np.array(shape))
    if len(shape) == 1:
        return indices.squeeze(-1)
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return (indices * strides).reduce("Sum", [-1])


@rule("GatherND")
def gather_nd(site: Site, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    end = batch_dims + indices.shape[-1]
    rows = _rows(x.shape[batch_dims:end], indices)
    if batch_dims:
        batches = np.arange(math.prod(x.shape[:batch_dims])) * math.prod(x.shape[batch_dims:end])
        rows = rows + batches.reshape([*x.shape[:batch_dims], *[1] * (rows.rank - batch_dims)])
    return x.reshape([math.prod(x.shape[:end]), *x.shape[end:]]).take(0, rows)


@rule("Scatter", "ScatterElements")
def scatter_elements(
    site: Site, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = x.axis(axis)
    for other, size in enumerate(indices.shape):  # torch lets the updates be larger than the indices
        updates = updates.slice(other, 0, size)
    if all(size == x.shape[other] for other, size in enumerate(indices.shape) if other != axis):
        return scatter(x, axis, wrapped(_unexpanded(indices), x.shape[axis]), updates, reduction)
    positions = _flat_positions(x.shape, axis, wrapped(indices, x.shape[axis])).reshape([indices.size])
    return scatter(x.reshape([x.size]), 0, positions, updates.reshape([updates.size]), reduction).reshape(
        x.shape
    )


def _unexpanded(x: Value) -> Value:
    node = x.producer
    return x.named(node.inputs[0]) if node and node.op == "Expand" else x


def scatter(x: Value, axis: int, indices: Value, updates: Value, reduction: str = "none") -> Value:
    """`indices` broadcasts to `updates`, which differs from `x` only along `axis`."""
    choice("reduction", reduction, (*_SCATTER_REDUCTIONS, "mean"))
    if not updates.size:
        return x
    if reduction == "mean":
        total = scatter(x.widened(), axis, indices, updates, "add")
        count = scatter(total.full(x.shape, 1), axis, indices, total.full(updates.shape, 1), "add")
        mean = total / count
        return mean if x.is_float else (mean * count > total).where(mean - 1, mean).cast(x.dtype)
    wide, updates = x.widened(), updates.cast(x.dtype).widened()
    # Given a vector of indices, an IPU moves whole rows. Otherwise it looks up each element.
    length = ((1,) * x.rank + indices.shape)[axis - x.rank]
    by_rows = 1 < length == indices.size < updates.size and reduction in ("none", "add")
    indices = indices.reshape([-1]) if by_rows else indices.expand(updates.shape)
    if reduction == "none" and not by_rows:
        return wide.op("ScatterElements", indices, updates, axis=axis).cast(x.dtype)
    attrs = {"axis": axis, "axis_size": x.shape[axis], "reduction": _SCATTER_REDUCTIONS[reduction]}
    if reduction == "add":
        return (wide + updates.graphcore("ScatterReduce", indices, **attrs)).cast(x.dtype)
    return updates.graphcore("ScatterReduce", indices, wide, **attrs).cast(x.dtype)


@rule("ScatterND")
def scatter_nd(site: Site, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    depth = indices.shape[-1]
    rows = _rows(x.shape[:depth], indices)
    width = math.prod(x.shape[depth:])
    table = x.reshape([math.prod(x.shape[:depth]), width])
    updates = updates.reshape([rows.size, width])
    if reduction != "none" or rows.array is None:
        return scatter(table, 0, rows.reshape([rows.size, 1]), updates, reduction).reshape(x.shape)
    # With fixed indices, as in a slice assignment, it is known where each row of the result comes from.
    sources = np.arange(table.shape[0])
    sources[rows.array.ravel()] = table.shape[0] + np.arange(rows.size)
    return concat([table, updates.cast(x.dtype)], 0).take(0, sources).reshape(x.shape)


@rule("TensorScatter")
def tensor_scatter(
    site: Site,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    choice("mode", mode, ("linear", "circular"))
    positions = update.positions(axis) + (starts.cast(INT32).along(0, update.rank) if starts else 0)
    if mode == "circular":
        positions = positions.graphcore("Fmod", cache.shape[axis])
    return scatter(cache, cache.axis(axis), positions, update)


@rule("ReverseSequence")
def reverse_sequence(
    site: Site, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    ends, steps = lengths.cast(INT32).along(batch_axis, x.rank), x.positions(time_axis)
    return take_along(x, time_axis, (steps < ends).where(ends - 1 - steps, steps).expand(x.shape))


@rule("Compress", note="`condition` fixed")
def compress(site: Site, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    kept = np.flatnonzero(known(condition, "output shape"))
    return x.reshape([x.size]).take(0, kept) if axis is None else x.take(axis, kept)


@rule("NonZero", note="input fixed")
def non_zero(site: Site, x: Value) -> Value:
    return site.constant(np.argwhere(known(x, "output shape")).T, INT64)
