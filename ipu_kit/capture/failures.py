"""Explains an exception that the model raised on its example."""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence

from torch import Tensor

from ipu_kit.capture.rewrites import Refusal
from ipu_kit.capture.sites import is_model_file
from ipu_kit.capture.tensors import dtype_name
from ipu_kit.errors import IpuKitError, ModelError, Problem, raise_problems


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
    raise_problems([*earlier, Problem("capture", message, fix, scope, source)])
