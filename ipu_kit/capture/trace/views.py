"""Reads and writes of some of a tensor's elements, spelt without aliasing.

Elements are named by `positions`: an integer tensor of row-major indices into the whole.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def all_positions(whole: Tensor) -> Tensor:
    return torch.arange(whole.numel()).reshape(whole.shape)


def view_positions(view: Tensor, whole: Tensor) -> Tensor:
    """Which element of `whole` each element of `view` shares its memory with; -1 for none."""
    table = torch.full([whole.untyped_storage().nbytes() // whole.element_size()], -1)
    table.as_strided(whole.shape, whole.stride(), whole.storage_offset()).copy_(all_positions(whole))
    return table.as_strided(view.shape, view.stride(), view.storage_offset())


def read(whole: Tensor, positions: Tensor) -> Tensor:
    box = _box(whole, positions)
    part = whole.reshape(-1).index_select(0, positions.reshape(-1)) if box is None else whole[box]
    return part.reshape(positions.shape)


def write(whole: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    """`whole` with `values`, which have the shape of `positions`, in their places."""
    if positions.numel() == 0:
        return whole
    box = _box(whole, positions)
    if box is not None:
        return _splice(whole, box, values.reshape([part.stop - part.start for part in box]), 0)
    # A gather is cheaper than a scatter on an IPU, and has a gradient for both operands.
    sources = torch.arange(whole.numel())
    sources[positions.reshape(-1)] = torch.arange(positions.numel()) + whole.numel()
    return torch.cat([whole.reshape(-1), values.reshape(-1)]).index_select(0, sources).reshape(whole.shape)


def _box(whole: Tensor, positions: Tensor) -> tuple[slice, ...] | None:
    """The slices that pick exactly `positions`, in order, if there are any."""
    flat = positions.reshape(-1)
    if flat.numel() == 0:
        return None
    first, last = (np.unravel_index(int(flat[end]), tuple(whole.shape)) for end in (0, -1))
    box = tuple(slice(int(start), int(stop) + 1) for start, stop in zip(first, last))
    return box if torch.equal(all_positions(whole)[box].reshape(-1), flat) else None


def _splice(whole: Tensor, box: tuple[slice, ...], values: Tensor, axis: int) -> Tensor:
    if whole.shape == values.shape:
        return values
    start, stop, size = box[axis].start, box[axis].stop, whole.shape[axis]
    if stop - start == size:
        return _splice(whole, box, values, axis + 1)
    before = [whole.narrow(axis, 0, start)] if start else []
    after = [whole.narrow(axis, stop, size - stop)] if stop < size else []
    middle = _splice(whole.narrow(axis, start, stop - start), box, values, axis + 1)
    return torch.cat([*before, middle, *after], axis)
