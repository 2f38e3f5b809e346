"""`ipu-kit run --check` and `--plan`, inside the program: its first compile writes a report, and ends it."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ipu_kit.errors import ConfigError, Problem
from ipu_kit.files import replace_file

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

# The file to write. Its name, "check" or "plan", says what is asked for.
REPORT_VARIABLE = "IPU_KIT_FIRST_COMPILE"


def is_asked() -> bool:
    return REPORT_VARIABLE in os.environ


def stop_if_asked(strategy: IpuStrategy, model: Any, **arguments: Any) -> None:
    if not is_asked():
        return
    with reporting_errors():
        if Path(os.environ[REPORT_VARIABLE]).name == "check":
            _stop({"problems": [problem.to_dict() for problem in strategy.check(model, **arguments)]})
        plan = strategy.plan(model, **arguments)
        _stop({"plan": plan.to_dict(), "text": str(plan)})


@contextmanager
def reporting_errors() -> Iterator[None]:
    """If a report is asked for, an error on the way to the compile is the report."""
    try:
        yield
    except Exception as error:
        if not is_asked():
            raise
        is_config = isinstance(error, (ConfigError, AssertionError))
        own = Problem("config" if is_config else "capture", f"{type(error).__name__}: {error}")
        _stop({"problems": [problem.to_dict() for problem in getattr(error, "problems", None) or [own]]})


def _stop(report: dict[str, Any]) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    with replace_file(Path(os.environ[REPORT_VARIABLE])) as staged:
        staged.write_text(json.dumps(report, default=str), encoding="utf-8")
    os._exit(0)  # Not an exception: the program's handlers would go on to save or to train.
