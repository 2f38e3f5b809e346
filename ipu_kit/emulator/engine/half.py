"""Rounding float32 values to those that float16 can hold, overflow and underflow included."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from ipu_kit.emulator.engine.randomness import derive_seed, generator
from ipu_kit.emulator.engine.storage_types import to_torch

_SPARE = 2**13  # float32 values from one normal float16 value up to the next
_SUBNORMAL_STEP = 2.0**-24
_CHUNK = 2**18  # elements rounded at a time, so that they stay in the cache between passes

_KEPT_BITS = to_torch(np.array(-_SPARE, np.int32))
_ZERO = to_torch(np.zeros((), np.float32))


def round_to_half(values: Tensor, seed: int | None = None) -> Tensor:
    """A new float32 tensor, rounded to nearest or, given a seed, stochastically and without bias."""
    copy = values.detach().clone()
    return round_to_half_(copy if is_packed(copy) else copy.contiguous(), seed)


def is_packed(values: Tensor) -> bool:
    """Whether the elements fill one block of memory, as `round_to_half_` needs."""
    return values.is_contiguous() or values.is_contiguous(memory_format=torch.channels_last)


def round_to_half_(values: Tensor, seed: int | None = None) -> Tensor:
    """`round_to_half` in place, for a packed tensor that autograd does not follow."""
    size = values.numel()
    if seed is None and size <= _CHUNK:
        return values.copy_(values.half())
    offset = values.storage_offset()
    for start in range(0, size, _CHUNK):
        chunk = values.as_strided([min(_CHUNK, size - start)], [1], offset + start)
        if seed is None:
            chunk.copy_(chunk.half())
        else:
            _round_stochastically(chunk, derive_seed(seed + start) % _CHUNK)
    return values


def _round_stochastically(values: Tensor, offset: int) -> None:
    """Random low bits, then truncation, settle normal values. Subnormals have a coarser grid, and a second draw.

    That draw is less than half a step, so it moves no value that float16 holds.
    """
    (bit_noise, subnormal_noise), window = _noise(), slice(offset, offset + values.numel())
    if math.isnan(values.sum()):  # Adding to a NaN whose bits are all set would carry it round to zero.
        values[values.isnan()] = math.nan
    values.view(torch.int32).add_(bit_noise[window]).bitwise_and_(_KEPT_BITS)
    values.copy_(values.add_(subnormal_noise[window]).half())
    values.add_(_ZERO)  # or the draw would give zeros a random sign


@lru_cache(maxsize=None)
def _noise() -> tuple[Tensor, Tensor]:
    """Two shuffled even grids. A random window of them costs nothing, unlike fresh random numbers."""
    rng, limit = generator(0), 0.5 - 1 / _SPARE
    bits = (rng.permutation(_CHUNK) % _SPARE).astype(np.int32)
    steps = ((rng.permutation(_CHUNK) + 0.5) / _CHUNK - 0.5).clip(-limit, limit) * _SUBNORMAL_STEP
    return to_torch(np.tile(bits, 2)), to_torch(np.tile(steps.astype(np.float32), 2))
