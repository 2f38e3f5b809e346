"""What commands print, where it goes, and the code that they exit with."""

from __future__ import annotations

import atexit
import functools
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from typing import Any, Callable, NoReturn, TextIO

import click

from ipu_kit.errors import ConfigError, IpuKitError, MachineFault
from ipu_kit.host.launch import REQUEUE, abort_instances, is_first_process
from ipu_kit.job.signals import Stopped

FAILED, BAD_USAGE = 1, 2
_EXIT_CODES = (((ConfigError, click.UsageError), BAD_USAGE), ((MachineFault, Stopped), REQUEUE))
_STDOUT, _STDERR = 1, 2
_real_stdout: list[tuple[TextIO, int]] = []  # with its file descriptor, while both lead to stderr


@dataclass(frozen=True)
class Report:
    """A command's result: `data` for --json, and for people either text or a function that prints."""

    data: dict[str, Any]
    text: str | Callable[[], None]
    exit_code: int = 0


def finish(report: Report, as_json: bool) -> NoReturn:
    if not is_first_process():
        pass
    elif as_json:
        click.echo(json.dumps({"ok": report.exit_code == 0, **report.data}, default=str))
        atexit.register(os.dup2, _STDERR, _STDOUT)  # Exit handlers and C buffers may still print.
    elif callable(report.text):
        report.text()
    elif report.text:
        click.echo(report.text)
    sys.exit(report.exit_code)


def fail(error: BaseException, as_json: bool) -> NoReturn:
    message = _describe(error)
    click.echo(f"{'stopped' if isinstance(error, Stopped) else 'error'}: {message}", err=True)
    data = {
        **(error.report if isinstance(error, Stopped) else {}),
        "error": {"type": type(error).__name__, "message": message},
        "problems": [problem.to_dict() for problem in getattr(error, "problems", ())],
    }
    code = next((code for kinds, code in _EXIT_CODES if isinstance(error, kinds)), FAILED)
    try:
        finish(Report(data, "", code), as_json)
    finally:
        if not (isinstance(error, Stopped) and error.report):  # With a report, all ranks agreed to stop.
            abort_instances(code)


def _describe(error: BaseException) -> str:
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, (IpuKitError, OSError)):
        return str(error)
    return f"unexpected {type(error).__name__}: {error} (--traceback shows where it arose)"


@contextmanager
def logs_on_stderr() -> Iterator[None]:
    """Send logs, warnings and whatever else is printed to stderr, so that stdout holds the result alone."""
    log = logging.getLogger("ipu_kit")
    handler, level, propagate = _LineHandler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO if is_first_process() else logging.WARNING)
    log.propagate = False
    warn_once = functools.lru_cache(maxsize=None)(log.warning)  # Each session of a job gives the same ones.
    # Not catch_warnings, which would also undo the filters that libraries add as they load.
    show_warning, warnings.showwarning = (
        warnings.showwarning,
        lambda message, *_, **__: warn_once(str(message)),
    )
    try:
        with _native_stdout_on_stderr(), redirect_stdout(sys.stderr):
            yield
    finally:
        warnings.showwarning = show_warning
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def print_now(text: str) -> None:
    """Part of a command's result, on the real stdout while the command still runs."""
    stream, descriptor = _real_stdout[-1]
    os.dup2(descriptor, _STDOUT)
    try:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
    finally:
        os.dup2(_STDERR, _STDOUT)


@contextmanager
def _native_stdout_on_stderr() -> Iterator[None]:
    sys.stdout.flush()
    saved = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    _real_stdout.append((sys.stdout, saved))
    try:
        yield
    finally:
        _real_stdout.pop()
        sys.stdout.flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # A closed terminal must not end a run.
            tqdm.write(prefix + record.getMessage(), file=sys.stderr, nolock=True)
            sys.stderr.flush()  # Python 3.8 buffers a stderr that goes to a file.
