"""The arguments and the error handling that commands share."""

from __future__ import annotations

import atexit
import functools
import gc
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable

import click

from ipu_kit.cli._output import Report, fail, finish, logs_on_stderr
from ipu_kit.errors import ConfigError
from ipu_kit.host.memory import naming_host_memory
from ipu_kit.job.signals import Stopped, handling_stop_signals

Action = Callable[..., Report]


checkpoint_option = click.option(
    "--checkpoint",
    type=click.Path(exists=True, path_type=Path),
    help="A checkpoint, or a run's folder. Default: the job's run.",
)
forward_option = click.option(
    "--forward", is_flag=True, help="Take the forward pass of a model that could generate text."
)


def reporting(action: Action) -> Callable[..., None]:
    """Add --json and --traceback to a function that returns a Report, and turn its errors into exit codes."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
    @click.option("--traceback", "show_traceback", is_flag=True, help="Show where an error arose.")
    @functools.wraps(action)
    def run(as_json: bool, show_traceback: bool, **arguments: Any) -> None:
        try:
            with handling_stop_signals(_interrupt), logs_on_stderr(), naming_host_memory():
                report = action(**arguments)
        except (Exception, KeyboardInterrupt) as error:
            if show_traceback:
                traceback.print_exc()
            interrupted = isinstance(error, KeyboardInterrupt)
            fail(Stopped(f"received {str(error) or 'SIGINT'}.") if interrupted else error, as_json)
        finish(report, as_json)

    return run


def job_command(purpose: str) -> Callable[[Action], Callable[..., None]]:
    """`reporting`, with JOB, its overrides and --config. The function gets the loaded Job as `job`.

    `purpose` is that of `ipu_kit.job.load_job`.
    """

    def decorate(action: Action) -> Callable[..., None]:
        @click.argument("job_file", metavar="JOB", type=click.Path(path_type=Path))
        @click.argument("overrides", metavar="[KEY=VALUE]...", nargs=-1)
        @click.option("--config", metavar="NAME", help="The job to take from a file of named jobs.")
        @functools.wraps(action)
        def load(job_file: Path, overrides: tuple[str, ...], config: str | None, **arguments: Any) -> Report:
            with _without_garbage_collection():
                from ipu_kit.job.loading import load_job

                job = load_job(job_file, overrides, config=config, purpose=purpose)
            return action(job=job, **arguments)

        return reporting(load)

    return decorate


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collections while pydantic loads, and again at exit, would be a fifth of a config error's time."""
    gc.disable()
    try:
        yield
    except ConfigError:
        atexit.register(gc.freeze)
        raise
    finally:
        gc.enable()


def _interrupt(number: int, frame: Any) -> None:
    # No `except Exception` on the way up can swallow this one.
    raise KeyboardInterrupt(signal.Signals(number).name)
