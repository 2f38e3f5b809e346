"""The host's memory: how much there is, and a true message when it runs out."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ipu_kit.errors import IpuKitError, ModelError, Problem

_TORCH_SIGNS = ("DefaultCPUAllocator", "std::bad_alloc")
_FIX = (
    "Lower micro_batch_size, batches_per_step or the model's size, or give the process more memory. "
    "`check` and `plan` also take a model on the meta device."
)


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@contextmanager
def naming_host_memory() -> Iterator[None]:
    """A failed allocation surfaces anywhere, and by then may have been blamed on the model or the device."""
    try:
        yield
    except Exception as error:
        cause = _failed_allocation(error)
        if cause is None or any(problem.fix == _FIX for problem in getattr(error, "problems", ())):
            raise
        detail = str(cause).strip().split("\n")[0].rpartition("DefaultCPUAllocator: ")[2].rstrip(".")
        problem = Problem("memory", f"The host ran out of memory{detail and f' ({detail})'}.", _FIX)
        raise ModelError(str(problem), [problem]) from error


def _failed_allocation(error: BaseException | None) -> BaseException | None:
    """Our own errors are looked through. Any other is taken at its word."""
    while isinstance(error, IpuKitError):
        error = error.__cause__ or error.__context__
    from_torch = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _TORCH_SIGNS)
    from_system = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return error if isinstance(error, MemoryError) or from_torch or from_system else None
