"""Pooling."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, onnx_op
from ipu_kit.emulator.engine.ops.derivatives import with_backward
from ipu_kit.emulator.engine.ops.windows import Window, read_window, spatial_rank

MAX_POOLS = {1: functional.max_pool1d, 2: functional.max_pool2d, 3: functional.max_pool3d}
_AVERAGE_POOLS = {1: functional.avg_pool1d, 2: functional.avg_pool2d, 3: functional.avg_pool3d}


def _torch_can_pad(window: Window) -> bool:
    return window.symmetric and all(2 * pad <= size for pad, size in zip(window.before, window.kernel))


def _pooling(call: Call, window: Window, run: Callable[[Tensor], Tensor], *, exact: bool = False) -> Kernel:
    x = call.float_input()
    return Kernel(run, [x.with_shape((*x.shape[:2], *window.output))], Stacking.ROWS, exact=exact)


@onnx_op("MaxPool")
def max_pool(call: Call) -> Kernel:
    window = read_window(call, call.attribute("kernel_shape"))
    call.choice("storage_order", [0], 0)
    call.require(set(window.dilations) == {1}, f"PopART takes no dilations other than 1: {window.dilations}")
    pool, kernel, strides, pads = MAX_POOLS[len(window.kernel)], window.kernel, window.strides, window.pads
    own_padding = _torch_can_pad(window)

    def run(x: Tensor) -> Tensor:
        if own_padding:
            return pool(x, kernel, strides, window.before)
        return pool(functional.pad(x, pads, value=-math.inf), kernel, strides)

    return _pooling(call, window, with_backward(call, run, partial(_to_every_tie, window)), exact=True)


def _to_every_tie(window: Window, gradient: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """torch gives a window's gradient to the first of its largest elements, and PopART to each."""
    padded = functional.pad(x, window.pads, value=math.nan)
    total = torch.zeros_like(padded)
    for starts in itertools.product(*map(range, window.kernel)):
        spans = zip(starts, window.output, window.strides)
        taps = (
            slice(None),
            slice(None),
            *(slice(start, start + (count - 1) * step + 1, step) for start, count, step in spans),
        )
        total[taps] += gradient * (padded[taps] == y)
    return functional.pad(total, [-pad for pad in window.pads])


@onnx_op("AveragePool")
def average_pool(call: Call) -> Kernel:
    window = read_window(call, call.attribute("kernel_shape"))
    call.choice("count_include_pad", [0], 0)
    pool, kernel, strides, pads = (
        _AVERAGE_POOLS[len(window.kernel)],
        window.kernel,
        window.strides,
        window.pads,
    )
    if _torch_can_pad(window) and all(k <= size for k, size in zip(kernel, call.input().shape[2:])):
        return _pooling(call, window, lambda x: pool(x, kernel, strides, window.before, False, False))

    def run(x: Tensor) -> Tensor:
        share_inside = pool(functional.pad(torch.ones_like(x[:1, :1]), pads), kernel, strides)
        return pool(functional.pad(x, pads), kernel, strides) / share_inside.clamp_min(
            0.5 / math.prod(kernel)
        )

    return _pooling(call, window, run)


@onnx_op("GlobalAveragePool")
def global_average_pool(call: Call) -> Kernel:
    x, dims = call.float_input(), tuple(range(-spatial_rank(call), 0))
    return Kernel(
        lambda x: x.mean(dims, True), [x.with_shape((*x.shape[:2], *[1] * len(dims)))], Stacking.FIRST
    )


@onnx_op("GlobalMaxPool")
def global_max_pool(call: Call) -> Kernel:
    whole = replace(call.node, attributes={"kernel_shape": list(call.input().shape[2:])})
    return max_pool(replace(call, node=whole))
