"""Collects, during a trace, the places of operators and the problems found at them."""

from __future__ import annotations

from ipu_kit.capture.sites import Link, ScopeTracker, is_library_file, source_line
from ipu_kit.errors import Problem

STATE_FIX = (
    "Pass the state in as an input and return the new one as an output, or keep it fixed "
    "(for a stock layer, put it in eval mode)."
)
SHAPE_FIX = "Keep the shape fixed: use torch.where, masked_fill or topk, or pad and pass a mask."
_LIBRARY_FIX = (
    "The line is in an installed library, so look for a way round it: a setting of the model, "
    "`loss=` in place of its own loss, or your own head on its base model."
)


class Findings:
    def __init__(self, tracker: ScopeTracker) -> None:
        self._tracker = tracker
        self._problems: dict[Problem, None] = {}
        self.sites: dict[tuple[Link, str], int] = {}

    @property
    def problems(self) -> list[Problem]:
        return list(self._problems)

    def site(self) -> int:
        """A number for the present scope and source line."""
        return self.sites.setdefault((self._tracker.current, source_line()), len(self.sites))

    def report(self, message: str, fix: str, kind: str = "capture") -> None:
        """Note a problem at the present scope and source line."""
        source = source_line()
        if kind == "capture" and is_library_file(source):
            fix = f"{fix} {_LIBRARY_FIX}"
        self.add(Problem(kind, message, fix, str(self._tracker.current), source))

    def add(self, problem: Problem) -> None:
        self._problems[problem] = None
