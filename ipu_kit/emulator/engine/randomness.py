"""Random numbers that depend on a seed alone, and leave torch's global generator untouched."""

from __future__ import annotations

import torch

_MASK = 2**64 - 1


def derive_seed(*parts: int) -> int:
    """Mix integers into one 64-bit seed, with SplitMix64, so that neighbouring inputs are unrelated."""
    state = 0
    for part in parts:
        state = (state + part + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
