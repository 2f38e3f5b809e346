"""Cuts a chain of units into one run for each stage, so that the slowest stage is as fast as can be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

_IDLE_SHARE = 0.4  # of the mean cost of the stages but the slowest


class Chain(Protocol):
    def __len__(self) -> int: ...

    def costs(self, stage: int, end: int) -> tuple[int, np.ndarray]:
        """The earliest start, and the cost of each run from there on, up to the empty one, that ends at `end`.

        A run that is not allowed costs infinity.
        """

    @property
    def total_cost(self) -> float: ...

    @property
    def cut_prices(self) -> Sequence[np.ndarray]:
        """Reasons to prefer a cut before one unit to another, the weightiest first. One more entry than units."""


def best_cuts(chain: Chain, stages: int) -> list[int] | None:
    """Where each stage starts, or None if nothing is allowed. Among equals, the cheapest and most even wins."""
    limit = _least_bottleneck(chain, stages)
    return _cheapest_within(chain, stages, limit) if np.isfinite(limit) else None


def is_possible(chain: Chain, stages: int) -> bool:
    return bool(np.isfinite(_least_bottleneck(chain, stages)))


def _ends(reached: np.ndarray, stage: int, stages: int) -> range:
    last = len(reached) - 1
    return range(last if stage == stages - 1 else int(np.argmax(np.isfinite(reached))), last + 1)


def _least_bottleneck(chain: Chain, stages: int) -> float:
    best = np.full(len(chain) + 1, np.inf)
    best[0] = 0
    for stage in range(stages):
        before, best = best, np.full_like(best, np.inf)
        if not np.isfinite(before).any():
            break
        furthest = np.flatnonzero(np.isfinite(before))[-1]
        for end in _ends(before, stage, stages):
            start, costs = chain.costs(stage, end)
            if start > furthest:
                break
            best[end] = np.maximum(before[start : end + 1], costs).min()
    return float(best[-1])


def _cheapest_within(chain: Chain, stages: int, limit: float) -> list[int]:
    """Minimise in turn the nearly idle stages, the sum of each kind of price, and the sum of the squared costs."""
    free, idle = np.zeros(len(chain) + 1), _IDLE_SHARE * (chain.total_cost - limit) / max(stages - 1, 1)
    prices = np.stack([free, *chain.cut_prices, free])
    totals = np.full(prices.shape, np.inf)
    totals[:, 0] = 0
    choices = np.zeros((stages, len(chain) + 1), int)
    for stage in range(stages):
        before, totals = totals + prices, np.full_like(totals, np.inf)
        for end in _ends(before[0], stage, stages):
            start, costs = chain.costs(stage, end)
            allowed = np.flatnonzero((costs <= limit) & np.isfinite(before[0, start : end + 1]))
            if allowed.size:
                options = before[:, start + allowed]
                options[0] += costs[allowed] < idle
                options[-1] += costs[allowed] ** 2
                best = np.lexsort(options[::-1])[0]
                totals[:, end], choices[stage, end] = options[:, best], start + allowed[best]
    starts = [len(chain)]
    for stage in reversed(range(stages)):
        starts.append(int(choices[stage, starts[-1]]))
    return starts[:0:-1]
