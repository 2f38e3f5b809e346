"""A server's state: whether it is loading, serving or draining, as its endpoints see it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ipu_kit.serving.limits import Limits, Refusal
from ipu_kit.serving.metrics import Metrics

if TYPE_CHECKING:
    from ipu_kit.serving.models import Model


@dataclass
class State:
    name: str
    limits: Limits
    metrics: Metrics = field(default_factory=Metrics)
    created: int = field(default_factory=lambda: int(time.time()))
    model: Model | None = None
    device: str = ""
    stopped_at: float | None = None
    in_flight: int = 0  # inference requests that a drain waits for

    def require_ready(self) -> Model:
        if self.stopped_at is not None:
            raise Refusal(503, "The server is shutting down.", "shutting_down")
        return self.model_named(None)

    def model_named(self, name: str | None) -> Model:
        if name not in (None, self.name):
            message = f"There is no model {str(name)[:100]!r}. The server has {self.name!r}."
            raise Refusal(404, message, "model_not_found", "model")
        if self.model is None:
            raise Refusal(503, "The model is still loading or compiling.", "loading")
        return self.model
