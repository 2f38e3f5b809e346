"""Iterable data, which can only be read in order. A resume reads up to where the run had come."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.job.data.splits import ENDLESS, SampleSplit, seed_generators, without_texts
from ipu_kit.job.user_code import blamed_on

_log = logging.getLogger(__name__)
_ROWS_BEFORE_A_WARNING = 200_000
_END = object()


class StreamSplit(SampleSplit):
    """Each pass takes a new iterable from `make`, so that it cannot depend on what this process read before.

    An `endless` one is never counted: where the iterable ends, the next pass begins.
    """

    is_ordered = True

    def __init__(
        self,
        key: str,
        make: Callable[[], Any],
        seed: int,
        collate: Callable[..., Any] | None,
        *,
        endless: bool,
    ) -> None:
        self.key, self.seed, self._make, self._endless = key, seed, make, endless
        self._samples: Iterator[Any] = iter(())
        self._epoch, self._next = -1, 0
        super().__init__(key, ENDLESS if endless else self._count(), seed, collate)

    def _count(self) -> int:
        rows = 0
        for rows, _ in enumerate(self._one_pass(0), 1):
            if rows == _ROWS_BEFORE_A_WARNING:
                _log.warning(
                    "still counting the rows of %s; if training's never end, set train.steps", self.key
                )
        return rows

    def _one_pass(self, epoch: int) -> Iterator[Any]:
        iterable = self._make()
        seed_generators(self.seed, epoch)
        with blamed_on(f"{self.key}: iter()"):
            if hasattr(iterable, "set_epoch"):
                iterable.set_epoch(epoch)
            samples = iter(iterable)
        for index in count():
            seed_generators(self.seed, epoch, index)
            with blamed_on(f"{self.key}: sample {index}"):
                sample = next(samples, _END)
            if sample is _END:
                if not index:
                    raise ConfigError(f"{self.key} has no rows.")
                return
            yield without_texts(iterable, sample)

    def _draw(self, index: int, epoch: int) -> Any:
        if epoch != self._epoch or index < self._next:
            passes = count() if self._endless else [epoch]
            self._samples = (sample for number in passes for sample in self._one_pass(number))
            self._epoch, self._next = epoch, 0
        for sample in self._samples:
            self._next += 1
            if self._next > index:
                return sample
        raise ModelError(
            f"{self.key} gave {self.rows} rows at first, and {self._next} in epoch {epoch}. Make its length the same "
            "each time, or set train.steps in place of train.epochs."
        )
