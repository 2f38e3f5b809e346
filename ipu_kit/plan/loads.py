"""Resource accounting: what nodes put on an IPU, and the bounds on memory that follow."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ipu_kit.plan.hardware import TILE_IMBALANCE, least_code, most_code


@dataclass
class Load:
    """One node's share, or several nodes', in bytes for one micro-batch unless noted.

    A `least_` figure is the part of its namesake that no compiler can avoid.
    """

    # These add up.
    flops: int = 0
    cost: int = 0  # FLOPs weighted by their type, as if all were fp16
    forward_cost: int = 0
    operators: int = 0  # forward, backward and updates
    weights: int = 0
    cache: int = 0  # the part of `weights` that the graph updates
    constants: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    off_chip: int = 0
    kept: int = 0  # from the forward pass until the backward pass
    least_kept: int = 0
    stashed: int = 0  # for all micro-batches in flight: stashes that are not as deep as their stage's others
    rebuilt: int = 0  # this node's part of `live`
    # These are needed only while the node runs, so several nodes need their maximum.
    live: int = 0  # activations that are not kept: a recomputed segment's, or in inference all
    least_live: int = 0
    operands: int = 0  # without which the node cannot run
    temporaries: int = 0  # gradients in flight, state being updated, and the planner's scratch


PEAKS = ("live", "least_live", "operands", "temporaries")
SUMS = tuple(item.name for item in fields(Load) if item.name not in PEAKS)


def combined(loads: Iterable[Load]) -> Load:
    rows = [vars(load) for load in loads]
    sums = {name: sum(row[name] for row in rows) for name in SUMS}
    return Load(**sums, **{name: max((row[name] for row in rows), default=0) for name in PEAKS})


def lower_bound(load: Load, least_activations: Any, *, accumulating: bool) -> Any:
    """Like `upper_bound`, it also takes a load whose figures are arrays."""
    passing = np.maximum(least_activations, load.operands)
    # Without accumulators, the gradients can take the place of the activations that they use up.
    varying = load.gradients + passing if accumulating else np.maximum(load.gradients, passing)
    return load.weights + load.constants + load.optimizer_state + varying + least_code(load.operators)


def upper_bound(load: Load, activations: Any) -> Any:
    tensors = load.weights + load.constants + load.gradients + load.optimizer_state + activations
    return TILE_IMBALANCE * (tensors + load.temporaries + most_code(load.operators))
