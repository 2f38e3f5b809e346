"""Decoding strategies: greedy search, sampling and beam search, for rows that advance together."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ipu_kit.generation.logits import Logits
from ipu_kit.generation.processors import Processors
from ipu_kit.generation.settings import Settings

_NEVER = -1e9  # the score of a beam that is not to be chosen


@dataclass
class Continuation:
    tokens: list[int]
    reason: str | None = None  # "stop" or "length", once it has ended
    score: float | None = None  # a beam's


class Search:
    """`ids` holds each row's padded prompt and its new tokens, as transformers' processors expect them."""

    def __init__(
        self,
        settings: Settings,
        prompts: Tensor,
        max_length: int,
        processors: Processors,
        ends_in_stop_string: Callable[[list[int]], bool] | None,
    ) -> None:
        self.ids, self.start, self.done = prompts, prompts.shape[1], False
        self.results: list[Continuation] = []
        self.scores: list[Tensor] = []
        self._settings, self._max_length, self._processors = settings, max_length, processors
        self._ends_in_stop_string = ends_in_stop_string
        self._random = None if settings.seed is None else torch.Generator().manual_seed(settings.seed)
        self._deadline = time.monotonic() + (settings.max_time or float("inf"))

    def advance(self, logits: Logits) -> list[tuple[int, int] | None]:
        """For each row, the row that it continues and its next token; None if it has ended."""
        raise NotImplementedError

    def _scores(self, logits: Logits) -> Tensor:
        scores = self._processors.scores(self.ids, logits)
        if self._settings.output_scores:
            self.scores.append(scores)
        return scores

    def _reasons(self, ids: Tensor) -> list[str | None]:
        """Why each row ends with its last token, if it does."""
        stops = [token in self._settings.eos_token_id for token in ids[:, -1].tolist()]
        if self._ends_in_stop_string:
            stops = [stop or self._ends_in_stop_string(row) for stop, row in zip(stops, ids.tolist())]
        for criterion in self._settings.stopping_criteria:
            verdicts = torch.as_tensor(criterion(ids, tuple(self.scores) or None)).expand(len(ids))
            stops = [stop or verdict for stop, verdict in zip(stops, verdicts.tolist())]
        is_over = ids.shape[1] >= self._max_length or time.monotonic() > self._deadline
        return ["stop" if stop else "length" if is_over else None for stop in stops]


class Sampling(Search):
    """Greedy search too. Each row makes its own choice."""

    def advance(self, logits: Logits) -> list[tuple[int, int] | None]:
        self.results = self.results or [Continuation([]) for _ in self.ids]
        if self._processors.are_idle:
            chosen = logits.best().tolist()
        elif self._settings.do_sample:
            chosen = torch.multinomial(self._scores(logits).softmax(1), 1, generator=self._random)[
                :, 0
            ].tolist()
        else:
            chosen = self._scores(logits).numpy().argmax(1).tolist()
        chosen = [self._settings.padding if row.reason else token for row, token in zip(self.results, chosen)]
        self.ids = torch.cat([self.ids, torch.tensor(chosen)[:, None]], 1)
        for row, token, reason in zip(self.results, chosen, self._reasons(self.ids)):
            if row.reason is None:
                row.tokens.append(token)
                row.reason = reason
        self.done = all(row.reason for row in self.results)
        return [None if row.reason else (index, row.tokens[-1]) for index, row in enumerate(self.results)]


class Beams(Search):
    """The rows are the beams of one prompt. `results` are the best that have ended, the best first."""

    _totals: Tensor | None = None  # each beam's log-probability

    def advance(self, logits: Logits) -> list[tuple[int, int] | None]:
        settings, width = self._settings, len(self.ids)
        totals = torch.tensor([0.0, *[_NEVER] * (width - 1)]) if self._totals is None else self._totals
        totals = (self._scores(logits) + totals[:, None]).flatten()
        count = min((1 + max(len(settings.eos_token_id), 1)) * width, len(totals))
        if settings.do_sample:
            picks = torch.multinomial(totals.softmax(0), count, generator=self._random)
            picks = picks[totals[picks].argsort(descending=True)]
        else:
            picks = totals.topk(count).indices
        parents, tokens, totals = picks // logits.vocab_size, picks % logits.vocab_size, totals[picks]
        ids = torch.cat([self.ids[parents], tokens[:, None]], 1)
        reasons = self._reasons(ids)

        length = ids.shape[1] - self.start
        scores = (totals / length**settings.length_penalty).tolist()
        # Only one that would have been among the beams may end here.
        ended = [
            Continuation(ids[i, self.start :].tolist(), reasons[i], scores[i])
            for i in range(width)
            if reasons[i]
        ]
        self.results = sorted([*self.results, *ended], key=lambda result: -(result.score or 0))[:width]

        totals = totals + torch.tensor([reason is not None for reason in reasons]) * _NEVER
        self._totals, kept = totals.topk(width)
        self.ids = ids[kept]
        self.done = all(reasons) or self._cannot_improve(float(self._totals[0]), length)
        return [None] * width if self.done else list(zip(parents[kept].tolist(), tokens[kept].tolist()))

    def _cannot_improve(self, best: float, length: int) -> bool:
        settings = self._settings
        if len(self.results) < len(self.ids):
            return False
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self._max_length - self.start
        return settings.early_stopping is True or best / length**settings.length_penalty <= (
            self.results[-1].score or 0
        )
