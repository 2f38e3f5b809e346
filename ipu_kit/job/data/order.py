"""Which training rows each update takes, in each process."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ipu_kit.job.data.splits import Rows


class Position(NamedTuple):
    """How far training has read. It counts rows, so it holds under any batch size or replica count."""

    epoch: int = 0
    row: int = 0


@dataclass(frozen=True)
class RowOrder:
    """Each update takes the next `batch` rows of its epoch. Rows that fill no update are left out of it."""

    rows: int
    batch: int
    seed: int
    shuffle: bool = True
    accumulation: int = 1
    rank: int = 0
    world_size: int = 1

    def advance(self, position: Position, updates: int) -> Position:
        """Where the update after the next `updates` starts."""
        left_in_epoch = self._left_in_epoch(position)
        if updates < left_in_epoch:
            return Position(position.epoch, position.row + updates * self.batch)
        epochs, rest = divmod(updates - left_in_epoch, self.rows // self.batch)
        return Position(position.epoch + 1 + epochs, rest * self.batch)

    def updates_until(self, position: Position, epochs: int) -> int:
        """The updates from `position` to the end of `epochs` epochs."""
        if position.epoch >= epochs:
            return 0
        return self._left_in_epoch(position) + (epochs - position.epoch - 1) * (self.rows // self.batch)

    def calls(self, position: Position, count: int, updates_per_call: int) -> Iterator[Rows]:
        """This process's rows for each of `count` calls of `Session.run`."""
        updates = self._updates(position)
        for _ in range(count):
            indices, epochs = zip(*(next(updates) for _ in range(updates_per_call)))
            yield Rows(np.concatenate(indices), np.concatenate(epochs))

    def _updates(self, position: Position) -> Iterator[Rows]:
        epoch, first_row = position
        while True:
            order = self._permutation(epoch)
            for start in range(first_row, self.rows - self.batch + 1, self.batch):
                # The layout is [accumulation, replicas of all processes, micro batch].
                update = np.array(order[start : start + self.batch], np.int64)
                update = update.reshape(self.accumulation, self.world_size, -1)
                own = update[:, self.rank].ravel()
                yield Rows(own, np.full_like(own, epoch))
            del order  # before the next is made
            epoch, first_row = epoch + 1, 0

    def _permutation(self, epoch: int) -> np.ndarray | range:
        if not self.shuffle:
            return range(self.rows)
        # Only RandomState promises the same numbers on every NumPy version.
        state = np.random.SeedSequence([self.seed, epoch]).generate_state(4)
        order = np.arange(self.rows, dtype=np.min_scalar_type(self.rows))
        np.random.RandomState(state).shuffle(order)
        return order

    def _left_in_epoch(self, position: Position) -> int:
        return max(0, self.rows - position.row) // self.batch
