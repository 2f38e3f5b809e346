"""How named blocks in a model's code reach a capture that is under way."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Protocol


class ScopeRecorder(Protocol):
    def enter(self, name: str, settings: Mapping[str, Any]) -> None:
        """Open a scope. `name` is one path component, or empty for a block that only carries settings."""

    def exit(self) -> None:
        """Close the innermost scope."""


ACTIVE_RECORDER: ContextVar[ScopeRecorder | None] = ContextVar("ipu_kit_scope_recorder", default=None)
