"""Rounding float32 values to those that float16 can hold, overflow and underflow included."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ipu_kit.emulator.engine.carriers import to_torch
from ipu_kit.emulator.engine.randomness import derive_seed, generator

_EXPONENT_BITS = 0x7F800000
_STEPS_PER_BINADE = 1024
_LOWEST_BINADE, _HIGHEST_BINADE = 2.0**-14, 2.0**15
_CHUNK = 2**17  # elements rounded at a time, so that the temporaries stay in the cache
_NOISE_OFFSETS = 2**18


def round_to_half(values: torch.Tensor, seed: int | None = None) -> torch.Tensor:
    """A new float32 tensor, rounded to nearest or, given a seed, stochastically and without bias.

    Autograd rounds the gradient that passes back through it in the same way.
    """
    if seed is None:
        return values.half().float()
    return _StochasticRounding.apply(values, seed)


def round_to_half_(values: torch.Tensor, seed: int | None = None) -> torch.Tensor:
    """`round_to_half` in place, for a contiguous tensor that needs no gradient."""
    flat = values.view(-1)
    for start in range(0, len(flat), _CHUNK):
        chunk = flat[start : start + _CHUNK]
        chunk.copy_(chunk.half() if seed is None else _dithered(chunk, derive_seed(seed, start)))
    return values


class _StochasticRounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, seed: int) -> torch.Tensor:
        ctx.seed = seed
        return round_to_half_(values.clone(memory_format=torch.contiguous_format), seed)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        copy = gradients[0].clone(memory_format=torch.contiguous_format)
        return round_to_half_(copy, derive_seed(ctx.seed, 1)), None


def _dithered(values: torch.Tensor, seed: int) -> torch.Tensor:
    """floor(value / ulp + uniform) * ulp, as float16. Unlike adding random bits, it is right for subnormals."""
    binade = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    ulp = binade.clamp_(_LOWEST_BINADE, _HIGHEST_BINADE).mul_(1 / _STEPS_PER_BINADE)
    offset = seed % _NOISE_OFFSETS
    noise = _noise()[offset : offset + len(values)]
    return torch.addcdiv(noise, values, ulp).floor_().mul_(ulp).half()


@lru_cache(maxsize=None)
def _noise() -> torch.Tensor:
    """A shuffled even grid on [0, 1). A random window of it costs nothing, unlike fresh random numbers."""
    grid = (generator(0).permutation(_NOISE_OFFSETS) + 0.5) / _NOISE_OFFSETS
    # Anything closer to 1 would round up in the float32 sum, and move a value that float16 holds exactly.
    grid = np.minimum(grid, 1 - 2.0**-13).astype(np.float32)
    return to_torch(np.concatenate([grid, grid[:_CHUNK]]))
