"""Stage costs: a model's units as a `Chain`, with what each run of them costs and whether it fits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ipu_kit.plan.loads import PEAKS, SUMS, Load, combined, lower_bound, upper_bound
from ipu_kit.plan.memory import stash_depth
from ipu_kit.plan.result import LIKELY_FITS, TOO_LARGE
from ipu_kit.plan.setup import Setup
from ipu_kit.plan.split.units import Unit


@dataclass(frozen=True)
class Shape:
    ipus: int
    chunks: int
    width: int = 1  # shards and experts spread each stage over this many IPUs, which count as one here

    @property
    def stages(self) -> int:
        return self.ipus * self.chunks


@dataclass(frozen=True)
class Layout:
    """The units that pass through the IPUs in order, and those that visit one out of turn."""

    line: list[int]
    pins: Mapping[int, tuple[int, int | None]]  # unit in the line -> its IPU, and its chunk if that is given
    guests: Mapping[int, int]  # unit -> the unit in the line with which it shares weights
    strays: Mapping[int, int]  # unit -> the IPU to which it is pinned


class StageChain:
    """`aim` is the worst verdict allowed, and `room` the share of an IPU's memory that may be used for it."""

    def __init__(
        self, units: Sequence[Unit], layout: Layout, shape: Shape, setup: Setup, aim: str, room: float = 1.0
    ) -> None:
        self._shape, self._setup, self._aim = shape, setup, aim
        self._capacity = room * setup.target.capacity * shape.width
        line = [units[index] for index in layout.line]
        visitors: dict[int, list[Load]] = defaultdict(list)
        for index, host in layout.guests.items():
            waiting = units[index].tied_gradients * (shape.stages + 1) * setup.pipelined
            visitors[host].append(replace(units[index].load, stashed=waiting))
        loads = [_with_visitors(units[index].load, visitors[index]) for index in layout.line]
        self._sums = np.cumsum(
            [[0] * len(SUMS), *(_row(load, SUMS) for load in loads)], axis=0, dtype=float
        ).T
        self._peaks = np.array([*(_row(load, PEAKS) for load in loads), [0] * len(PEAKS)], float).T
        self._entries = np.array([*(unit.entry for unit in line), 0], float)
        self._variables = sum(
            self._sums[SUMS.index(name)] for name in ("weights", "gradients", "optimizer_state")
        )
        self.total_cost = float(sum(units[index].load.cost for index in layout.line))
        self.cut_prices = list(np.array([*map(_cut_prices, line), (0, 0, 0)], float).T)
        strays: dict[int, list[Load]] = defaultdict(list)
        for index, ipu in layout.strays.items():
            strays[ipu].append(units[index].load)
        self._strays = {ipu: _with_visitors(Load(), inside) for ipu, inside in strays.items()}
        self._earliest = [self._earliest_starts(layout, stage) for stage in range(shape.stages)]
        returns = max(layout.line, default=0) < len(units) - 1
        self._stage_count = shape.stages + returns

    def __len__(self) -> int:
        return len(self._entries) - 1

    def costs(self, stage: int, end: int) -> tuple[int, np.ndarray]:
        start = int(self._earliest[stage][end])
        stray = self._strays.get(stage)  # They are charged to the IPU's first chunk.
        row = self._sums[SUMS.index("cost")]
        costs = row[end] - row[start : end + 1] + (stray.cost if stray else 0)
        if self._aim != TOO_LARGE:
            costs[self._memory(stage, start, end, stray or Load()) > self._capacity] = np.inf
        if stray is None:
            costs[-1] = np.inf
        return start, costs

    def _earliest_starts(self, layout: Layout, stage: int) -> np.ndarray:
        """For each end: past the last unit that is pinned elsewhere, and with variables that can fit."""
        chunk, ipu = divmod(stage, self._shape.ipus)
        barriers = [
            0 if layout.pins.get(index) in (None, (ipu, None), (ipu, chunk)) else position + 1
            for position, index in enumerate(layout.line)
        ]
        starts = np.maximum.accumulate([0, *barriers])
        if self._aim == TOO_LARGE:
            return starts
        return np.maximum(starts, np.searchsorted(self._variables, self._variables - self._capacity))

    def _memory(self, stage: int, start: int, end: int, stray: Load) -> np.ndarray:
        """Of an IPU whose other chunks are like the run, for each start."""
        sums = self._sums[:, end, None] - self._sums[:, start : end + 1]
        peaks = self._peaks[:, start : end + 1].copy()
        peaks[:, -1] = 0
        peaks = np.maximum.accumulate(peaks[:, ::-1], axis=1)[:, ::-1]
        sums = sums * self._shape.chunks + np.array(_row(stray, SUMS))[:, None]
        peaks = np.maximum(peaks, np.array(_row(stray, PEAKS))[:, None])
        load = Load(*sums, *peaks)
        middle = stage % self._shape.ipus + self._shape.ipus * (self._shape.chunks - 1) // 2
        depth = stash_depth(middle, self._stage_count, self._setup)
        # A cut through a recomputed segment leaves only part of it here.
        load.rebuilt = load.rebuilt // self._shape.chunks
        if self._aim == LIKELY_FITS:
            entries = self._entries[start : end + 1] * self._shape.chunks
            stashes = depth * (load.kept + entries) + load.stashed
            return upper_bound(load, stashes + np.minimum(load.live, load.rebuilt))
        least = np.minimum(load.least_live, load.rebuilt)
        least = depth * load.least_kept + least if depth > 1 else np.maximum(load.least_kept, least)
        return lower_bound(load, least, accumulating=self._setup.accumulating)


def _cut_prices(unit: Unit) -> tuple[int, int, int]:
    """Few bytes to copy, then an outer scope, then a layer rather than the dropout or activation before it."""
    depth = sum(not name.isdigit() for name in (unit.pattern or "").split("."))
    return unit.crossing, depth, not unit.load.weights


def _row(load: Load, names: Sequence[str]) -> list[int]:
    return [getattr(load, name) for name in names]


def _with_visitors(host: Load, visitors: Sequence[Load]) -> Load:
    """A visitor is typically the head, in the last stage, so what it keeps is not stashed."""
    if not visitors:
        return host
    guest = combined(visitors)
    guest.live, guest.least_live = guest.live + guest.kept, guest.least_live + guest.least_kept
    guest.rebuilt += guest.kept
    guest.kept = guest.least_kept = 0
    return combined([host, guest])
