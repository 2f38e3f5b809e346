"""Stands in for the progress bar that `poptorch.Options` hands to the compiler."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any, Callable


class ProgressRelay:
    """PopTorch deep-copies its options, pickles them to save a model, and asks the bar how long it took."""

    def __init__(self, report: Callable[[int, int], Any], stock_bar: type) -> None:
        self.compilation_time: timedelta | None = None
        self._report, self._stock_bar = report, stock_bar
        self._last: int | None = None
        self._started = 0.0

    def __call__(self, progress: int, total: int) -> None:
        if self._last is None or progress < self._last:  # The same options may serve several compiles.
            self._started = time.monotonic()
        self.compilation_time = timedelta(seconds=time.monotonic() - self._started)
        if progress != self._last:
            self._last = progress
            self._report(progress, total)

    def __deepcopy__(self, _: Any) -> ProgressRelay:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return self._stock_bar, ()


def relay_progress(options: Any, report: Callable[[int, int], Any]) -> None:
    options.showCompilationProgressBar(True)
    options._progress_bar = ProgressRelay(report, type(options._progress_bar))
