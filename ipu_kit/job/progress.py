"""Training progress: a bar on a terminal, and plain lines in a batch log."""

from __future__ import annotations

import logging
import sys
import time

from ipu_kit.host.progress import terminal_bar

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 5.0
_BAR = "{percentage:3.0f}%|{bar}| step {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


class Progress:
    def __init__(self, step: int, total: int, visible: bool) -> None:
        self._total = total
        self._samples = 0
        self._start = time.monotonic()
        self._next_line = self._start
        self.samples_per_second = 0.0
        self._bar = None
        if visible and sys.stderr.isatty():
            self._bar = terminal_bar(initial=step, total=total, bar_format=_BAR)

    def update(self, step: int, loss: float, samples: int) -> None:
        now = time.monotonic()
        self._samples += samples
        self.samples_per_second = self._samples / max(now - self._start, 1e-9)
        status = f"loss {loss:.4g}, {self.samples_per_second:,.0f} samples/s"
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(step - self._bar.n)
        elif now >= self._next_line or step == self._total:
            _log.info("step %d/%d, %s", step, self._total, status)
            self._next_line = now + _SECONDS_BETWEEN_LINES

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
