"""Rewrites of functions that move elements about without changing them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.capture.findings import Refusal
from ipu_kit.capture.rewrites.table import REWRITES, OnnxOp, along, per_axis, rewrites
from ipu_kit.capture.tensors import map_tensors, tensors_in


def by_position(function: Callable[..., Any]) -> Callable[..., Any]:
    """Rewrites a function whose results are elements of its tensors, or zeros, as a gather.

    The function itself shows where each element goes, when it is given their positions instead.
    """

    def rewrite(*args: Any, **kwargs: Any) -> Any:
        pool = [next(tensors_in((args, kwargs))).new_zeros(1)]

        def positions(tensor: Tensor) -> Tensor:
            start = sum(map(len, pool))
            pool.append(tensor.reshape(-1))
            return torch.arange(start, start + tensor.numel()).reshape(tensor.shape)

        args, kwargs = map_tensors(positions, (args, kwargs))
        elements = torch.cat(pool)
        return map_tensors(
            lambda found: elements.index_select(0, found.reshape(-1)).reshape(found.shape),
            function(*args, **kwargs),
        )

    return rewrite


def _call_method(name: str, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(input, name)(*args, **kwargs)


_REARRANGEMENTS = (
    "diag diagonal diag_embed diagflat block_diag rot90 select_scatter slice_scatter diagonal_scatter "
    "combinations"
)
REWRITES.update({name: by_position(getattr(torch, name)) for name in _REARRANGEMENTS.split()})
_VIEWS = (
    "as_strided diagonal expand narrow permute select split split_with_sizes squeeze t transpose unbind unfold "
    "unsqueeze view"
)
REWRITES.update({f"{name}_copy": partial(_call_method, name) for name in _VIEWS.split()})


def _listed(values: Sequence[Any], named: dict[str, Any]) -> list[int]:
    """Sizes or axes that were passed one by one, as a sequence, or by keyword."""
    values = values or list(named.values())
    return [int(value) for value in (values[0] if isinstance(values[0], Sequence) else values)]


@rewrites("permute")
def permute(input: Tensor, *dims: Any, **named: Any) -> Tensor | OnnxOp:
    order = [axis % input.dim() for axis in _listed(dims, named)]
    return OnnxOp("Transpose", [input], {"perm": order}) if order else input


@rewrites("movedim", "moveaxis")
def movedim(input: Tensor, source: Any, destination: Any) -> Tensor:
    # An empty tensor whose strides name its axes shows the order.
    probe = torch.empty_strided([0] * input.dim(), list(range(input.dim())))
    return input.permute(probe.movedim(source, destination).stride())


@rewrites("tile")
def tile(input: Tensor, *dims: Any, **named: Any) -> Tensor:
    counts = _listed(dims, named)
    counts = [1] * (input.dim() - len(counts)) + counts
    return input.repeat(counts) if counts else input.clone()


@rewrites("repeat_interleave")
def repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, **_: Any) -> Any:
    if repeats is None:
        return NotImplemented
    if dim is None:
        input, dim = input.reshape(-1), 0
    dim %= input.dim()
    if isinstance(repeats, Tensor):
        steps = torch.repeat_interleave(repeats.reshape(-1).expand(input.shape[dim]))
        return input.index_select(dim, steps)
    before, after = input.shape[: dim + 1], input.shape[dim + 1 :]
    return input.unsqueeze(dim + 1).expand(*before, repeats, *after).flatten(dim, dim + 1).contiguous()


@rewrites("unfold")
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    input = input if input.dim() else input.reshape(1)
    axis = dimension % input.dim()
    windows = torch.arange(input.shape[axis]).unfold(0, size, step)
    return input.index_select(axis, windows.reshape(-1)).unflatten(axis, windows.shape).movedim(axis + 1, -1)


@rewrites("tensor_split")
def tensor_split(input: Tensor, sections: Any, dim: int = 0) -> Any:
    cuts = sections.tolist() if isinstance(sections, Tensor) else sections
    parts = torch.arange(input.shape[dim]).tensor_split(cuts)
    return tuple(input.narrow(dim, int(part[0]) if len(part) else 0, len(part)) for part in parts)


@rewrites("meshgrid")
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    vectors = list(tensors_in(tensors))
    shape = [vector.numel() for vector in vectors]
    grids = [x.reshape([-1, *[1] * (len(shape) - 1 - axis)]).expand(shape) for axis, x in enumerate(vectors)]
    return tuple(grid.transpose(0, 1) if indexing == "xy" and len(grids) > 1 else grid for grid in grids)


@rewrites("broadcast_tensors")
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(tensor.expand(shape) for tensor in tensors)


@rewrites("pad")
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """Only constant padding that crops nothing has a gradient in PopART; the rest is slices and gathers."""
    if mode == "constant" and min(pad, default=0) >= 0:
        return NotImplemented
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2])):
        size = input.shape[-1 - axis]
        if mode == "constant":
            input = input.narrow(-1 - axis, max(-before, 0), size + min(before, 0) + min(after, 0))
        elif before or after:
            steps = functional.pad(torch.arange(size).float().reshape(1, 1, -1), (before, after), mode)
            input = input.index_select(-1 - axis, steps.reshape(-1).long())
    return (
        functional.pad(input, [max(width, 0) for width in pad], value=value) if mode == "constant" else input
    )


REWRITES.update(
    {
        f"{name}_pad{rank}d": partial(pad, mode=mode)
        for name, mode in (("reflection", "reflect"), ("replication", "replicate"))
        for rank in (1, 2, 3)
    }
)


@rewrites("index_select")
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor | OnnxOp:
    if not input.dim():
        return input
    return OnnxOp("Gather", [input, index.reshape(-1)], {"axis": dim, "non_negative": 1})


@rewrites("view")
def view(input: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != input.dtype:
        raise Refusal("PopART cannot read a tensor's bits as another dtype.", "Use arithmetic.", "operator")
    return input


@rewrites("roll")
def roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    shifts, dims = (per_axis(() if given is None else given, 1) for given in (shifts, dims))
    if not dims:
        input, dims = input.reshape(-1), [0]
    for shift, dim in zip(shifts, dims):
        size = input.shape[dim]
        if size and shift % size:
            input = torch.cat(input.split([size - shift % size, shift % size], dim)[::-1], dim)
    return input


@rewrites("pixel_shuffle")
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    *batch, channels, height, width = input.shape
    factor = upscale_factor
    blocks = input.reshape(math.prod(batch), channels // factor**2, factor, factor, height, width)
    return blocks.permute(0, 1, 4, 2, 5, 3)


@rewrites("pixel_unshuffle")
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    *batch, channels, height, width = input.shape
    factor = downscale_factor
    blocks = input.reshape(math.prod(batch), channels, height // factor, factor, width // factor, factor)
    return blocks.permute(0, 1, 3, 5, 2, 4)


@rewrites("im2col")
def image_to_columns(input: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    rows, columns = per_axis(padding, 2)
    input = functional.pad(input, [columns, columns, rows, rows])
    for axis, kernel, gap, step in zip((-2, -1), *(per_axis(x, 2) for x in (kernel_size, dilation, stride))):
        starts = torch.arange(0, input.shape[axis] - gap * (kernel - 1), step)
        taps = torch.arange(kernel).unsqueeze(1) * gap + starts
        input = input.index_select(axis, taps.reshape(-1)).unflatten(axis, taps.shape)
    return input.transpose(-3, -2)


@rewrites("index")
def index(input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return input[tuple(slice(None) if item is None else item for item in indices)]


@rewrites("col2im")
def fold(
    input: Tensor, output_size: Sequence[int], kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Tensor:
    area = math.prod(output_size)
    # Position 0 collects what falls into the padding.
    image = torch.arange(1, area + 1, dtype=torch.float64).reshape(1, 1, *output_size)
    targets = functional.unfold(image, kernel_size, dilation, padding, stride).reshape(-1).long()
    channels = input.reshape(-1, len(targets))
    return channels.new_zeros(len(channels), area + 1).index_add(1, targets, channels)[:, 1:]


@rewrites("take_along_dim")
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.reshape(-1)[indices.reshape(-1)]
    sizes = [
        -1 if axis == dim % input.dim() else max(pair)
        for axis, pair in enumerate(zip(input.shape, indices.shape))
    ]
    indices = torch.where(indices < 0, indices + input.shape[dim], indices)
    return input.expand(sizes).gather(dim, indices.expand(sizes))


@rewrites("masked_scatter")
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask.bool())
    if not source.numel():
        return input
    steps = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1).index_select(0, steps).reshape(mask.shape), input)


def _spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    """An index of rows as an index of elements."""
    return index.long().reshape(len(index), *along(source, dim)[1:]).expand(source.shape)


@rewrites("index_add")
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    return input.scatter_add(dim, _spread(index, dim, source), source if alpha == 1 else source * alpha)


@rewrites("put")
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return input.reshape(-1).index_put((index.flatten(),), source.flatten(), accumulate)


@rewrites("index_fill")
def index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    size = input.shape[dim]
    chosen = torch.isin(torch.arange(size), torch.where(index < 0, index + size, index))
    return input.masked_fill(chosen.reshape(along(input, dim)), value)


@rewrites("scatter")
def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None, reduce: str = "none"
) -> Tensor | OnnxOp:
    if not index.numel():
        return input
    updates = torch.as_tensor(value if src is None else src, dtype=input.dtype)
    updates = updates[tuple(map(slice, index.shape))] if updates.dim() else updates.expand(index.shape)
    reduction = {"multiply": "mul"}.get(reduce, reduce)
    return OnnxOp("ScatterElements", [input, index, updates], {"axis": dim, "reduction": reduction})


# For each reduction, ONNX's name and the value that does not change it.
_SCATTER_REDUCTIONS = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("mul", 1),
    "amax": ("max", -math.inf),
    "amin": ("min", math.inf),
}


@rewrites("scatter_reduce")
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Any:
    reduction, neutral = _SCATTER_REDUCTIONS[reduce]
    if include_self and reduce != "mean":
        return scatter(input, dim, index, src, reduce=reduction)
    if not input.is_floating_point():
        raise Refusal(
            f"scatter_reduce({reduce!r}) cannot be captured on integers.", "Use floats.", "operator"
        )
    counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
    start = input if include_self else torch.full_like(input, neutral)
    reduced = start.scatter_reduce(dim, index, src, "sum" if reduce == "mean" else reduce)
    if reduce == "mean":
        reduced = reduced / (counts + include_self).clamp(min=1)
    return torch.where(counts > 0, reduced, input)


def _at_least(rank: int, tensor: Tensor) -> Tensor:
    return tensor.reshape([*[1] * (rank - tensor.dim()), *tensor.shape])


REWRITES.update(
    T=lambda input: input.permute(list(reversed(range(input.dim())))),
    mT=lambda input: input.transpose(-2, -1),
    alias_copy=lambda input: input,
    fliplr=lambda input: input.flip(1),
    flipud=lambda input: input.flip(0),
    hstack=lambda tensors: torch.cat([_at_least(1, x) for x in tensors], int(tensors[0].dim() > 1)),
    vstack=lambda tensors: torch.cat([_at_least(2, x) for x in tensors]),
    column_stack=lambda tensors: torch.cat([x if x.dim() > 1 else x.reshape(-1, 1) for x in tensors], 1),
    channel_shuffle=lambda input, groups: input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2),
    dstack=lambda tensors: torch.cat([torch.atleast_3d(x) for x in tensors], 2),
    hsplit=lambda input, sections: tensor_split(input, sections, int(input.dim() > 1)),
    vsplit=lambda input, sections: tensor_split(input, sections, 0),
    dsplit=lambda input, sections: tensor_split(input, sections, 2),
    take=lambda input, index: input.reshape(-1)[index],
    scatter_add=lambda input, dim, index, src: scatter(input, dim, index, src, reduce="add"),
    index_copy=lambda input, dim, index, source: input.scatter(dim, _spread(index, dim, source), source),
    index_reduce=lambda input, dim, index, source, reduce, include_self=True: input.scatter_reduce(
        dim, _spread(index, dim, source), source, reduce, include_self=include_self
    ),
)
