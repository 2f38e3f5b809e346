"""What each IPU offers, and what a compiled program needs beside its tensors. docs/planning.md has the sources."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

MB = 10**6


@dataclass(frozen=True)
class Target:
    name: str
    half_flops: float  # peak, per second; fp32 runs at a quarter of it
    capacity: int = 1472 * 638_976  # tiles x bytes on each


TARGETS = {
    "gc200": Target("GC200", 250e12),
    "bow": Target("Bow", 348.6e12),
    "c600": Target("C600", 280e12),
}
FP32_SLOWDOWN = 4
DEFAULT_MEMORY_PROPORTION = 0.6
# The limit is per tile, and in large profiles the fullest tile holds 1.05 to 1.11 times the mean.
TILE_IMBALANCE = 1.1


def least_code(operators: Any) -> Any:
    """Bytes of code and exchange. Profiles show about 130 kB an operator, and never under 49 MB in all."""
    return np.minimum(5 * MB + 30_000 * operators, 49 * MB)


def most_code(operators: Any) -> Any:
    return 50 * MB + 180_000 * operators
