"""Resize, one axis at a time, as a weighted sum of gathered taps. PopART's own lacks most gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

from ipu_kit.graph.dtypes import BOOL, FLOAT32, Unsupported, limits
from ipu_kit.graph.lowering.rules import Site, choice, ints, known, rule
from ipu_kit.graph.lowering.value import Value


@dataclass(frozen=True)
class _Axis:
    axis: int
    old: int
    new: int
    scale: float
    region: tuple[float, float]


def _half_pixel(x: np.ndarray, a: _Axis) -> np.ndarray:
    return (x + 0.5) / a.scale - 0.5


def _crop(x: np.ndarray, a: _Axis) -> np.ndarray:
    start, end = a.region
    return (a.old - 1) * (start + (end - start) * (x / (a.new - 1) if a.new > 1 else x + 0.5))


# From positions in the output to positions in the input.
_COORDINATES: dict[str, Callable[[np.ndarray, _Axis], np.ndarray]] = {
    "align_corners": lambda x, a: x * (a.old - 1) / max(a.new - 1, 1),
    "asymmetric": lambda x, a: x / a.scale,
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda x, a: _half_pixel(x, a) + a.old / 2 * (1 - a.new / (a.scale * a.old)),
    "pytorch_half_pixel": lambda x, a: _half_pixel(x, a) if a.new > 1 else x,
    "tf_crop_and_resize": _crop,
    "tf_half_pixel_for_nn": lambda x, a: (x + 0.5) / a.scale,
}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
}


@rule("Upsample", note="`scales` fixed")
def upsample(site: Site, x: Value, scales: Value | Sequence[float], *, mode: str = "nearest") -> Value:
    factors = scales if isinstance(scales, Value) else site.constant(scales, FLOAT32)
    return _resize(
        x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


@rule("Resize", note="`roi`, `scales` and `sizes` fixed")
def resize(site: Site, x: Value, *inputs: Any, **attrs: Any) -> Value:
    return upsample(site, x, *inputs, **attrs) if site.opset < 11 else _resize(x, *inputs, **attrs)


def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    nearest_mode = "floor" if nearest_mode == "pytorch" else nearest_mode  # PopART's Builder writes this
    choice("mode", mode, ("nearest", "linear", "cubic"))
    choice("coordinate_transformation_mode", coordinate_transformation_mode, tuple(_COORDINATES))
    choice("nearest_mode", nearest_mode, tuple(_ROUNDINGS))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    y = x if x.is_float or mode == "nearest" else x.cast(FLOAT32)
    outside = []
    for a in _axes(x, axes, roi if crops else None, scales, sizes, keep_aspect_ratio_policy):
        if a.scale == 1 and a.old == a.new and a.region == (0, 1):
            continue
        # Rounded, so that a position that is whole on paper does not fall just short of it.
        sources = _COORDINATES[coordinate_transformation_mode](np.arange(a.new, dtype=float), a).round(9)
        if mode == "nearest":
            y = y.take(a.axis, _ROUNDINGS[nearest_mode](sources).clip(0, a.old - 1))
        else:
            width = 1 / min(a.scale, 1) if antialias else 1
            y = _interpolate(
                y, a, sources, width, cubic_coeff_a if mode == "cubic" else None, exclude_outside
            )
        if crops:
            outside.append(x.constant((sources < 0) | (sources > a.old - 1), BOOL).along(a.axis, x.rank))
    for mask in outside:
        y = mask.where(extrapolation_value, y)
    return y if y.dtype == x.dtype else y.round().clip(*limits(x.dtype)).cast(x.dtype)


def _axes(
    x: Value, axes: Sequence[int], roi: Value | None, scales: Value | None, sizes: Value | None, policy: str
) -> list[_Axis]:
    choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    chosen = [x.axis(axis) for axis in axes or range(x.rank)]
    old = [x.shape[axis] for axis in chosen]
    if sizes and sizes.size:
        new = ints(sizes, "output size")
        factors = [after / before for after, before in zip(new, old)]
        if policy != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(old)
            new = [int(factor * size + 0.5) for factor, size in zip(factors, old)]
    else:
        factors = known(scales, "scales").tolist() if scales else []
        new = [int(np.float32(factor) * np.float32(size)) for factor, size in zip(factors, old)]
    if len(new) != len(chosen):
        raise Unsupported(f"It needs a scale or a size for each of {len(chosen)} axes.")
    bounds = known(roi, "roi").tolist() if roi and roi.size else [0] * len(old) + [1] * len(old)
    return [_Axis(*fields) for fields in zip(chosen, old, new, factors, zip(bounds, bounds[len(old) :]))]


def _interpolate(
    x: Value, a: _Axis, sources: np.ndarray, width: float, cubic: float | None, exclude_outside: int
) -> Value:
    reach = math.ceil((1 if cubic is None else 2) * width)
    taps = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(taps - sources[:, None]) / width
    if cubic is None:
        weights = (1 - distance).clip(0)
    else:
        weights = np.where(distance <= 1, near_cubic(distance, cubic), far_cubic(distance.clip(max=2), cubic))
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < a.old))
    totals = weights.sum(1, keepdims=True)
    weights = (weights / np.where(totals, totals, 1)).reshape([*taps.shape, *[1] * (x.rank - a.axis - 1)])
    return (x.take(a.axis, taps.clip(0, a.old - 1)) * weights).reduce("Sum", [a.axis + 1])


def near_cubic(distance: Any, a: float) -> Any:
    """The cubic convolution kernel up to a distance of 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def far_cubic(distance: Any, a: float) -> Any:
    """The same from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a
