"""Dynamic batching: a step costs the same however few of its rows are in use, so requests share steps."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Dict

import numpy as np

from ipu_kit.errors import ModelError, warn
from ipu_kit.serving.limits import Limits, Refusal
from ipu_kit.serving.metrics import Metrics
from ipu_kit.serving.worker import IDLE_WAIT, Worker
from ipu_kit.session.session import Session

Arrays = Dict[str, np.ndarray]
_PATIENCE = 0.25  # of a step's time: how long to wait for clients that were there lately
_MEMORY = 4  # steps that count as lately


@dataclass(eq=False)
class _Request:
    arrays: Arrays
    axes: Mapping[str, int | None]  # the batch axis of each output that it wants
    rows: int
    reduce: Callable[[Arrays, Arrays], Arrays] | None
    future: Future[list[Arrays]] = field(default_factory=Future)
    arrival: float = field(default_factory=time.monotonic)
    parts: list[Arrays] = field(default_factory=list)
    done: int = 0  # rows

    @property
    def is_whole(self) -> bool:
        """An output with no batch axis is about all rows of a call, so they must be this request's, and all of them."""
        return None in self.axes.values()

    def next_rows(self, count: int) -> Arrays:
        if self.is_whole:
            return self.arrays
        return {name: array[self.done : self.done + count] for name, array in self.arrays.items()}


class Batcher(Worker):
    def __init__(self, session: Session, limits: Limits, metrics: Metrics, *, batching: bool = True) -> None:
        self._session, self.signature = session, session.signature
        super().__init__(session.samples_per_step if self.signature.takes_any_rows else 1, limits, metrics)
        self._step_time = self._freed = 0.0
        self._demand = deque([0], _MEMORY)  # the rows that were pending at the end of each step
        self.shares_steps = batching and self.capacity > 1 and self._has_independent_rows()

    async def infer(
        self, arrays: Arrays, outputs: Sequence[str], reduce: Callable[[Arrays, Arrays], Arrays] | None = None
    ) -> Arrays:
        """`reduce(inputs, outputs)` shrinks each step's rows as they come. Cancelling gives up those not yet run."""
        specs = self.signature.outputs_for(arrays)
        axes = {name: specs[name].batch_axis for name in outputs}
        rows = len(next(iter(arrays.values()))) if self.signature.takes_any_rows else 1
        request = _Request(arrays, axes, rows, reduce)
        with self._changed:
            self.require_room()
            self._pending[request] = None
            self._changed.notify()
        try:
            parts = await asyncio.wrap_future(request.future)
        finally:
            self._forget(request)
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts], axes.get(name, 0)) for name in parts[0]}

    def work(self) -> None:
        if batch := self._await_batch():
            start = time.monotonic()
            self._run(batch)
            self._freed = time.monotonic()
            self._step_time = self._freed - start
            self._note_step(sum(batch.values()), self._step_time)

    def _await_batch(self) -> dict[_Request, int]:
        with self._changed:
            if not self._pending:
                self._changed.wait(IDLE_WAIT)
            while batch := self._fill():
                first, rows = next(iter(batch)), sum(batch.values())
                # Clients that have just been answered come back. Without them, half-empty steps would take turns.
                wait = max(self.limits.batch_wait, _PATIENCE * self._step_time * (rows < max(self._demand)))
                left = max(first.arrival, self._freed) + wait - time.monotonic()
                if left <= 0 or rows >= self.capacity or not self._may_share(first):
                    break
                self._changed.wait(min(left, IDLE_WAIT))
            return batch

    def _fill(self) -> dict[_Request, int]:
        """The oldest request and those that can join it, each with the number of its rows."""
        first = next(iter(self._pending), None)
        if first is None:
            return {}
        if not self._may_share(first):
            return {first: first.rows if first.is_whole else min(first.rows - first.done, self.capacity)}
        batch, room = {}, self.capacity
        for request in self._pending:
            if self._may_share(request) and request.arrays.keys() == first.arrays.keys():
                batch[request] = min(request.rows - request.done, room)
                room -= batch[request]
                if not room:
                    break
        return batch

    def _may_share(self, request: _Request) -> bool:
        return self.shares_steps and not request.is_whole

    def _run(self, batch: Mapping[_Request, int]) -> None:
        """A request that fails in company runs again alone, since another's rows may be the cause."""
        inputs = [request.next_rows(count) for request, count in batch.items()]
        is_shared, rows, start = len(batch) > 1, sum(batch.values()), 0
        try:
            # Always copies, since forward may write to its inputs.
            results = self._call({name: _joined([each[name] for each in inputs]) for name in inputs[0]})
        except ModelError as error:
            for request, count in batch.items():
                if is_shared:
                    self._run({request: count})
                else:
                    self._refuse(request, Refusal(400, str(error)))
            return
        with self._changed:
            self._demand.append(sum(request.rows - request.done for request in self._pending))
        for (request, count), given in zip(batch.items(), inputs):
            own = {
                name: _rows_of(results[name], axis, start, count, rows) for name, axis in request.axes.items()
            }
            start += count
            if is_shared and any(array.dtype.kind == "f" and np.isnan(array).any() for array in own.values()):
                self._run({request: count})
                continue
            request.parts.append(request.reduce(given, own) if request.reduce else own)
            request.done += count
            if request.done == request.rows:
                self._forget(request)
                with suppress(InvalidStateError):  # It was abandoned.
                    request.future.set_result(request.parts)

    def _call(self, arrays: Arrays) -> Arrays:
        try:
            return (self._session.predict if self.signature.takes_any_rows else self._session.run)(**arrays)
        except ModelError as error:
            if (
                error.__cause__ is not None
            ):  # The program stopped on the device. The next step loads it afresh.
                self._session.detach()
            raise

    def _refuse(self, request: _Request, refusal: Refusal) -> None:
        self._forget(request)
        with suppress(InvalidStateError):
            request.future.set_exception(refusal)

    def _forget(self, request: _Request) -> None:
        with self._changed:
            self._pending.pop(request, None)

    def _has_independent_rows(self) -> bool:
        """Runs two batches that have only their even rows in common, which also warms the session up."""
        first, second = (self.signature.random_inputs(self.capacity, seed) for seed in (0, 1))
        for name, array in first.items():
            second[name][::2] = array[::2]
        try:
            results = [self._call(arrays) for arrays in (first, second)]
        except ModelError:  # A value guard may refuse random rows.
            return True
        for name, spec in self.signature.outputs_for(first).items():
            if spec.batch_axis is not None:
                one, other = (np.split(each[name], self.capacity, spec.batch_axis)[::2] for each in results)
                if not are_alike(np.stack(one), np.stack(other)):
                    warn(
                        f"A row of {name!r} depends on the other rows, or on chance, so requests share no step."
                    )
                    return False
        return True


def are_alike(one: np.ndarray, other: np.ndarray) -> bool:
    """Up to rounding."""
    scale = np.abs(np.nan_to_num(one.astype(np.float64), posinf=0, neginf=0)).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=1e-3 * scale, equal_nan=True)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0].copy()


def _rows_of(array: np.ndarray, axis: int | None, start: int, count: int, rows: int) -> np.ndarray:
    if axis is None:
        return array
    entries = array.shape[axis] // rows
    return array[(slice(None),) * axis + (slice(start * entries, (start + count) * entries),)]
