"""Random numbers that depend on a seed alone, and leave the global generators untouched."""

from __future__ import annotations

import numpy as np

_MASK = 2**64 - 1


def derive_seed(*parts: int) -> int:
    """Mix integers into one 64-bit seed, with SplitMix64, so that neighbouring inputs are unrelated."""
    state = 0
    for part in parts:
        state = (state + int(part) + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state


def generator(seed: int) -> np.random.Generator:
    """NumPy's generator, not torch's: it is faster, and gives the same bits under every torch version."""
    return np.random.Generator(np.random.SFC64(seed))


def random_uint16(seed: int, count: int) -> np.ndarray:
    return np.random.SFC64(seed).random_raw((count + 3) // 4).view(np.uint16)[:count]
