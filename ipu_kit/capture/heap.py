"""Returns the memory of freed activations to the system during a trace.

glibc cannot reuse a freed tensor's block once the trace's small, lasting objects sit on both sides of it, so
without this the process would grow by the size of every activation.
"""

from __future__ import annotations

import ctypes
import sys

_TRIM_EVERY = 64 << 20  # bytes allocated
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class HeapTrimmer:
    def __init__(self) -> None:
        self._allocated = 0

    def note_allocation(self, size: int) -> None:
        self._allocated += size
        if self._allocated > _TRIM_EVERY and _malloc_trim is not None:
            self._allocated = 0
            _malloc_trim(0)
