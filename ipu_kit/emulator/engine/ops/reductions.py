"""Operators that reduce, sort or accumulate along axes."""

from __future__ import annotations

import math
from functools import partial
from typing import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op, onnx_op
from ipu_kit.emulator.engine.half import round_to_half_
from ipu_kit.emulator.engine.model import TensorType

Reduction = Callable[[Tensor, Sequence[int]], Tensor]


def _merged(x: Tensor, dims: Sequence[int]) -> Tensor:
    """`x` with the given axes moved to the end and made one."""
    return x.movedim(tuple(dims), tuple(range(-len(dims), 0))).flatten(-len(dims))


def _extreme(function: Callable[..., Tensor], x: Tensor, dims: Sequence[int]) -> Tensor:
    value = function(x.detach(), dims, keepdim=True)
    if not x.requires_grad:
        return value
    # PopART gives the whole gradient to every element that ties. The added term is zero, with that gradient.
    return value + torch.where((x == value) & x.isfinite(), x - x.detach(), 0).sum(list(dims), keepdim=True)


def _mean(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.mean(list(dims)) if x.is_floating_point() else x.double().mean(list(dims))


def _half_mean(x: Tensor, dims: Sequence[int]) -> Tensor:
    """PopART stores the sum in float16 and divides by a float16 count. Either can overflow."""
    total = x.sum(list(dims)).contiguous()
    round_to_half_(total.data)
    return total / torch.tensor(float(x.numel() // max(total.numel(), 1))).half().float()


def _l2(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.square().sum(list(dims)).sqrt()


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, dims: x.abs().sum(list(dims)),
    "ReduceL2": _l2,
    "ReduceLogSum": lambda x, dims: x.sum(list(dims)).log(),
    "ReduceLogSumExp": lambda x, dims: x.logsumexp(list(dims)),
    "ReduceMax": partial(_extreme, torch.amax),
    "ReduceMean": _mean,
    "ReduceMin": partial(_extreme, torch.amin),
    "ReduceProd": lambda x, dims: _merged(x, dims).prod(-1),
    "ReduceSum": lambda x, dims: x.sum(list(dims)),
    "ReduceSumSquare": lambda x, dims: x.square().sum(list(dims)),
}


def _reduced(call: Call, given: Sequence[int] | None) -> tuple[list[int], TensorType]:
    """The axes, counted from the end, and the result's type. No list means every axis, and an empty one none."""
    x = call.input()
    axes = set(range(x.rank)) if given is None else {call.axis(axis, x.rank) for axis in given}
    keep = call.attribute("keepdims", 1)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes]
    return [axis - x.rank for axis in sorted(axes)], x.with_shape(shape)


@onnx_op(*_REDUCTIONS)
def reduction(call: Call) -> Kernel:
    dims, result = _reduced(call, call.attribute("axes", None))
    function, shape = _REDUCTIONS[call.node.op], (*call.lead, *result.shape)
    if function is _mean and result.is_half:
        function = _half_mean

    def run(x: Tensor) -> Tensor:
        reduced = function(x, dims) if dims else function(x.unsqueeze(-1), [-1])
        return reduced.to(x.dtype).reshape(shape)

    return Kernel(run, [result], Stacking.FIRST)


@graphcore_op("ReduceMedian")
def median(call: Call) -> Kernel:
    dims, result = _reduced(call, call.attribute("axes", None))
    shape = (*call.lead, *result.shape)

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = (_merged(x, dims) if dims else x.unsqueeze(-1)).median(-1)
        return values.reshape(shape), indices.int().reshape(shape)

    return Kernel(run, [result, result.with_dtype("int32")], Stacking.FIRST, exact=True)


@onnx_op("ArgMax", "ArgMin")
def arg_extreme(call: Call) -> Kernel:
    (dim,), result = _reduced(call, [call.attribute("axis", 0)])
    function = torch.argmax if call.node.op == "ArgMax" else torch.argmin
    keep = bool(call.attribute("keepdims", 1))
    return Kernel(lambda x: function(x, dim, keep).int(), [result.with_dtype("int32")], Stacking.FIRST)


def _sorting(call: Call, count: int | None, descending: bool) -> Kernel:
    x = call.input()
    axis = call.axis(call.attribute("axis", -1), x.rank)
    dim, size = axis - x.rank, x.shape[axis] if count is None else count
    call.require(0 <= size <= x.shape[axis], f"it cannot take {size} elements from axis {axis} of {x}")
    result = x.with_shape((*x.shape[:axis], size, *x.shape[axis + 1 :]))
    takes_few = 0 < 64 * size < x.shape[axis]

    def shortlist(x: Tensor) -> Tensor | None:
        """Twice as many indices as are wanted, rising, unless a tie reaches beyond them."""
        values, indices = x.topk(2 * size, dim, descending)
        last, spare = values.select(dim, size - 1), values.select(dim, -1)
        return indices.sort(dim)[0] if (last > spare if descending else last < spare).all() else None

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        # A stable sort gives ties to the lower index, as ONNX asks. torch.topk does not.
        few = shortlist(x.detach()) if takes_few else None
        indices = torch.sort(
            x.detach() if few is None else x.detach().gather(dim, few),
            stable=True,
            dim=dim,
            descending=descending,
        )[1]
        indices = (
            indices.narrow(dim, 0, size) if few is None else few.gather(dim, indices.narrow(dim, 0, size))
        )
        return x.gather(dim, indices), indices.int()

    return Kernel(run, [result, result.with_dtype("int32")], Stacking.FIRST, exact=True)


@onnx_op("TopK")
def top_k(call: Call) -> Kernel:
    count = call.attribute("k") if call.node.opset < 10 else math.prod(call.static_ints(1, "K"))
    return _sorting(call, count, bool(call.attribute("largest", 1)))


@graphcore_op("Sort")
def sort(call: Call) -> Kernel:
    return _sorting(call, None, bool(call.attribute("descending", 0)))


@onnx_op("CumSum")
def cumulative_sum(call: Call) -> Kernel:
    x, axes = call.input(), call.static_ints(1, "axis")
    call.require(len(axes) == 1, f"the axis must have one element, and is {axes}")
    dim = call.axis(axes[0], x.rank) - x.rank
    exclusive, backwards = call.choice("exclusive", [0, 1], 0), call.choice("reverse", [0, 1], 0)

    def run(x: Tensor) -> Tensor:
        x = x.flip(dim) if backwards else x
        if exclusive:
            x = torch.cat([torch.zeros_like(x.narrow(dim, 0, 1)), x.narrow(dim, 0, x.shape[dim] - 1)], dim)
        sums = x.cumsum(dim, dtype=x.dtype)
        if x.is_floating_point():  # As a product with a triangle, it multiplies the later elements by 0.
            zeros = (x.detach() * 0).flip(dim).cumsum(dim).flip(dim)
            sums = sums + functional.pad(zeros.narrow(dim, 1, x.shape[dim] - 1), [0, 0] * (-dim - 1) + [0, 1])
        return sums.flip(dim) if backwards else sums

    return Kernel(run, [x], Stacking.FIRST)
