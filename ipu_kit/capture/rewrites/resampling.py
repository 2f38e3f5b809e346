"""Rewrites of pooling and interpolation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.capture.rewrites.table import REWRITES, OnnxOp, per_axis, rewrites


def _window(rank: int, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    return {
        "kernel_shape": per_axis(kernel_size, rank),
        "strides": per_axis(stride or kernel_size, rank),
        "pads": per_axis(padding, rank) * 2,
        "ceil_mode": int(ceil_mode),
    }


def _pad_to_reach(input: Tensor, attrs: dict[str, Any], output: Sequence[int]) -> None:
    """torch drops a last window that would start in the padding, so say with pads how far the windows reach."""
    rank = len(output)
    for axis, (size, count) in enumerate(zip(input.shape[2:], output)):
        span = attrs.get("dilations", [1] * rank)[axis] * (attrs["kernel_shape"][axis] - 1) + 1
        reach = (count - 1) * attrs["strides"][axis] + span - size - attrs["pads"][axis]
        attrs["pads"][rank + axis] = max(attrs["pads"][rank + axis], reach)
    attrs["ceil_mode"] = 0


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | OnnxOp:
    pool = partial(
        getattr(functional, f"max_pool{rank}d"), kernel_size=kernel_size, stride=stride or kernel_size
    )
    pool = partial(pool, padding=padding, dilation=dilation, ceil_mode=ceil_mode)
    if input.dim() == rank + 1:
        return pool(input.unsqueeze(0)).squeeze(0)
    attrs = {**_window(rank, kernel_size, stride, padding, ceil_mode), "dilations": per_axis(dilation, rank)}
    if ceil_mode:
        _pad_to_reach(input, attrs, pool(torch.zeros(1, 1, *input.shape[2:])).shape[2:])
    return OnnxOp("MaxPool", [input], attrs)


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | OnnxOp:
    stock = getattr(functional, f"avg_pool{rank}d")
    attrs = _window(rank, kernel_size, stride, padding, ceil_mode)
    kernel, strides, pads = attrs["kernel_shape"], attrs["strides"], attrs["pads"]
    divisor = [divisor_override] if divisor_override else []
    settings = (kernel, strides, pads[:rank], ceil_mode, count_include_pad, *divisor)
    if input.dim() == rank + 1:
        return stock(input.unsqueeze(0), *settings).squeeze(0)
    if not ceil_mode and not divisor:
        return OnnxOp("AveragePool", [input], {**attrs, "count_include_pad": int(count_include_pad)})
    # Pool over explicit zeros, then correct each window's divisor by what torch makes of an input of ones.
    ones = torch.ones(1, 1, *input.shape[2:])
    wanted = stock(ones, *settings)
    _pad_to_reach(input, attrs, wanted.shape[2:])
    widths = [pads[side + axis] for axis in reversed(range(rank)) for side in (0, rank)]
    pooled, filled = (stock(functional.pad(x, widths), kernel, strides) for x in (input, ones))
    return pooled * (wanted / filled)


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Tensor:
    sizes, counts = input.shape[-rank:], _counts(input, output_size, rank)
    if math.prod(counts) == 1:
        return input.mean(list(range(-rank, 0)), keepdim=True)
    if not any(size % count for size, count in zip(sizes, counts)):
        return getattr(functional, f"avg_pool{rank}d")(
            input, [size // count for size, count in zip(sizes, counts)]
        )
    for axis, size, count in zip(range(-rank, 0), sizes, counts):
        input = _resample(input, axis, functional.adaptive_avg_pool1d(torch.eye(size), count))
    return input


def _adaptive_max_pool(rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    windows = []
    for size, count in zip(input.shape[-rank:], _counts(input, output_size, rank)):
        steps = torch.arange(count).unsqueeze(1)
        starts, lasts = steps * size // count, ((steps + 1) * size - 1) // count
        windows.append(torch.minimum(starts + torch.arange(int((lasts - starts).max()) + 1), lasts))
    return _max_over(input, windows)


def _max_pool_with_indices(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    windows = []
    settings = (
        per_axis(setting, rank) for setting in (kernel_size, stride or kernel_size, padding, dilation)
    )
    for size, kernel, step, pad, gap in zip(input.shape[-rank:], *settings):
        count = functional.max_pool1d(torch.zeros(1, size), kernel, step, pad, gap, ceil_mode).shape[1]
        taps = torch.arange(count).unsqueeze(1) * step - pad + torch.arange(kernel) * gap
        outside = (taps < 0) | (taps >= size)
        windows.append(torch.where(outside, taps.masked_fill(outside, size).amin(1, keepdim=True), taps))
    return _max_over(input, windows)


def _max_over(input: Tensor, windows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The largest value in each window, and its position. Each axis has a `[windows, taps]` table."""
    rank, positions = len(windows), torch.zeros(1, 1, dtype=torch.int64)
    for size, taps in zip(input.shape[-rank:], windows):
        positions = (positions[:, None, :, None] * size + taps[None, :, None, :]).flatten(2).flatten(0, 1)
    values, chosen = input.flatten(-rank)[..., positions].max(-1)
    return values, positions[torch.arange(len(positions)), chosen]


def _max_unpool(rank: int, input: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any) -> Tensor:
    empty = input.new_zeros([*input.shape[:-rank], math.prod(output_size)])
    return empty.scatter(-1, indices.flatten(-rank), input.flatten(-rank))


def _counts(input: Tensor, output_size: Any, rank: int) -> list[int]:
    listed = list(output_size) if isinstance(output_size, Sequence) else [output_size]
    return [int(count or size) for count, size in zip(listed * (rank // len(listed)), input.shape[-rank:])]


_BY_RANK: dict[str, Callable[..., Any]] = {
    "max_pool{}d": _max_pool,
    "max_pool{}d_with_indices": _max_pool_with_indices,
    "max_unpool{}d": _max_unpool,
    "avg_pool{}d": _avg_pool,
    "adaptive_avg_pool{}d": _adaptive_avg_pool,
    "adaptive_max_pool{}d": _adaptive_max_pool,
}
REWRITES.update(
    {name.format(rank): partial(rewrite, rank) for name, rewrite in _BY_RANK.items() for rank in (1, 2, 3)}
)


@rewrites("functional.interpolate")
def interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Tensor:
    """Every mode is linear and works axis by axis, so torch's result for an identity matrix is its weights.

    PopART's own Resize is exact, and has a true gradient, for few of them.
    """
    rank = input.dim() - 2
    name, given = ("size", size) if scale_factor is None else ("scale_factor", scale_factor)
    for axis, amount in enumerate(given if isinstance(given, Sequence) else [given] * rank):
        length = input.shape[2 + axis]
        identity = torch.eye(length).reshape(length, 1, *[1] * (rank - 1), length)
        amount = amount.item() if isinstance(amount, Tensor) else amount
        target: dict[str, Any] = {name: [*[1] * (rank - 1), amount]}
        weights = functional.interpolate(identity, mode=mode, **target, **options)
        input = _resample(input, 2 + axis, weights.reshape(length, -1))
    return input


def _upsample(mode: str, input: Tensor, size: Any, *rest: Any) -> Any:
    """The operators behind `interpolate`, called directly with a size or with a list of factors."""
    options, scales = ({}, rest) if mode == "nearest" else ({"align_corners": rest[0]}, rest[1:])
    if size is not None and any(scales):
        return NotImplemented
    return interpolate(input, size, scales[0] if size is None else None, mode, **options)


_UPSAMPLINGS = "nearest1d nearest2d nearest3d linear1d bilinear2d bicubic2d trilinear3d"
REWRITES.update({f"upsample_{name}": partial(_upsample, name[:-2]) for name in _UPSAMPLINGS.split()})


@rewrites("affine_grid_generator")
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    rank = len(size) - 2
    plain = functional.affine_grid(torch.eye(rank, rank + 1).unsqueeze(0), [1, *size[1:]], align_corners)
    return functional.pad(plain.reshape(-1, rank), (0, 1), value=1.0) @ theta.transpose(1, 2)


def _resample(input: Tensor, axis: int, weights: Tensor) -> Tensor:
    """Combine the slices along `axis` by a matrix of `[old length, new length]`."""
    old, new = weights.shape
    if not ((weights == 0) | (weights == 1)).all() or (weights.sum(0) != 1).any():
        return (input.movedim(axis, -1) @ weights).movedim(-1, axis)
    sources = weights.argmax(0)
    if new % old == 0 and torch.equal(sources, torch.arange(new) // (new // old)):
        return input.repeat_interleave(new // old, axis)
    return input.index_select(axis, sources)
