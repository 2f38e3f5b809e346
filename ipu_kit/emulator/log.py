"""PopART's log, in its line format, and the compilation progress that is reported there."""

from __future__ import annotations

import logging
import os
import sys
import threading
from datetime import datetime, timezone

from ipu_kit.emulator.bindings import bound

_RANKS = {name: rank for rank, name in enumerate(["TRACE", "DEBUG", "INFO", "WARN", "ERR", "CRITICAL"])}
_levels = {"all": os.environ.get("POPART_LOG_LEVEL", "WARN")}


def write(module: str, level: str, message: str) -> None:
    # A level that PopART does not know, "OFF" among them, switches the log off.
    if _RANKS[level] < _RANKS.get(_levels.get(module, _levels["all"]), len(_RANKS)):
        return
    time = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    line = f"{time} popart:{module} {os.getpid()}.{threading.get_native_id()} {level[0]}: {message}"
    destination = os.environ.get("POPART_LOG_DEST", "stderr")
    if destination in ("stdout", "stderr"):
        print(line, file=getattr(sys, destination), flush=True)
    else:
        with open(destination, "a", encoding="utf-8") as file:
            print(line, file=file)


@bound("Logger")
class Logger:
    """Sets the level of one module's log, or of all. Its own messages go to the `python` module's."""

    def __init__(self, name: str) -> None:
        self._name = name

    def setLevel(self, level: str, /) -> None:
        if self._name == "all":
            _levels.clear()
        _levels[self._name] = level

    def debug(self, message: str, /) -> None:
        write("python", "DEBUG", message)

    def info(self, message: str, /) -> None:
        write("python", "INFO", message)

    def warn(self, message: str, /) -> None:
        write("python", "WARN", message)

    def error(self, message: str, /) -> None:
        write("python", "ERR", message)

    def critical(self, message: str, /) -> None:
        write("python", "CRITICAL", message)


def getLogger(name: str = "all") -> Logger:
    return Logger(name)


class CompilationProgress:
    """Reports each new percentage to PopART's log, and to `logging` for a listener in this process."""

    def __init__(self) -> None:
        self._percent = -1

    def report(self, percent: int) -> None:
        if percent > self._percent:
            self._percent = percent
            message = f"Compilation {percent}% complete"
            write("devicex", "INFO", message)
            logging.getLogger("ipu_kit.emulator.devicex").info(message)
