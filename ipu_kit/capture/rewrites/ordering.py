"""Rewrites of sorting, searching and order statistics."""

from __future__ import annotations

import math
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from ipu_kit.capture.rewrites.table import REWRITES, OnnxOp, in_fp32, rewrites


@rewrites("sort")
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    """ONNX's TopK is stable."""
    if not input.dim():
        return [input, torch.tensor(0)]
    keys = input.long() if input.dtype == torch.bool else input
    return keys.topk(input.shape[dim], dim, largest=descending)


@rewrites("kthvalue")
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    picked = [x.narrow(dim, k - 1, 1) if x.dim() else x for x in sort(input, dim)]
    return [x if keepdim else x.squeeze(dim) for x in picked]


def _rows(input: Tensor, dim: int | None) -> Tensor:
    """With the axis to reduce last."""
    return input.reshape(-1) if dim is None or not input.dim() else input.movedim(dim, -1)


def _sorted_numbers(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted values, their positions, and how many are not NaN. An IPU's sort does not order NaNs."""
    missing = rows.isnan()
    values, positions = sort(rows.masked_fill(missing, math.inf) if rows.is_floating_point() else rows)
    return values, positions, (~missing).sum(-1, keepdim=True)


def _median(input: Tensor, dim: int | None, skips_nan: bool) -> Any:
    rows = _rows(input, dim)
    _, positions, count = _sorted_numbers(rows.detach())
    position = positions.gather(-1, (count - 1).clamp(min=0) // 2)
    if not skips_nan:
        first_nan = rows.isnan().int().argmax(-1, keepdim=True)
        position = torch.where(count < rows.shape[-1], first_nan, position)
    middle = rows.gather(-1, position)
    if dim is not None:
        return middle, position
    if not middle.requires_grad:
        return middle
    ties = (rows == middle) & rows.isfinite()  # They share the gradient.
    shared = rows.masked_fill(~ties, 0).sum() / ties.sum().clamp(min=1)
    return middle.detach() + (shared - shared.detach())


@rewrites("mode")
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The smallest of the most frequent values, where it last occurs."""
    rows = _rows(input, dim)
    values, positions = sort(rows.detach())
    steps = torch.arange(rows.shape[-1])
    run_starts = (steps * (values != values.roll(1, -1))).cummax(-1).values
    position = positions.gather(-1, (steps - run_starts).argmax(-1, keepdim=True))
    return rows.gather(-1, position), position


def _quantile(
    skips_nan: bool,
    input: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    interpolation: str = "linear",
) -> Tensor:
    values, _, count = _sorted_numbers(_rows(input, dim))
    ranks = torch.as_tensor(q, dtype=torch.float32).reshape(-1) * (count - 1).clamp(min=0)
    rounding = {"higher": torch.ceil, "nearest": torch.round}.get(interpolation, torch.floor)
    below = rounding(ranks.detach())
    found = values.gather(-1, below.long())
    if interpolation in ("linear", "midpoint"):
        above = values.gather(-1, ranks.ceil().long())
        found = found.lerp(above, ranks - below if interpolation == "linear" else 0.5)
    return found.masked_fill(count < (1 if skips_nan else values.shape[-1]), math.nan).movedim(-1, 0)


@rewrites("searchsorted")
def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    **_: Any,
) -> Tensor:
    # Counting needs no order, so `sorter` makes no difference.
    bounds = sorted_sequence.unsqueeze(-2) if sorted_sequence.dim() > 1 else sorted_sequence
    values = torch.as_tensor(input).unsqueeze(-1)
    passed = bounds <= values if right or side == "right" else bounds < values
    return passed.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@rewrites("bucketize")
def bucketize(input: Any, boundaries: Tensor, out_int32: bool = False, right: bool = False) -> Any:
    """PopART's operator needs no tensor of every value against every boundary."""
    if not isinstance(input, Tensor) or not boundaries.numel():
        return searchsorted(boundaries, input, out_int32, right)
    common = torch.promote_types(torch.promote_types(input.dtype, boundaries.dtype), torch.int32)
    operands = [input.detach().to(common).reshape(-1), boundaries.detach().to(common)]
    found = OnnxOp("ai.graphcore::Bucketize", operands, {"right": int(right)})
    shaped = OnnxOp("Reshape", [found, list(input.shape)])
    return OnnxOp("Cast", [shaped], {"to": TensorProto.INT32 if out_int32 else TensorProto.INT64})


@rewrites("isin")
def isin(elements: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = (torch.as_tensor(elements).unsqueeze(-1) == torch.as_tensor(test_elements).reshape(-1)).any(-1)
    return ~found if invert else found


@rewrites("histc")
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    values = input.detach().reshape(-1, 1)
    low: Any = min
    high: Any = max
    if min == max:
        low, high = values.aminmax()
        margin = (low == high).float()
        low, high = low - margin, high + margin
    found = ((values - low) * bins / (high - low)).floor().clamp(max=bins - 1)
    return ((found == torch.arange(bins)) & (values <= high)).sum(0)


@rewrites("nonzero_static")
def nonzero_static(input: Tensor, size: int, fill_value: int = -1) -> Tensor:
    """Each chosen element goes to the place that its rank gives it, and all others to one spare place."""
    if not size or not input.dim():
        return torch.zeros(size, input.dim(), dtype=torch.int64)
    chosen = input.detach().reshape(-1).bool()
    places = torch.where(chosen, (chosen.cumsum(0) - 1).clamp(max=size), size)
    flat = torch.zeros(size + 1, dtype=torch.int64).scatter(0, places, torch.arange(len(chosen)))[:size]
    coordinates = []
    for length in reversed(input.shape[1:]):
        coordinates.append(flat % length)
        flat = flat // length
    is_spare = torch.arange(size).unsqueeze(1) >= chosen.sum()
    return torch.stack([flat, *coordinates[::-1]], 1).masked_fill(is_spare, fill_value)


REWRITES.update(
    msort=lambda input: sort(input, 0)[0],
    argsort=lambda *args, **kwargs: sort(*args, **kwargs)[1],
    median=lambda input, dim=None, keepdim=False: _median(input, dim, skips_nan=False),
    nanmedian=lambda input, dim=None, keepdim=False: _median(input, dim, skips_nan=True),
    # A rank above 2048 does not fit fp16.
    quantile=in_fp32(lambda *args, **kwargs: _quantile(False, *args, **kwargs)),
    nanquantile=in_fp32(lambda *args, **kwargs: _quantile(True, *args, **kwargs)),
)
