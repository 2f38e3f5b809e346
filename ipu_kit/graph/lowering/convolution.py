"""Convolutions, with their padding made explicit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ipu_kit.graph.dtypes import INT32, Unsupported
from ipu_kit.graph.lowering.indexing import scatter
from ipu_kit.graph.lowering.rules import Site, choice, ints, rule
from ipu_kit.graph.lowering.shaping import pad
from ipu_kit.graph.lowering.value import Value
from ipu_kit.graph.lowering.windows import (
    AUTO_PADS,
    sliding_windows,
    split_padding,
    unfold,
    window_attributes,
)


@rule("Conv")
def conv(
    site: Site,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Value:
    _check_weights(x, w, w.shape[1] * group, kernel_shape)
    windows = sliding_windows(x.shape[2:], w.shape[2:], **geometry)
    dilations = [window.dilation for window in windows]
    return x.op("Conv", w, bias, group=group, dilations=dilations, **window_attributes(windows))


def _check_weights(x: Value, w: Value, channels: int, kernel_shape: Sequence[int]) -> None:
    if x.rank != w.rank or x.shape[1] != channels or tuple(kernel_shape or w.shape[2:]) != w.shape[2:]:
        raise Unsupported(f"Weights of shape {list(w.shape)} do not fit an input of shape {list(x.shape)}.")


@rule("ConvTranspose")
def conv_transpose(
    site: Site,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Value:
    choice("auto_pad", auto_pad, AUTO_PADS)
    _check_weights(x, w, w.shape[0], kernel_shape)
    rank = x.rank - 2
    for axis, dilation in enumerate(dilations, 2):
        w = _dilated(w, axis, dilation)
    strides, extras = list(strides or [1] * rank), output_padding or [0] * rank
    sides = list(zip(pads, pads[rank:])) or [(0, 0)] * rank
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [size * stride for size, stride in zip(x.shape[2:], strides)]
        whole = [(n - 1) * s + k + extra for n, s, k, extra in zip(x.shape[2:], strides, w.shape[2:], extras)]
        sides = [split_padding(n - m, auto_pad) if n >= m else (0, n - m) for n, m in zip(whole, wanted)]
    attrs = {"group": group, "kernel_shape": list(w.shape[2:]), "strides": strides}
    usual = zip(sides, w.shape[2:], extras, strides)
    if all(min(side) >= 0 and max(side) < kernel and extra < stride for side, kernel, extra, stride in usual):
        flat = [side[end] for end in (0, 1) for side in sides]
        return x.op("ConvTranspose", w, bias, pads=flat, output_padding=list(extras), **attrs)
    widths = {
        axis: (-before, extra - after) for axis, ((before, after), extra) in enumerate(zip(sides, extras), 2)
    }
    y = pad(x.op("ConvTranspose", w, **attrs), widths)
    return y + bias.along(1, y.rank) if bias else y


def _dilated(w: Value, axis: int, dilation: int) -> Value:
    """The kernel with zeros between its taps, since PopART's ConvTranspose takes no dilation."""
    if dilation == 1:
        return w
    spread = pad(w.unsqueeze(axis + 1), {axis + 1: (0, dilation - 1)})
    spread = spread.reshape([*w.shape[:axis], -1, *w.shape[axis + 1 :]])
    return spread.slice(axis, 0, (w.shape[axis] - 1) * dilation + 1)


@rule("Col2Im", note="shapes fixed")
def col2im(site: Site, x: Value, image_shape: Value, block_shape: Value, **geometry: Any) -> Value:
    image, block = ints(image_shape, "image shape"), ints(block_shape, "block shape")
    size, taps = math.prod(image), math.prod(block)
    # Where each element came from. Those from the padding go to one spare position.
    grid = site.constant(np.arange(size).reshape([1, 1, *image]), INT32)
    origins = (
        unfold(grid, sliding_windows(image, block, **geometry), size).reshape([-1, taps]).transpose([1, 0])
    )
    columns = x.reshape([x.shape[0], x.shape[1] // taps, origins.size])
    total = scatter(x.full([*columns.shape[:2], size + 1], 0), 2, origins.reshape([-1]), columns, "add")
    return total.slice(2, 0, size).reshape([*columns.shape[:2], *image])
