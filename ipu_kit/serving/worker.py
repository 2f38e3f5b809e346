"""The queue between the event loop, which takes requests, and the one thread that drives the device."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from typing import Any

from ipu_kit.serving.limits import Limits, Refusal
from ipu_kit.serving.metrics import Metrics

IDLE_WAIT = 0.05  # seconds after which `work` returns, so that its caller sees a stop


class Worker(ABC):
    def __init__(self, capacity: int, limits: Limits, metrics: Metrics) -> None:
        """`capacity` is the rows of one step."""
        self.capacity, self.limits, self._metrics = capacity, limits, metrics
        self._changed = threading.Condition()
        self._pending: dict[Any, Any] = {}  # in the order of arrival
        self._ending: Refusal | None = None
        metrics.pending.set_function(lambda: len(self._pending))

    @abstractmethod
    def work(self) -> None:
        """Run one step, or wait a little for a request. Whatever it raises ends the server."""

    @abstractmethod
    def _refuse(self, request: Any, refusal: Refusal) -> None: ...

    def close(self, status: int, message: str) -> None:
        """Give this answer to every request that is pending or still to come."""
        with self._changed:
            self._ending = Refusal(status, message)
            for request in list(self._pending):
                self._refuse(request, Refusal(status, message))

    def require_room(self, count: int = 1) -> None:
        if self._ending:
            raise Refusal(self._ending.status, str(self._ending))
        room = self.capacity + self.limits.max_queue
        if count > room:
            raise Refusal(400, f"The request asks for {count} results, and the queue holds {room}. Split it.")
        if len(self._pending) + count > room:
            raise Refusal(503, "The queue is full. Try again shortly.", "queue_full")

    def _note_step(self, rows: int, seconds: float) -> None:
        self._metrics.step_rows.observe(rows)
        self._metrics.step_time.observe(seconds)
