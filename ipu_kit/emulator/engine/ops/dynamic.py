"""Operators that read or write a block whose position is known only when they run."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from ipu_kit.emulator.engine.definition import Call, Kernel, graphcore_op
from ipu_kit.emulator.engine.model import TensorType

# Each takes the block that is there and the new one, and gives the block to store.
_WRITES: dict[str, Callable[..., Tensor]] = {
    "DynamicAdd": lambda old, new: old + new.reshape(old.shape),
    "DynamicUpdate": lambda old, new: new.reshape(old.shape),
    "DynamicZero": torch.zeros_like,
}


def _block(call: Call) -> tuple[TensorType, Callable[[Tensor], tuple[Tensor, ...]]]:
    """The block's type, and a function from its offsets to its index. Like Poplar's, it wraps round."""
    x, axes, sizes = call.input(0), call.attribute("axes"), call.attribute("sizes")
    call.require(
        len(axes) == len(sizes) == call.input(1).size, "it needs one size and one offset for each axis"
    )
    lengths = {call.axis(axis, x.rank): size for axis, size in zip(axes, sizes)}
    shape = [lengths.get(axis, size) for axis, size in enumerate(x.shape)]
    call.require(all(map(int.__le__, shape, x.shape)), f"a block of the shape {shape} does not fit in {x}")

    def index(offsets: Tensor) -> tuple[Tensor, ...]:
        starts = dict(zip(lengths, offsets.long().flatten().tolist()))
        spans = [(torch.arange(shape[axis]) + starts.get(axis, 0)) % x.shape[axis] for axis in range(x.rank)]
        return torch.meshgrid(spans, indexing="ij")

    return x.with_shape(shape), index


def _check_block(call: Call, block: TensorType) -> TensorType:
    given = call.input(2)
    call.require((given.dtype, given.size) == (block.dtype, block.size), f"input 2 is {given}, not {block}")
    return given


@graphcore_op("DynamicSlice")
def dynamic_slice(call: Call) -> Kernel:
    block, index = _block(call)
    result = _check_block(call, block) if call.has(2) else block
    return Kernel(
        lambda x, at, *_: x[index(at)].reshape(result.shape), [result], exact=True, no_gradient=[1, 2]
    )


@graphcore_op(*_WRITES)
def dynamic_write(call: Call) -> Kernel:
    (block, index), write = _block(call), _WRITES[call.node.op]
    if call.node.op != "DynamicZero":
        _check_block(call, block)

    def run(x: Tensor, offsets: Tensor, *new: Tensor) -> Tensor:
        where = index(offsets)
        return x.index_put(where, write(x[where], *new))

    return Kernel(run, [call.input()], no_gradient=[1])


@graphcore_op("SequenceSlice")
def sequence_slice(call: Call) -> Kernel:
    source, target, zero_unused = call.input(0), call.input(1), call.attribute("zeroUnused")
    call.same_dtype(source, target)
    call.require(source.shape[1:] == target.shape[1:], f"the rows of {source} and {target} differ")

    def run(source: Tensor, target: Tensor, *plan: Tensor) -> Tensor:
        result = torch.zeros_like(target) if zero_unused else target.clone()
        for count, read, write in zip(*(each.flatten().tolist() for each in plan)):
            result[write : write + count] = source[read : read + count]
        return result

    return Kernel(run, [target], exact=True, no_gradient=[0, 1])
