"""`poptorch.profiling`, as it is without the SDK's libpvti: it records nothing."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any


class Channel:
    def __init__(self, name: str) -> None:
        self.name = name

    def instrument(self, obj: Any, *methods: str) -> Any:
        return obj

    def tracepoint(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()
