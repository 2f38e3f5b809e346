"""The problems of a trace, each with its scope and source line, and the exceptions that end one."""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence

from torch import Tensor

from ipu_kit.capture.sites import (
    Link,
    ScopeTracker,
    is_library_file,
    is_model_file,
    model_frames,
    source_line,
)
from ipu_kit.capture.tensors import dtype_name
from ipu_kit.errors import IpuKitError, ModelError, Problem, ProblemKind, raise_problems


class Refusal(Exception):
    """A call that no graph can hold. Its arguments are the message, the fix and, optionally, the kind."""


STATE_FIX = (
    "Keep the state in a buffer (register_buffer) that has a fixed shape and dtype, or keep it fixed "
    "(for a stock layer, put it in eval mode)."
)
UINT8_FIX = "If the uint8 values are pixels, convert them in the data or in forward, as with x.float() / 255."
SHAPE_FIX = "Keep the shape fixed: use torch.where, masked_fill or topk, or pad and pass a mask."
_LIBRARY_FIX = (
    "The line is in an installed library, so look for a way round it: a setting of the model, "
    "`loss=` in place of its own loss, or your own head on its base model."
)
# By the name of the library's function. These are PyTorch Geometric's.
_LIBRARY_FIXES = {
    **dict.fromkeys(
        ("add_remaining_self_loops", "remove_self_loops"),
        "Build the layer with add_self_loops=False, and add the loops to edge_index before the model.",
    ),
    "maybe_num_nodes": "Pass num_nodes.",
}


class Findings:
    def __init__(self, tracker: ScopeTracker) -> None:
        self._tracker = tracker
        self._problems: dict[Problem, None] = {}

    @property
    def problems(self) -> list[Problem]:
        return list(self._problems)

    def place(self) -> tuple[Link, str]:
        """The present scope and source line."""
        return self._tracker.current, source_line()

    def problem(self, message: str, fix: str, kind: ProblemKind = "capture") -> Problem:
        return Problem(kind, message, fix, str(self._tracker.current), source_line())

    def report(self, message: str, fix: str, kind: ProblemKind = "capture") -> None:
        """Note a problem at the present scope and source line."""
        if kind == "capture":
            known = (_LIBRARY_FIXES.get(frame.f_code.co_name) for frame in model_frames())
            general = f"{fix} {_LIBRARY_FIX}" if is_library_file(source_line()) else fix
            fix = next(filter(None, known), general)
        self.add(self.problem(message, fix, kind))

    def add(self, problem: Problem) -> None:
        self._problems[problem] = None


def raise_failure(
    error: Exception, scope: str, examples: Mapping[str, Tensor], earlier: Sequence[Problem]
) -> None:
    """Raise a ModelError that also lists the problems found before it. Our own errors stay as they are."""
    if isinstance(error, IpuKitError) and not (earlier and isinstance(error, ModelError)):
        raise error
    lines = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    source = next((line for line in reversed(lines) if is_model_file(line.rpartition(":")[0])), "")
    if isinstance(error, Refusal):
        message, fix = error.args[:2]
    elif isinstance(error, ModelError):
        message, fix = str(error), ""
    else:
        given = ", ".join(f"{name}: {dtype_name(x.dtype)}{list(x.shape)}" for name, x in examples.items())
        culprit = "The loss" if scope.split(".")[0] == "loss" else "The model"
        reason = str(error).strip().split("\n")[0].rstrip(".")
        message = f"{culprit} fails on the example ({given}) with {type(error).__name__}: {reason}."
        fix = "Check the inputs' order, shapes and dtypes against a call in eager PyTorch."
        if any(dtype_name(x.dtype) == "uint8" and x.dim() > 1 for x in examples.values()):
            fix = f"{UINT8_FIX} {fix}"
    raise_problems([*earlier, Problem("capture", message, fix, scope, source)])
