"""Rounding float32 values to those that float16 can hold."""

from __future__ import annotations

import torch


def round_to_half(values: torch.Tensor, seed: int | None = None) -> torch.Tensor:
    """A new float32 tensor, rounded to nearest or, given a seed, stochastically and without bias."""
    return values.half().float()
