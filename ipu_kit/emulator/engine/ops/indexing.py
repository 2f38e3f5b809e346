"""Operators that read or write at positions held in a tensor."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op, onnx_op
from ipu_kit.emulator.engine.ops.derivatives import with_backward


def index_error(indices: Tensor, size: int) -> IndexError:
    """A device reads indices as unsigned and checks nothing, so it would give arbitrary values here."""
    low, high = int(indices.min()), int(indices.max())
    return IndexError(
        f"the index {low if low < 0 else high} is outside [0, {size - 1}]. "
        "An IPU does not count negative indices from the end, and would give arbitrary values."
    )


@onnx_op("Gather")
def gather(call: Call) -> Kernel:
    data, indices = call.input(0), call.index_input(1)
    axis = call.axis(call.attribute("axis", 0), data.rank)
    result = data.with_shape((*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))
    dim, shape = axis - data.rank, (*call.lead, *result.shape)
    table = data.rank == 2 and axis == 0 and 0 not in call.stacked and data.shape[0] > 8 * indices.size

    def run(x: Tensor, positions: Tensor) -> Tensor:
        try:
            if (
                table and x.is_leaf and x.requires_grad
            ):  # Spare it a gradient full of zeros for each micro-batch.
                return functional.embedding(positions.long(), x, sparse=True)
            return torch.index_select(x, dim, positions.reshape(-1).long()).reshape(shape)
        except (IndexError, RuntimeError):
            raise index_error(positions, data.shape[axis]) from None

    stacking = Stacking.OWN if call.stacked == {1} and axis == 0 else Stacking.FIRST
    return Kernel(run, [result], stacking, exact=True)


@graphcore_op("GroupedGather")
def grouped_gather(call: Call) -> Kernel:
    data, indices, groups = call.input(0), call.index_input(1), call.attribute("group_size", 1)
    if groups == 1:
        return gather(call)
    axis = call.axis(call.attribute("axis", 0), data.rank)
    call.require(axis > 0, "axis 0 counts the groups, and cannot be gathered from")
    call.require(
        data.shape[:1] == indices.shape[:1] == (groups,), f"both inputs need {groups} groups on axis 0"
    )
    result = data.with_shape((*data.shape[:axis], *indices.shape[1:], *data.shape[axis + 1 :]))

    def run(x: Tensor, positions: Tensor) -> Tensor:
        parts = [each.index_select(axis - 1, where.reshape(-1).long()) for each, where in zip(x, positions)]
        return torch.stack(parts).reshape(result.shape)

    return Kernel(run, [result], exact=True)


@onnx_op("Scatter", "ScatterElements")
def scatter(call: Call) -> Kernel:
    data, indices, updates = call.input(0), call.index_input(1), call.input(2)
    dim = call.axis(call.attribute("axis", 0), data.rank) - data.rank
    call.same_dtype(data, updates)
    call.require(indices.rank == updates.rank == data.rank, f"{data}, {indices} and {updates} differ in rank")
    return Kernel(lambda x, at, values: x.scatter(dim, at.long(), values), [data], Stacking.ALL, exact=True)


_SCATTER_REDUCTIONS = {"sum": "sum", "max": "amax", "min": "amin", "mul": "prod", "none": None}


def _aligned_indices(call: Call, axis: int) -> list[int]:
    """The indices' shape at the data's rank. A vector of indices runs along `axis`."""
    data, indices, grouped = call.input(0), call.index_input(1), int(call.attribute("group_size", 1) > 1)
    shape = list(indices.shape)
    if indices.rank - grouped == 1:
        shape[grouped:grouped] = [1] * (axis - grouped)
    shape += [1] * (data.rank - len(shape))
    fits = len(shape) == data.rank and all(map(int.__le__, shape, data.shape))
    call.require(fits, f"the indices {indices} do not fit the data {data}")
    return shape


@graphcore_op("ScatterReduce")
def scatter_reduce(call: Call) -> Kernel:
    data, size = call.input(), call.attribute("axis_size")
    call.require(
        size > 0 and call.attribute("group_size", 1) > 0, "'axis_size' and 'group_size' must be positive"
    )
    axis, name = call.axis(call.attribute("axis", -1), data.rank), call.attribute("reduction", "sum").lower()
    call.require(
        name in _SCATTER_REDUCTIONS, f"the reduction '{name}' is not one of {list(_SCATTER_REDUCTIONS)}"
    )
    aligned = used = _aligned_indices(call, axis)
    if call.choice("enable_index_broadcast", [0, 1], 1):
        used, spread = list(data.shape), [index for index, each in enumerate(aligned) if each > 1]
        along_axis = spread == ([0, axis] if call.attribute("group_size", 1) > 1 else [axis])
        call.require(aligned == used or along_axis, "the indices must be a vector, or have the data's shape")
    result = call.input(2) if call.has(2) else data.with_shape([*used[:axis], size, *used[axis + 1 :]])
    reduction, window = _SCATTER_REDUCTIONS[name], tuple(slice(each) for each in used)

    def run(x: Tensor, positions: Tensor, initial: Tensor | None = None) -> Tensor:
        positions = positions.long().reshape(aligned).expand(used)
        start = x.new_full(result.shape, int(name == "mul")) if initial is None else initial
        if reduction is None:
            return start.scatter(axis, positions, x[window])
        return start.scatter_reduce(axis, positions, x[window], reduction, include_self=initial is not None)

    def backward(gradient: Tensor, y: Tensor, x: Tensor, positions: Tensor, *initial: Tensor) -> list[Tensor]:
        """Every tie gets the whole gradient, and a product's is divided by each factor, zero or not."""
        positions = positions.long().reshape(aligned).expand(used)
        share = torch.div if name == "mul" else torch.eq
        for_x = gradient.gather(axis, positions) * share(y.gather(axis, positions), x)
        return [for_x, positions, *(gradient * share(y, each) for each in initial)]

    kernel = Kernel(with_backward(call, run, backward) if name in ("max", "min", "mul") else run, [result])
    if used != list(data.shape):
        kernel.device_gradient_refusal = "PopART differentiates it only if the indices have the data's shape"
    return kernel


@onnx_op("OneHot")
def one_hot(call: Call) -> Kernel:
    indices, given, values = call.index_input(0), call.static(1, "depth"), call.input(2)
    call.require(given.ndim == 0, f"the depth must have rank 0, and has the shape {list(given.shape)}")
    call.require(values.shape == (2,), f"the values must be [off, on], and are {values}")
    depth, axis = int(given), call.axis(call.attribute("axis", -1), indices.rank + 1)
    dim = axis - indices.rank - 1

    def run(positions: Tensor, _: None, off_on: Tensor) -> Tensor:
        classes = torch.arange(depth, device="cpu").view(-1, *[1] * (-dim - 1))
        return torch.where(positions.unsqueeze(dim) == classes, off_on[1], off_on[0])

    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    return Kernel(run, [values.with_shape(shape)], Stacking.FIRST, exact=True)


@graphcore_op("Bucketize")
def bucketize(call: Call) -> Kernel:
    x, boundaries, right = call.input(0), call.input(1), bool(call.choice("right", [0, 1], 0))
    call.require(boundaries.rank == 1, f"the boundaries must have rank 1, and are {boundaries}")
    call.same_dtype(x, boundaries)
    return Kernel(
        lambda x, edges: torch.bucketize(x.contiguous(), edges.contiguous(), out_int32=True, right=right),
        [x.with_dtype("int32")],
        Stacking.FIRST,
    )
