"""Pools. What PopART's own cannot do is done on unfolded windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipu_kit.graph.dtypes import FLOAT32, INT32, Unsupported
from ipu_kit.graph.lowering.indexing import scatter, take_along
from ipu_kit.graph.lowering.reductions import extreme
from ipu_kit.graph.lowering.rules import Site, ints, rule
from ipu_kit.graph.lowering.shaping import pad
from ipu_kit.graph.lowering.value import Value
from ipu_kit.graph.lowering.windows import Window, sliding_windows, unfold, window_attributes


def _is_plain(windows: Sequence[Window]) -> bool:
    return all(w.dilation == 1 and max(w.before, w.after + w.overhang) < w.kernel for w in windows)


@rule("MaxPool")
def max_pool(site: Site, x: Value, *, storage_order: int = 0, **geometry: Any) -> tuple[Value, ...]:
    windows = sliding_windows(x.shape[2:], **geometry)
    source = x if x.is_float else x.cast(FLOAT32)
    if _is_plain(windows) and not site.wants(1):
        return (source.op("MaxPool", **window_attributes(windows)).cast(x.dtype),)
    values = unfold(source, windows, -np.inf)
    last = values.rank - 1
    winners = values.op("ArgMax", axis=last, keepdims=1)
    largest = take_along(values, last, winners).squeeze(-1).cast(x.dtype)
    if not site.wants(1):
        return (largest,)
    image = math.prod(x.shape[2:])
    grid = np.arange(image).reshape([1, 1, *x.shape[2:]], order="F" if storage_order else "C")
    positions = unfold(site.constant(grid, INT32), windows, 0).expand(values.shape)
    starts = (np.arange(math.prod(x.shape[:2])) * image).reshape([*x.shape[:2], *[1] * len(windows)])
    return largest, take_along(positions, last, winners).squeeze(-1) + starts


@rule("AveragePool", note="not `dilations`, `ceil_mode` and `count_include_pad` together")
def average_pool(site: Site, x: Value, *, count_include_pad: int = 0, **geometry: Any) -> Value:
    windows = sliding_windows(x.shape[2:], **geometry)
    if count_include_pad and any(w.overhang and w.dilation > 1 for w in windows):
        message = (
            "ONNX's implementations disagree on the divisor of a dilated window that overhangs the image."
        )
        raise Unsupported(message, "Turn off `ceil_mode` or `count_include_pad`.")
    if count_include_pad:
        # PopART leaves padding out of the count, so this padding becomes part of the image.
        x = pad(x, {axis: (w.before, w.after) for axis, w in enumerate(windows, 2)})
        windows = [
            Window(size, w.kernel, w.stride, w.dilation, 0, w.overhang)
            for size, w in zip(x.shape[2:], windows)
        ]
    if _is_plain(windows):
        return x.op("AveragePool", **window_attributes(windows))
    inside = [((w.positions >= w.before) & (w.positions < w.before + w.size)).sum(1) for w in windows]
    return unfold(x, windows, 0).reduce("Sum", [-1]) / functools.reduce(np.multiply.outer, inside).clip(1)


@rule("LpPool")
def lp_pool(site: Site, x: Value, *, p: int = 2, **geometry: Any) -> Value:
    powers = unfold(x.op("Abs").op("Pow", p), sliding_windows(x.shape[2:], **geometry), 0)
    return powers.reduce("Sum", [-1]).op("Pow", 1 / p)


@rule("GlobalAveragePool")
def global_average_pool(site: Site, x: Value) -> Value:
    return x.op("GlobalAveragePool")


@rule("GlobalMaxPool")
def global_max_pool(site: Site, x: Value) -> Value:
    return extreme("Max", x, range(2, x.rank), 1)


@rule("GlobalLpPool")
def global_lp_pool(site: Site, x: Value, *, p: int = 2) -> Value:
    return x.op("Abs").op("Pow", p).reduce("Sum", range(2, x.rank), keepdims=1).op("Pow", 1 / p)


@rule("MaxUnpool", note="`output_shape` fixed")
def max_unpool(
    site: Site,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Value:
    rank = x.rank - 2
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    sizes = [
        (x.shape[2 + i] - 1) * strides[i] + kernel_shape[i] - pads[i] - pads[rank + i] for i in range(rank)
    ]
    shape = ints(output_shape, "output shape") or [*x.shape[:2], *sizes]
    flat = scatter(x.full([math.prod(shape)], 0), 0, indices.cast(INT32).reshape([-1]), x.reshape([-1]))
    return flat.reshape(shape)
