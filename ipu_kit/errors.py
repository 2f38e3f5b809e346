"""The errors and warnings that ipu_kit raises, and the problems that `check` lists."""

from __future__ import annotations

import contextlib
import difflib
import functools
import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

ProblemKind = Literal[
    "config", "capture", "operator", "dtype", "gradient", "placement", "stream", "data", "memory", "verify"
]

_PACKAGE = os.path.dirname(__file__) + os.sep
# Context managers and cached properties put a frame of their own between two of ours.
_OUR_FRAMES = (_PACKAGE, contextlib.__file__, functools.__file__)


@dataclass(frozen=True)
class Problem:
    """One reason why a build cannot go ahead, with its fix.

    `kind` is "config" when the strategy or the job is at fault. Every other kind blames the model.
    """

    kind: ProblemKind
    message: str
    fix: str = ""
    scope: str = ""
    source: str = ""  # file:line

    def __str__(self) -> str:
        place = " ".join(filter(None, [self.scope, self.source and f"({self.source})"]))
        text = f"{place}: {self.message}" if place else self.message
        return f"{text} Fix: {self.fix}" if self.fix else text

    def to_dict(self) -> dict[str, str]:
        return asdict(self)


class IpuKitError(Exception):
    """Base of every error that ipu_kit raises. `problems` is filled when several were found together."""

    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems)


class ConfigError(IpuKitError):
    """A strategy, a job file or an argument is wrong."""


class ModelError(IpuKitError):
    """The model or its inputs cannot run as given."""


class DeviceError(IpuKitError):
    """The device cannot be had, or the model did not compile or run on it."""


class MachineFault(DeviceError):
    """The host or its IPUs failed or were busy. The same job may well succeed if it is queued again."""


class CheckpointError(IpuKitError):
    """Saved state cannot be written or read, or does not fit the model."""

    damaged = False  # True if its bytes are wrong; not if it is merely newer, or out of reach


class IpuKitWarning(UserWarning):
    """Something that works, but not quite as asked: a fall-back, or a rule that differs on PopART."""


def warn(message: str) -> None:
    """Issue an `IpuKitWarning` at the user's line: the nearest caller outside ipu_kit."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OUR_FRAMES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, IpuKitWarning, stacklevel=level)


def raise_problems(problems: Sequence[Problem]) -> None:
    """Raise one error that lists all of `problems`, if there are any."""
    if not problems:
        return
    error = ConfigError if all(problem.kind == "config" for problem in problems) else ModelError
    if len(problems) == 1:
        raise error(str(problems[0]), problems)
    raise error(f"{len(problems)} problems:" + "".join(f"\n- {problem}" for problem in problems), problems)


def near_matches(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`, led by a space; empty if none is near."""
    matches = difflib.get_close_matches(str(name), list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""
