"""Operators that read an image at computed, fractional positions."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipu_kit.graph.dtypes import FLOAT32, INT32, Unsupported
from ipu_kit.graph.lowering.resize import far_cubic, near_cubic
from ipu_kit.graph.lowering.rules import Site, choice, rule
from ipu_kit.graph.lowering.value import Value
from ipu_kit.graph.lowering.windows import sliding_windows

_MODES = {
    "bilinear": "linear",
    "bicubic": "cubic",
    "linear": "linear",
    "cubic": "cubic",
    "nearest": "nearest",
}


def _taps(position: Value, mode: str) -> list[tuple[Value, Value]]:
    """The whole positions around a fractional one, each with its weight."""
    if mode == "nearest":
        return [(position.detach().round(), position.constant(1))]
    low = position.detach().op("Floor")
    part = position - low
    if mode == "linear":
        return [(low, 1 - part), (low + 1, part)]
    weights = (
        far_cubic(part + 1, -0.75),
        near_cubic(part, -0.75),
        near_cubic(1 - part, -0.75),
        far_cubic(2 - part, -0.75),
    )
    return [(low + offset, weight) for offset, weight in enumerate(weights, -1)]


def _sample(x: Value, images: Value, taps: Sequence[list[tuple[Value, Value]]]) -> Value:
    """[*points, channels] from x[images], given each spatial axis's taps. Outside the image lie zeros."""
    sizes = x.shape[2:]
    pixels = x.move_axis(1, -1).reshape([-1, x.shape[1]])
    along_axes = []
    for axis, size in enumerate(sizes):
        inside = [(tap, tap.clip(0, size - 1), weight) for tap, weight in taps[axis]]
        stride = math.prod(sizes[axis + 1 :])
        along_axes.append(
            [(at.cast(INT32) * stride, tap.equals(at).where(weight, 0)) for tap, at, weight in inside]
        )
    terms = []
    for corner in itertools.product(*along_axes):
        rows = functools.reduce(operator.add, (offset for offset, _ in corner), images * math.prod(sizes))
        share = functools.reduce(operator.mul, (weight for _, weight in corner))
        terms.append(pixels.take(0, rows) * share.cast(x.dtype).unsqueeze(-1))
    return functools.reduce(operator.add, terms)


def _bounded(position: Value, size: int, padding_mode: str, align_corners: int) -> Value:
    if padding_mode == "zeros":
        return position
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding_mode == "reflection" and span:
        offset = position - low
        position = (offset - (offset.detach() / (2 * span)).round() * (2 * span)).op("Abs") + low
    return position.clip(0, size - 1)


@rule("GridSample")
def grid_sample(
    site: Site,
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    choice("mode", mode, tuple(_MODES))
    choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid.pick(-1, x.rank - 3 - axis).cast(FLOAT32) + 1
        position = unit * ((size - 1) / 2) if align_corners else (unit * size - 1) / 2
        bound = functools.partial(_bounded, size=size, padding_mode=padding_mode, align_corners=align_corners)
        if _MODES[mode] == "cubic":
            taps.append([(bound(tap), weight) for tap, weight in _taps(position, "cubic")])
        else:
            taps.append(_taps(bound(position), _MODES[mode]))
    images = site.constant(np.arange(x.shape[0]), INT32).along(0, grid.rank - 1)
    source = x if x.is_float else x.cast(FLOAT32)
    return _sample(source, images, taps).move_axis(-1, 1).cast(x.dtype)


@rule("RoiAlign", note='`mode` "avg"; `sampling_ratio` above 0')
def roi_align(
    site: Site,
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "",
) -> Value:
    choice("mode", mode, ("avg",))
    if sampling_ratio < 1:
        raise Unsupported("Its number of samples depends on the data.", "Set `sampling_ratio`.")
    shifted = (coordinate_transformation_mode or ("half_pixel" if site.opset >= 16 else "")) == "half_pixel"
    corners = rois.detach().cast(FLOAT32) * spatial_scale - (0.5 if shifted else 0)
    taps = []
    for axis, bins in enumerate((output_height, output_width)):
        start, end = (corners.slice(1, column, column + 1) for column in (1 - axis, 3 - axis))
        length = end - start if shifted else (end - start).maximum(1)
        count, size = bins * sampling_ratio, x.shape[2 + axis]
        position = (start + length * ((np.arange(count) + 0.5) / count)).unsqueeze(2 - axis)
        # Up to one pixel outside the image, its border counts.
        near = ~((position < -1) | (position > size))
        taps.append(
            [(tap, near.where(weight, 0)) for tap, weight in _taps(position.clip(0, size - 1), "linear")]
        )
    samples = _sample(x, images.cast(INT32).along(0, 3), taps)
    binned = samples.reshape(
        [rois.shape[0], output_height, sampling_ratio, output_width, sampling_ratio, x.shape[1]]
    )
    return binned.reduce("Mean", [2, 4]).move_axis(-1, 1)


@rule("DeformConv")
def deform_conv(
    site: Site,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Value:
    windows = sliding_windows(x.shape[2:], kernel_shape or w.shape[2:], **geometry)
    rank, counts, elements = len(windows), [window.count for window in windows], math.prod(w.shape[2:])
    planes = x.shape[0] * offset_group
    shifts = offset.cast(FLOAT32).reshape([planes, elements, rank, -1])
    grid = np.indices([*w.shape[2:], *counts]).reshape([2 * rank, elements, -1])
    taps = [
        _taps(shifts.pick(2, i) + (window.positions[grid[rank + i], grid[i]] - window.before), "linear")
        for i, window in enumerate(windows)
    ]
    images = site.constant(np.arange(planes), INT32).along(0, 3)
    samples = _sample(x.reshape([planes, -1, *x.shape[2:]]), images, taps)
    if mask:
        samples = samples * mask.reshape([planes, elements, -1, 1])
    columns = samples.move_axis(-1, 1).reshape([x.shape[0], group, -1, math.prod(counts)])
    y = (w.reshape([group, w.shape[0] // group, -1]) @ columns).reshape([x.shape[0], w.shape[0], *counts])
    return y + bias.along(1, y.rank) if bias else y
