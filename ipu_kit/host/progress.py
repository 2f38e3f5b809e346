"""Carries compile progress to the user's logger, or to a bar or log lines if there is none."""

from __future__ import annotations

import inspect
import os
import re
import shutil
import sys
import time
from typing import Any, Callable

from tqdm import tqdm

from ipu_kit.errors import ConfigError, DeviceError, warn
from ipu_kit.host.machine import memory_report

TOTAL = 100
_PROGRESS_LINE = re.compile(r"Compilation (\d+)(?:\.\d*)?% complete")
_LOG_STEP = 25


def percent_in(line: str) -> int | None:
    """The figure in PopART's progress line, which is all that it tells Python about a compile."""
    found = _PROGRESS_LINE.search(line)
    return int(found.group(1)) if found else None


def terminal_bar(**options: Any) -> tqdm[Any]:
    """Silent off a terminal. By itself, tqdm would also draw nothing on one that reports no size."""
    columns, lines = shutil.get_terminal_size()
    return tqdm(ncols=(columns or 80) - 1, nrows=lines or 24, disable=None, **options)


class CompileProgress:
    """Reports rising figures only, and reaches `TOTAL` only in `finish`.

    PopART repeats figures, and also says 100% just before it fails for lack of memory.
    """

    def __init__(
        self,
        logger: Callable[[int, int], Any] | None = None,
        *,
        timeout: float | None = None,
        stall_warning: float | None = None,
    ) -> None:
        check_logger(logger)
        self._display = _Display()
        self._logger = logger or self._display.show
        self._timeout, self._stall_warning = timeout, stall_warning
        self._percent = -1
        self._stalls = 0
        self._started = self._advanced = time.monotonic()

    def __enter__(self) -> CompileProgress:
        self.update(0)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        try:
            if error_type is None:
                self._logger(TOTAL, TOTAL)
        finally:
            self._display.close()

    def update(self, percent: int) -> None:
        percent = min(percent, TOTAL - 1)
        if percent > self._percent:
            self._percent, self._advanced, self._stalls = percent, time.monotonic(), 0
            self._logger(percent, TOTAL)

    def watch(self, compiler_pid: int | None = None) -> None:
        """Warn of a stall, and raise once the time is up. Call it often while a compile runs."""
        now, pid = time.monotonic(), compiler_pid or os.getpid()
        if self._timeout is not None and now - self._started > self._timeout:
            raise DeviceError(
                f"The compile was stopped at {self._percent}% after {self._timeout:g} s. "
                f"Raise compile_timeout, or unset it.{memory_report(pid)}"
            )
        if self._stall_warning and now - self._advanced > self._stall_warning * (self._stalls + 1):
            self._stalls += 1
            warn(
                f"The compile has stalled at {self._percent}% for {now - self._advanced:.0f} s; still waiting."
                + memory_report(pid)
            )


def check_logger(logger: Callable[[int, int], Any] | None) -> None:
    if logger is not None and not _takes_two(logger):
        raise ConfigError("compilation_progress_logger must take two arguments: (progress, total).")


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(0, TOTAL)
    except ValueError:  # A built-in may have no signature.
        return True
    except TypeError:
        return False
    return True


class _Display:
    """A bar on a terminal, and a few lines anywhere else."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._logged = -_LOG_STEP
        self._started = time.monotonic()

    def show(self, progress: int, total: int) -> None:
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = terminal_bar(total=total, desc="Compiling", bar_format="{l_bar}{bar}| {elapsed}")
            self._bar.update(progress - self._bar.n)
        elif progress == total or progress >= self._logged + _LOG_STEP:
            self._logged = progress
            print(
                f"Compiling: {progress}% after {time.monotonic() - self._started:.0f} s",
                file=sys.stderr,
                flush=True,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
