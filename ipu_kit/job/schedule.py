"""Learning-rate schedules. Each is a pure function of the step, so a resumed run needs no state from it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple


class Time(NamedTuple):
    step: int  # updates done
    warmup: int
    total: int

    @property
    def left(self) -> float:
        """The share of the decay that is still to come."""
        return max(0, self.total - self.step) / max(1, self.total - self.warmup)


@dataclass(frozen=True)
class Decay:
    """`factor(time, **keys)`, and the default of each key that it takes; None if the key must be given."""

    factor: Callable[..., float]
    defaults: dict[str, Any]


def _polynomial(time: Time, final_factor: float, power: float = 1.0) -> float:
    return final_factor + (1 - final_factor) * time.left**power


def _cosine(time: Time, final_factor: float) -> float:
    return final_factor + (1 - final_factor) * (1 - math.cos(math.pi * time.left)) / 2


def _step(time: Time, gamma: float, milestones: list[int]) -> float:
    return gamma ** sum(time.step >= milestone for milestone in milestones)


DECAYS = {
    "constant": Decay(lambda time: 1.0, {}),
    "linear": Decay(_polynomial, {"final_factor": 0.0}),
    "cosine": Decay(_cosine, {"final_factor": 0.0}),
    "polynomial": Decay(_polynomial, {"final_factor": 0.0, "power": 2.0}),
    "inverse_sqrt": Decay(lambda time: math.sqrt(max(1, time.warmup) / (time.step + 1)), {}),
    "exponential": Decay(lambda time, gamma: gamma ** (time.step - time.warmup), {"gamma": None}),
    "step": Decay(_step, {"gamma": 0.1, "milestones": None}),
}
