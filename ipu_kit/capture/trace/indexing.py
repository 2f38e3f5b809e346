"""Indexing with tensors, as gathers and scatters of static shape.

torch's own operators for it turn every mask into a shape that depends on the data.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipu_kit.capture.dataflow import is_mask
from ipu_kit.capture.trace.bindings import all_positions, write_part

_ALL = slice(None)


def parse(index: Any, rank: int, varies: Callable[[Any], bool]) -> list[Any]:
    """The index as None, ints, slices and tensors, covering every axis. A mask that is left varies."""
    is_tuple = isinstance(index, tuple) or (
        isinstance(index, list) and any(not isinstance(item, (int, np.integer)) for item in index)
    )
    items: list[Any] = []
    for item in index if is_tuple else [index]:
        items += _parse_item(item, varies)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    start = ellipses[0] if ellipses else len(items)
    items[start : start + 1] = [_ALL] * (rank - sum(map(_axes_taken, items)))
    return items


def _parse_item(item: Any, varies: Callable[[Any], bool]) -> list[Any]:
    if isinstance(item, (list, tuple, range, np.ndarray)):
        if len(item) and all(isinstance(part, Tensor) for part in item):
            item = torch.stack([torch.as_tensor(part) for part in item])
        else:
            item = torch.as_tensor(item, dtype=None if len(item) else torch.int64)
    if not isinstance(item, Tensor) or varies(item):
        return [item]
    if item.dim() == 0:
        return [item.item()]
    return list(item.nonzero(as_tuple=True)) if is_mask(item) else [item]


def _axes_taken(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    return item.dim() if is_mask(item) else 1


def without_masks(items: list[Any]) -> list[Any]:
    """With the positions that each mask selects in its place. Their number depends on the mask."""
    return [part for item in items for part in (item.nonzero().unbind(1) if is_mask(item) else [item])]


def is_basic(items: list[Any]) -> bool:
    return not any(isinstance(item, Tensor) for item in items)


def gather(tensor: Tensor, items: list[Any]) -> Tensor:
    """`tensor[items]`, for integer tensors among `items`."""
    tensor = tensor[tuple(_ALL if isinstance(item, Tensor) else item for item in items)]
    kept: list[Any] = [
        item for item in items if not isinstance(item, (int, np.integer)) or isinstance(item, bool)
    ]
    for axis in reversed(range(len(kept))):
        if isinstance(kept[axis], Tensor) and kept[axis].dim() == 0:  # counts as an int
            tensor = _gather_axes(tensor, {axis: kept.pop(axis)})
    indices = {axis: item for axis, item in enumerate(kept) if isinstance(item, Tensor)}
    return _gather_axes(tensor, indices) if indices else tensor


def _gather_axes(tensor: Tensor, indices: dict[int, Tensor]) -> Tensor:
    axes, flat = list(indices), None
    for axis, index in indices.items():
        size = tensor.shape[axis]
        index = torch.where(index < 0, index + size, index)
        flat = index if flat is None else flat * size + index
    assert flat is not None
    start = axes[0]
    if axes[-1] - start >= len(axes):  # not adjacent, so their result comes first
        start = 0
        tensor = tensor.permute([*axes, *(axis for axis in range(tensor.dim()) if axis not in axes)])
    stop = start + len(axes)
    before, merged, after = tensor.shape[:start], math.prod(tensor.shape[start:stop]), tensor.shape[stop:]
    rows = tensor.reshape([*before, merged, *after]).index_select(start, flat.reshape(-1))
    return rows.reshape([*before, *flat.shape, *after])


def scatter(
    tensor: Tensor, items: list[Any], values: Tensor, varies: Callable[[Any], bool], accumulate: bool = False
) -> Tensor | None:
    """`tensor` after `tensor[items] = values`; None if that needs a shape that depends on a mask."""
    if any(map(is_mask, items)):
        return _fill_masked(tensor, items, values, accumulate)
    positions = all_positions(tensor)[tuple(items)]
    values = fit(values, positions.shape)
    if not accumulate and not varies(positions):
        return write_part(tensor, positions, values)
    method = Tensor.scatter_add if accumulate else Tensor.scatter
    return method(tensor.reshape(-1), 0, positions.reshape(-1), values.reshape(-1)).reshape(tensor.shape)


def fit(values: Tensor, shape: torch.Size) -> Tensor:
    """Broadcast as assignment does, which also drops leading axes of size one."""
    while values.dim() > len(shape) and values.shape[0] == 1:
        values = values.squeeze(0)
    return values.expand(shape)


def _fill_masked(tensor: Tensor, items: list[Any], values: Tensor, accumulate: bool) -> Tensor | None:
    position = next(position for position, item in enumerate(items) if is_mask(item))
    before, mask, after = items[:position], items[position], items[position + 1 :]
    if not is_basic(before + after):
        return None
    basic = (*before, *[_ALL] * mask.dim(), *after)
    part = tensor[basic]
    trailing = sum(not isinstance(item, int) for item in after)
    if math.prod(values.shape[: max(values.dim() - trailing, 0)]) != 1:  # one value for each selected row
        return None
    values = fit(values, part.shape[part.dim() - trailing :])
    selected = mask.bool().reshape([*mask.shape, *[1] * trailing])
    filled = torch.where(selected, part + values if accumulate else values, part)
    return write_part(tensor, all_positions(tensor)[basic], filled)


def shortest(items: list[Any]) -> tuple[Any, ...]:
    """Without the whole-axis slices at the end, each of which torch would make an operator."""
    while items and isinstance(items[-1], slice) and items[-1] == _ALL:
        items = items[:-1]
    return tuple(items)
