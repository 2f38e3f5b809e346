"""Operators that rearrange a tensor's elements."""

from __future__ import annotations

import math
from typing import Callable, Sequence

import torch
from torch import Tensor

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op, onnx_op


def rearranging(call: Call, run: Callable[..., Tensor], shape: Sequence[int], *, view: bool = True) -> Kernel:
    return Kernel(run, [call.input().with_shape(shape)], Stacking.FIRST, exact=True, view=view)


def _reshaping(call: Call, shape: Sequence[int]) -> Kernel:
    target = (*call.lead, *shape)
    return rearranging(call, lambda x: x.reshape(target), shape)


def _reshape(call: Call, wanted: Sequence[int]) -> Kernel:
    x = call.input()
    problem = f"it cannot reshape {x} to {list(wanted)}"
    call.require(min(wanted, default=0) >= -1, f"{problem}: no size may be below -1")
    call.require(list(wanted).count(-1) <= 1, f"{problem}: only one size may be -1")
    shape = [x.shape[axis] if size == 0 and axis < x.rank else size for axis, size in enumerate(wanted)]
    if -1 in shape:
        shape[shape.index(-1)] = x.size // max(-math.prod(shape), 1)
    call.require(math.prod(shape) == x.size, f"{problem}: the numbers of elements differ")
    return _reshaping(call, shape)


@onnx_op("Reshape")
def reshape(call: Call) -> Kernel:
    return _reshape(call, call.static_ints(1, "shape"))


@graphcore_op("Reshape")
def reshape_by_attribute(call: Call) -> Kernel:
    return _reshape(call, call.attribute("shape"))


@onnx_op("Flatten")
def flatten(call: Call) -> Kernel:
    x, axis = call.input(), call.attribute("axis", 1)
    axis = axis if axis == x.rank else call.axis(axis, x.rank)
    return _reshaping(call, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@onnx_op("Squeeze")
def squeeze(call: Call) -> Kernel:
    x = call.input()
    ones = {axis for axis, size in enumerate(x.shape) if size == 1}
    axes = {call.axis(axis, x.rank) for axis in call.attribute("axes", [])} or ones
    call.require(axes <= ones, f"the axes {sorted(axes - ones)} of {x} do not have size 1")
    return _reshaping(call, [size for axis, size in enumerate(x.shape) if axis not in axes])


@onnx_op("Unsqueeze")
def unsqueeze(call: Call) -> Kernel:
    shape, given = list(call.input().shape), call.attribute("axes")
    axes = {call.axis(axis, len(shape) + len(given)) for axis in given}
    call.require(len(axes) == len(given), f"the axes {given} repeat")
    for axis in sorted(axes):
        shape.insert(axis, 1)
    return _reshaping(call, shape)


def permutation(call: Call) -> list[int]:
    x = call.input()
    order = call.attribute("perm", None) or list(reversed(range(x.rank)))
    call.require(sorted(order) == list(range(x.rank)), f"{order} is not a permutation of the axes of {x}")
    return order


@onnx_op("Transpose")
def transpose(call: Call) -> Kernel:
    order, lead = permutation(call), len(call.lead)
    dims = (*range(lead), *(axis + lead for axis in order))
    return rearranging(call, lambda x: x.permute(dims), [call.input().shape[axis] for axis in order])


@onnx_op("Expand")
def expand(call: Call) -> Kernel:
    x = call.input()
    shape = call.broadcast(x.shape, call.static_ints(1, "shape"))
    aligned, target = (*call.lead, *[1] * (len(shape) - x.rank), *x.shape), (*call.lead, *shape)
    return rearranging(call, lambda x: x.reshape(aligned).expand(target), shape)


@onnx_op("Tile")
def tile(call: Call) -> Kernel:
    x, given = call.input(), call.static(1, "repeats")
    call.require(given.dtype.name == "int64", f"the repeats must be int64, not {given.dtype}")
    call.require(
        given.shape == (x.rank,), f"it needs one repeat for each axis of {x}, and has {given.tolist()}"
    )
    call.require((given > 0).all(), f"the repeats must be positive, and are {given.tolist()}")
    repeats = [1] * len(call.lead) + given.tolist()
    return rearranging(call, lambda x: x.repeat(repeats), given * x.shape, view=False)


@onnx_op("Concat")
def concat(call: Call) -> Kernel:
    inputs = call.inputs()
    first = inputs[0]
    axis = call.axis(call.attribute("axis"), first.rank)
    call.same_dtype(*inputs)
    others = {(each.rank, each.shape[:axis], each.shape[axis + 1 :]) for each in inputs}
    call.require(len(others) == 1, f"{', '.join(map(str, inputs))} may differ only on axis {axis}")
    shape = (*first.shape[:axis], sum(each.shape[axis] for each in inputs), *first.shape[axis + 1 :])
    dim = axis - first.rank
    return Kernel(lambda *inputs: torch.cat(inputs, dim), [first.with_shape(shape)], Stacking.ALL, exact=True)


@graphcore_op("Reverse")
def reverse(call: Call) -> Kernel:
    x, axes = call.input(), call.attribute("dimensions", [])
    call.require(all(0 <= axis < x.rank for axis in axes), f"the axes {axes} must lie in [0, {x.rank - 1}]")
    call.require(len(set(axes)) == len(axes), f"the axes {axes} repeat")
    dims = [axis - x.rank for axis in axes]
    return rearranging(call, lambda x: x.flip(dims), x.shape, view=False)


def _image(call: Call) -> tuple[int, ...]:
    call.require(call.input().rank == 4, f"the input must have rank 4, and is {call.input()}")
    call.require(call.attribute("blocksize") > 0, "'blocksize' must be positive")
    return call.input().shape


def _shuffling(call: Call, blocks: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> Kernel:
    call.require(math.prod(blocks) == call.input().size, f"'blocksize' does not divide {call.input()}")
    kernel = rearranging(
        call, lambda x: x.reshape(-1, *blocks[1:]).permute(*order).reshape(-1, *shape[1:]), shape, view=False
    )
    kernel.stacking = Stacking.ROWS
    return kernel


@onnx_op("DepthToSpace")
@graphcore_op("DepthToSpace")
def depth_to_space(call: Call) -> Kernel:
    (rows, channels, height, width), block = _image(call), call.attribute("blocksize")
    depth = channels // block**2
    shape = (rows, depth, height * block, width * block)
    if call.choice("mode", ["DCR", "CRD"], "DCR") == "DCR":
        return _shuffling(call, (rows, block, block, depth, height, width), (0, 3, 4, 1, 5, 2), shape)
    return _shuffling(call, (rows, depth, block, block, height, width), (0, 1, 4, 2, 5, 3), shape)


@onnx_op("SpaceToDepth")
def space_to_depth(call: Call) -> Kernel:
    (rows, channels, height, width), block = _image(call), call.attribute("blocksize")
    blocks = (rows, channels, height // block, block, width // block, block)
    shape = (rows, channels * block**2, height // block, width // block)
    return _shuffling(call, blocks, (0, 3, 5, 1, 2, 4), shape)
