"""Turns what PopTorch raises into ipu_kit's errors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ipu_kit.errors import IpuKitError
from ipu_kit.runtime.faults import sorted_error

# Values of `poptorch.Error.type`.
_MODEL_FAULTS = (
    "popart_exception",
    "poplar_application_runtime_error",
    "poptorch_cpp_error",
    "poptorch_py_error",
)


@contextmanager
def translated_errors(poptorch: ModuleType, doing: str) -> Iterator[None]:
    try:
        yield
    except IpuKitError:
        raise
    except Exception as error:  # The model's own code runs inside PopTorch's calls too.
        is_runtime_fault = isinstance(error, (poptorch.RecoverableError, poptorch.UnrecoverableError))
        raise sorted_error(
            error,
            doing,
            machine=is_runtime_fault or "failed to acquire" in str(error).lower(),
            model=not isinstance(error, poptorch.Error) or getattr(error, "type", "") in _MODEL_FAULTS,
        ) from error
