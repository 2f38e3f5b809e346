"""Operators that cut a tensor, or pad it, at positions known at construction."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op, onnx_op
from ipu_kit.emulator.engine.ops.shapes import rearranging
from ipu_kit.emulator.engine.storage_types import to_torch

_STEP_PATTERN = "Slice2SliceSubsample"


def _picking(call: Call, picks: Sequence[range]) -> Kernel:
    """Keep one range of positions on each axis."""
    flips = [axis - len(picks) for axis, pick in enumerate(picks) if pick.step < 0]
    rising = [pick[::-1] if pick.step < 0 else pick for pick in picks]
    index = (..., *(slice(pick[0], pick[-1] + 1, pick.step) if pick else slice(0) for pick in rising))
    run = (lambda x: x[index].flip(flips)) if flips else lambda x: x[index]
    return rearranging(call, run, [len(pick) for pick in picks])


def _slice(call: Call, starts: list[int], ends: list[int], axes: list[int], steps: list[int]) -> Kernel:
    x = call.input()
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    call.require(len(starts) == len(ends) == len(axes) == len(steps), "its lists differ in length")
    call.require(all(steps), "a step is 0")
    picks = [range(size) for size in x.shape]
    for start, end, axis, step in zip(starts, ends, axes, steps):
        picks[call.axis(axis, x.rank)] = range(x.shape[axis])[start:end:step]
    if _STEP_PATTERN in call.options.disabled_patterns:
        call.require(set(steps) <= {1, -1}, f"steps other than 1 and -1 need the pattern {_STEP_PATTERN}")
    return _picking(call, picks)


@graphcore_op("Slice")
def slice_by_attributes(call: Call) -> Kernel:
    return _slice(call, *(call.attribute(name, []) for name in ("starts", "ends", "axes", "steps")))


@onnx_op("Slice")
def slice_of(call: Call) -> Kernel:
    if call.node.opset < 10:
        return slice_by_attributes(call)
    axes, steps = (
        call.static_ints(i, role) if call.has(i) else [] for i, role in [(3, "axes"), (4, "steps")]
    )
    return _slice(call, call.static_ints(1, "starts"), call.static_ints(2, "ends"), axes, steps)


@graphcore_op("Subsample")
def subsample(call: Call) -> Kernel:
    x, strides = call.input(), call.attribute("strides", [])
    call.require(len(strides) <= x.rank, f"it has {len(strides)} strides for {x}")
    call.require(min(strides, default=1) > 0, f"the strides must be positive, and are {strides}")
    return _picking(call, [range(0, size, step) for size, step in zip(x.shape, strides + [1] * x.rank)])


@onnx_op("Split")
def split(call: Call) -> Kernel:
    x, parts = call.input(), len(call.node.outputs)
    axis = call.axis(call.attribute("axis", 0), x.rank)
    sizes = call.attribute("split", None) or [x.shape[axis] // parts] * parts
    call.require(len(sizes) == parts, f"it has {parts} outputs for the sizes {sizes}")
    call.require(sum(sizes) == x.shape[axis], f"the sizes {sizes} do not add up to axis {axis} of {x}")
    types = [x.with_shape((*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes]
    dim = axis - x.rank
    run = (lambda x: x.split(sizes, dim)) if parts > 1 else lambda x: x
    return Kernel(run, types, Stacking.FIRST, exact=True, view=True)


def torch_pads(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """Padding in torch's order: the last axis first."""
    return [int(pad) for pair in reversed(list(zip(before, after))) for pad in pair]


@onnx_op("Pad")
def pad(call: Call) -> Kernel:
    x = call.input()
    if call.node.opset < 11:
        pads, value = call.attribute("pads"), call.attribute("value", 0.0)
    else:
        pads, value = (
            call.static_ints(1, "pads"),
            call.static_float(2, "constant_value") if call.has(2) else 0,
        )
    call.require(len(pads) == 2 * x.rank, f"it needs two pads for each axis of {x}, and has {pads}")
    before, after = pads[: x.rank], pads[x.rank :]
    shape = [sum(sizes) for sizes in zip(x.shape, before, after)]
    call.require(min(shape, default=0) >= 0, f"the pads {pads} remove more than all of {x}")
    mode = call.choice("mode", ["constant", "reflect", "edge"], "constant")
    if mode == "constant":
        amounts = torch_pads(before, after)
        return Kernel(
            lambda x: functional.pad(x, amounts, value=value), [x.with_shape(shape)], Stacking.FIRST
        )
    sources = {
        axis - x.rank: _padded_positions(x.shape[axis], before[axis], after[axis], mode)
        for axis in range(x.rank)
        if before[axis] or after[axis]
    }

    def run(x: Tensor) -> Tensor:
        for dim, positions in sources.items():
            x = torch.index_select(x, dim, positions)
        return x

    kernel = rearranging(call, run, shape, view=False)
    kernel.gradient_refusal = f"PopART has no gradient for padding in the mode '{mode}'"
    return kernel


def _padded_positions(size: int, before: int, after: int, mode: str) -> Tensor:
    positions = np.arange(-before, size + after)
    if mode == "edge" or size == 1:
        return to_torch(positions.clip(0, size - 1))
    period = 2 * (size - 1)
    return to_torch(np.minimum(positions % period, -positions % period))
