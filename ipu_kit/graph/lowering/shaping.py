"""Operators that move elements without looking at them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ipu_kit.graph.dtypes import INT32, INT64, Unsupported
from ipu_kit.graph.lowering.rules import Site, choice, ints, rule
from ipu_kit.graph.lowering.value import Operand, Value, concat
from ipu_kit.graph.shapes import normal_axis, resolve_shape, slice_range


@rule("Reshape", note="`shape` fixed")
def reshape(site: Site, x: Value, shape: Value | Sequence[int], *, allowzero: int = 0) -> Value:
    return x.reshape(resolve_shape(x.emitter.type(x.name), ints(shape, "shape"), zero_copies=not allowzero))


@rule("Flatten")
def flatten(site: Site, x: Value, *, axis: int = 1) -> Value:
    return x.reshape([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@rule("Squeeze", note="`axes` fixed")
def squeeze(site: Site, x: Value, axes: Value | Sequence[int] | None = None) -> Value:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = ones if axes is None else [x.axis(axis) for axis in ints(axes, "axes")]
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@rule("Unsqueeze", note="`axes` fixed")
def unsqueeze(site: Site, x: Value, axes: Value | Sequence[int]) -> Value:
    added, shape = ints(axes, "axes"), list(x.shape)
    for axis in sorted(normal_axis(axis, x.rank + len(added)) for axis in added):
        shape.insert(axis, 1)
    return x.reshape(shape)


@rule("Transpose")
def transpose(site: Site, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return x.transpose(range(x.rank)[::-1] if perm is None else [x.axis(axis) for axis in perm])


@rule("Concat")
def concatenate(site: Site, *parts: Value, axis: int) -> Value:
    return concat(parts, axis)


@rule("Expand", note="`shape` fixed")
def expand(site: Site, x: Value, shape: Value) -> Value:
    return x.expand(ints(shape, "shape"))


@rule("Tile", note="`repeats` fixed")
def tile(site: Site, x: Value, repeats: Value) -> Value:
    counts = ints(repeats, "repeats")
    if len(counts) != x.rank:
        raise Unsupported(f"It has {len(counts)} repeats for a tensor of rank {x.rank}.")
    return x if all(count == 1 for count in counts) else x.op("Tile", x.constant(counts, INT64))


@rule("Slice", note="bounds, `axes` and `steps` fixed")
def slice_(
    site: Site,
    x: Value,
    starts: Value | Sequence[int],
    ends: Value | Sequence[int],
    axes: Value | Sequence[int] | None = None,
    steps: Value | Sequence[int] | None = None,
) -> Value:
    bounds = zip(ints(starts, "start"), ints(ends, "end"), ints(steps, "step") or itertools.repeat(1))
    for axis, (start, end, step) in zip(ints(axes, "axes") or itertools.count(), bounds):
        x = strided(x, x.axis(axis), slice_range(x.shape[x.axis(axis)], start, end, step))
    return x


def strided(x: Value, axis: int, taken: range) -> Value:
    """Takes a range of an axis. PopART's Slice has no strides."""
    if not taken:
        return x.slice(axis, 0, 0)
    if taken.step < 0:
        return strided(x, axis, taken[::-1]).flip(axis)
    if taken.step > 1 and len(taken) > 1 and not x.is_float:
        return x.take(axis, taken)
    x = x.slice(axis, taken[0], taken[-1] + 1)
    strides = [taken.step if other == axis else 1 for other in range(x.rank)]
    return x if x.shape[axis] == len(taken) else x.graphcore("Subsample", strides=strides)


@rule("Split", note="`split` fixed")
def split_(
    site: Site, x: Value, split: Value | Sequence[int] | None = None, *, axis: int = 0, num_outputs: int = 0
) -> tuple[Value, ...]:
    length, count = x.shape[x.axis(axis)], num_outputs or len(site.node.outputs)
    most = -(-length // count)
    even = [max(0, min(most, length - index * most)) for index in range(count)]
    return tuple(pieces(x, axis, ints(split, "split") or even))


def pieces(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if sum(sizes) != x.shape[x.axis(axis)]:
        raise Unsupported(f"Sizes {list(sizes)} do not add up to axis {axis} of shape {list(x.shape)}.")
    return [x.slice(axis, end - size, end) for size, end in zip(sizes, itertools.accumulate(sizes))]


@rule("Pad", note="`pads` and `axes` fixed")
def pad_(
    site: Site,
    x: Value,
    pads: Value | Sequence[int],
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    choice("mode", mode, ("constant", "edge", "reflect", "wrap"))
    amounts = ints(pads, "pads")
    chosen = range(x.rank) if axes is None else [x.axis(axis) for axis in ints(axes, "axes")]
    if len(amounts) != 2 * len(chosen):
        raise Unsupported(f"It has {len(amounts)} pads for {len(chosen)} axes.")
    widths = dict(zip(chosen, zip(amounts, amounts[len(chosen) :])))
    if mode == "constant":
        return pad(x, widths, 0 if value is None else value)
    # PopART has a gradient for constant padding only.
    x = pad(x, {axis: (min(before, 0), min(after, 0)) for axis, (before, after) in widths.items()})
    for axis, sides in widths.items():
        before, after = (max(side, 0) for side in sides)
        sources = np.pad(np.arange(x.shape[axis]), (before, after), mode)  # type: ignore[call-overload]
        x = concat([x.take(axis, sources[:before]), x, x.take(axis, sources[len(sources) - after :])], axis)
    return x


def pad(x: Value, widths: dict[int, tuple[int, int]], fill: Operand = 0) -> Value:
    """Adds `fill` before and after each of the axes. A negative width crops."""
    fill = x.like(fill).cast(x.dtype)
    grown = [[max(width, 0) for width in widths.get(axis, (0, 0))] for axis in range(x.rank)]
    if x.is_float and x.size and fill.scalar is not None and any(map(any, grown)):
        x = x.op("Pad", x.constant(np.transpose(grown).ravel(), INT64), fill.scalar or None)
    else:
        for axis, sides in enumerate(grown):
            if any(sides):
                left, right = (x.full([*x.shape[:axis], side, *x.shape[axis + 1 :]], fill) for side in sides)
                x = concat([left, x, right], axis)
    for axis, (before, after) in widths.items():
        x = x.slice(axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x


@rule("DepthToSpace")
def depth_to_space(site: Site, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    choice("mode", mode, ("DCR", "CRD"))
    batch, _, height, width = x.shape
    if mode == "DCR":
        blocks = x.reshape([batch, blocksize, blocksize, -1, height, width]).transpose([0, 3, 4, 1, 5, 2])
    else:
        blocks = x.reshape([batch, -1, blocksize, blocksize, height, width]).transpose([0, 1, 4, 2, 5, 3])
    return blocks.reshape([batch, -1, height * blocksize, width * blocksize])


@rule("SpaceToDepth")
def space_to_depth(site: Site, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    choice("mode", mode, ("DCR", "CRD"))
    batch, channels, height, width = x.shape[0], x.shape[1], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape([batch, channels, height, blocksize, width, blocksize])
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return blocks.transpose(order).reshape([batch, -1, height, width])


@rule("Trilu")
def trilu(site: Site, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows = x.positions(-2) + (k.cast(INT32).reshape([]) if k else 0)
    return (x.positions(-1) < rows if upper else x.positions(-1) > rows).where(0, x)
