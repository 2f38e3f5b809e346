"""Chooses a session's seed. PopART's own first seed comes from the clock, or from a cached executable."""

from __future__ import annotations

import torch

from ipu_kit.runtime.launch import Launch
from ipu_kit.runtime.prepare import Prepared


def is_random(prepared: Prepared) -> bool:
    """Whether PopART needs a seed. A custom operator may."""
    strategy, ops = prepared.strategy, {node.op for node in prepared.graph.nodes}
    has_random_op = any(op.startswith("Random") or op.endswith("Dropout") for op in ops)
    return has_random_op or strategy.enable_stochastic_rounding or bool(strategy.custom_ops)


def first_seed(prepared: Prepared, launch: Launch) -> int:
    """Without `random_seed` it is drawn from torch's generator, so that `torch.manual_seed` covers it."""
    if prepared.strategy.random_seed is not None:
        return prepared.strategy.random_seed
    if not is_random(prepared):
        return 0
    drawn = int(torch.randint(2**62, ()))
    # Replicas must share a seed for stochastic rounding to keep their weights equal.
    return launch.all_gather(drawn)[0] if prepared.graph.training else drawn
