"""SIGTERM and Ctrl-C."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

from ipu_kit.errors import IpuKitError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(IpuKitError):
    """A stop signal ended the job. `report` says how far it came."""

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report or {}


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread receives signals.
        return
    previous = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class StopRequest:
    """A handler that only notes the signal, so that training can finish its update and save."""

    def __init__(self) -> None:
        self.name = ""

    def __call__(self, number: int, frame: Any) -> None:
        # Schedulers and launchers repeat SIGTERM by themselves. A second Ctrl-C is a person who cannot wait.
        if self.name == "SIGINT" and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.name = signal.Signals(number).name
