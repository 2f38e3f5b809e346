"""The geometry that convolutions and pools share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipu_kit.graph.dtypes import Unsupported
from ipu_kit.graph.lowering.rules import choice
from ipu_kit.graph.lowering.shaping import pad
from ipu_kit.graph.lowering.value import Value

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        room = self.size + self.before + self.after - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        # No window starts in the padding at the end.
        return min(-(-room // self.stride), (self.size + self.before - 1) // self.stride) + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches beyond the padding."""
        return max((self.count - 1) * self.stride + self.span - self.size - self.before - self.after, 0)

    @property
    def positions(self) -> np.ndarray:
        """[count, kernel] positions in the padded axis."""
        return np.arange(self.count)[:, None] * self.stride + np.arange(self.kernel) * self.dilation


def sliding_windows(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    choice("auto_pad", auto_pad, AUTO_PADS)
    rank = len(sizes)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if not rank or {len(kernel_shape), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise Unsupported(
            f"Its kernel, strides, dilations or pads do not fit an image of shape {list(sizes)}."
        )
    windows = []
    for axis, (size, kernel, stride, dilation) in enumerate(zip(sizes, kernel_shape, strides, dilations)):
        sides = pads[axis], pads[axis + rank]
        if auto_pad.startswith("SAME"):
            total = (-(-size // stride) - 1) * stride + (kernel - 1) * dilation + 1 - size
            sides = split_padding(max(total, 0), auto_pad)
        windows.append(
            Window(size, kernel, stride, dilation, *sides, bool(ceil_mode) and auto_pad == "NOTSET")
        )
    if any(window.count < 1 for window in windows):
        raise Unsupported(f"Its kernel {list(kernel_shape)} is larger than the padded image {list(sizes)}.")
    return windows


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def window_attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    """The same windows in explicit form, which is all that PopART is trusted with."""
    return {
        "kernel_shape": [window.kernel for window in windows],
        "strides": [window.stride for window in windows],
        "pads": [window.before for window in windows]
        + [window.after + window.overhang for window in windows],
    }


def unfold(x: Value, windows: Sequence[Window], fill: float) -> Value:
    """[batch, channels, *counts, elements of one window]."""
    widths = {axis: (window.before, window.after + window.overhang) for axis, window in enumerate(windows, 2)}
    x = pad(x, widths, fill)
    for index, window in enumerate(windows):
        x = x.take(2 + 2 * index, window.positions)
    x = x.transpose([0, 1, *range(2, x.rank, 2), *range(3, x.rank, 2)])
    return x.reshape([*x.shape[: 2 + len(windows)], math.prod(window.kernel for window in windows)])
