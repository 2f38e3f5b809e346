"""Log levels. PopTorch's own log is not emulated, so they govern only this package's few lines."""

from __future__ import annotations

import logging

logger = logging.getLogger("poptorch::python")

_NUMBERS = {0: "TRACE", 1: "DEBUG", 2: "INFO", 3: "WARN", 4: "ERR", 6: "OFF"}
_LEVELS = {
    **dict.fromkeys(("TRACE", "TRACE_ALL", "DEBUG", "DEBUG_IR"), logging.DEBUG),
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "OFF": logging.CRITICAL,
}


def _level(name: object) -> int:
    if name not in _LEVELS:
        raise ValueError(f"{name!r} is no log level. Use one of {', '.join(_NUMBERS.values())}.")
    return _LEVELS[str(name)]


def setLogLevel(level: str | int) -> None:
    logger.setLevel(_level(_NUMBERS.get(level, level) if isinstance(level, int) else level))


def setPopartLogLevel(level: str) -> None:
    _level(level)
