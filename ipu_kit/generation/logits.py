"""The logits that a step returns: all of them, or each row's best few and a bound on the rest.

The few are enough whenever the result is the same at both ends of what the rest could be.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


class NeedsAllLogits(Exception):
    """The candidates do not settle the result."""


@dataclass(frozen=True)
class Logits:
    vocab_size: int
    scores: np.ndarray  # for each row; falling, if they are candidates
    ids: np.ndarray | None = None
    total: np.ndarray | None = None  # the sum of exp(logit - best logit) over the vocabulary

    def __getitem__(self, rows: Sequence[int]) -> Logits:
        parts = (self.scores, self.ids, self.total)
        return Logits(self.vocab_size, *(None if part is None else part[list(rows)] for part in parts))  # type: ignore[arg-type]

    def overwrite(self, rows: Sequence[int], newer: Logits) -> None:
        for own, other in zip((self.scores, self.ids, self.total), (newer.scores, newer.ids, newer.total)):
            if own is not None and other is not None:
                own[rows] = other[rows]

    def are_finite(self) -> np.ndarray:
        return np.isfinite(self.scores.max(1) if self.total is None else self.total[:, 0])

    def best(self) -> np.ndarray:
        """Of equal logits the lowest id, as in torch."""
        if self.ids is None:
            return self.scores.argmax(1)
        return np.where(self.scores == self.scores[:, :1], self.ids, self.vocab_size).min(1)

    def processed(
        self,
        process: Callable[[Tensor], Tensor] | None,
        exact: int | None,
        *,
        as_log_probs: bool = False,
        only_bans: bool = False,
    ) -> Tensor:
        """Scores over the whole vocabulary, of which the `exact` best in each row are right; all, for None.

        Unless that is None, `process` must work on each score by itself, and never reverse an order.
        `only_bans` says that it changes scores to minus infinity or not at all.
        """
        scores = torch.from_numpy(self.scores[:, : self.vocab_size].copy())
        if self.ids is None or self.total is None:
            scores = scores.log_softmax(1) if as_log_probs else scores
            return process(scores) if process else scores
        if as_log_probs:
            scores = scores - scores[:, :1] - torch.from_numpy(self.total).log()
        ids, shape = torch.from_numpy(self.ids[:, : self.vocab_size]).long(), (len(scores), self.vocab_size)
        is_whole = scores.shape == shape
        if not is_whole and (exact is None or exact > scores.shape[1]):
            raise NeedsAllLogits
        least = torch.full(shape, -torch.inf).scatter_(1, ids, scores)
        if process is None:
            return least
        least = process(least)
        if not is_whole and exact is not None:
            if only_bans:
                is_settled = bool((least.gather(1, ids).isfinite().sum(1) >= exact).all())
            else:
                most = process(scores[:, -1:].repeat(1, self.vocab_size).scatter_(1, ids, scores))
                is_settled = torch.equal(least.topk(exact).values, most.topk(exact).values)
            if not is_settled:
                raise NeedsAllLogits
        return least
