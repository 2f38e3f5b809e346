"""Follows a compile as it happens.

All that PopART tells Python is a log line, and it holds the GIL while it compiles. So the compile runs in a
child process whose stderr is read here; where it cannot, a child reads this process's stderr instead.
"""

from __future__ import annotations

import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import IO

from ipu_kit import errors
from ipu_kit.backends.executable import Program
from ipu_kit.backends.popart import compile_child
from ipu_kit.host.devices import EMULATOR, Device
from ipu_kit.host.machine import host_report, memory_report
from ipu_kit.host.progress import CompileProgress, percent_in

_POLL_SECONDS = 0.1
_LINES_KEPT = 15
# Shows progress lines as ours, drops the other info lines that turning them on brings, and passes on the rest.
_RELAY = """
import re, sys
for line in sys.stdin.buffer:
    found = re.search(rb"Compilation (\\d+)[.0]*% complete", line)
    if found or not re.search(rb"devicex.* I: ", line):
        sys.stderr.buffer.write(b"Compiling: %s%%\\n" % found.group(1) if found else line)
        sys.stderr.flush()
"""


def compile_in_child(
    program: Program,
    model: Path,
    device: Device,
    cache: Path | None,
    progress: CompileProgress,
    export: Path | None = None,
) -> None:
    """Compile into `cache` or the file `export`, holding no IPU. However this ends, no process is left."""
    request = model.with_name("request.json")
    fields = {
        "program": asdict(program),
        "device": asdict(device),
        "model": model,
        "cache": cache,
        "export": export,
    }
    request.write_text(json.dumps(fields, default=os.fspath), encoding="utf-8")
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    child = subprocess.Popen(
        [sys.executable, "-m", compile_child.__name__, str(request)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # PopART buffers a log file, and flushes stderr line by line.
        env={**os.environ, "POPART_LOG_DEST": "stderr", "PYTHONPATH": search_path},
        start_new_session=True,
    )
    try:
        last_lines = _follow(child, progress)
    finally:
        with suppress(ProcessLookupError, PermissionError):  # Poplar starts compilers of its own.
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        if child.stdin is not None:
            child.stdin.close()
    if child.returncode:
        raise _failure(request.with_name(compile_child.FAILURE_FILE), child, last_lines)


def _follow(child: subprocess.Popen[bytes], progress: CompileProgress) -> deque[str]:
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_lines, args=(child.stdout, lines), daemon=True).start()
    last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
    wants_log = "POPART_LOG_LEVEL" in os.environ
    while True:
        progress.watch(child.pid)
        ended = child.poll() is not None
        try:
            line = lines.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            if ended:
                return last_lines
            continue
        percent = percent_in(line)
        if percent is not None:
            progress.update(percent)
        else:
            last_lines.append(line)
            if wants_log:
                sys.stderr.write(line)


def _read_lines(stream: IO[bytes], lines: queue.SimpleQueue[str]) -> None:
    with stream:
        for line in stream:
            lines.put(line.decode(errors="replace"))


def _failure(report: Path, child: subprocess.Popen[bytes], last_lines: deque[str]) -> errors.IpuKitError:
    code, pid = child.returncode, child.pid
    if report.exists():
        failure = json.loads(report.read_text(encoding="utf-8"))
        return getattr(errors, failure["error"], errors.DeviceError)(failure["message"])
    output = f" Its last output was:\n{''.join(last_lines).rstrip()}" if last_lines else ""
    output += host_report()
    if code == -signal.SIGKILL:
        return errors.MachineFault(
            f"The compiler was killed, most likely for lack of memory on this host.{memory_report(pid)}{output}"
        )
    if code == -signal.SIGTERM:
        return errors.MachineFault("The compiler was told to stop.")
    how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
    return errors.DeviceError(f"The compiler crashed with {how}.{output}")


class _ProgressHandler(logging.Handler):
    def __init__(self, progress: CompileProgress) -> None:
        super().__init__()
        self._progress, self._thread = progress, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        percent = percent_in(record.getMessage())
        if percent is not None and record.thread == self._thread:
            self._progress.watch()
            self._progress.update(percent)


@contextmanager
def following_emulator(progress: CompileProgress) -> Iterator[None]:
    """The emulator sends the same lines through `logging`, so it needs no second process."""
    logger, handler = logging.getLogger(f"{EMULATOR}.devicex"), _ProgressHandler(progress)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def relaying_log(popart: ModuleType) -> Iterator[None]:
    """Print progress lines live while the SDK compiles in this process, where no callback can run."""
    sys.stderr.flush()
    relay = subprocess.Popen(
        [sys.executable, "-I", "-c", _RELAY], stdin=subprocess.PIPE, start_new_session=True
    )
    assert relay.stdin is not None
    original = os.dup(2)
    os.dup2(relay.stdin.fileno(), 2)
    popart.getLogger("devicex").setLevel("INFO")
    try:
        yield
    finally:
        popart.getLogger("devicex").setLevel(os.environ.get("POPART_LOG_LEVEL", "WARN"))
        os.dup2(original, 2)
        os.close(original)
        relay.stdin.close()
        relay.wait()
