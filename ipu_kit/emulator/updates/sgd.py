"""SGD0 has no momentum. SGD2 keeps the velocity. SGD1 keeps it already decayed, ready for the next gradient."""

from __future__ import annotations

from typing import Mapping

import numpy as np
import torch

from ipu_kit.emulator.enums import DataType, SGDAccumulatorAndMomentum
from ipu_kit.emulator.optimizers import Optimizer
from ipu_kit.emulator.updates.rule import (
    WEIGHT,
    Rule,
    Slot,
    StateTensor,
    Step,
    descend,
    filled,
    scalar,
    unscale,
)


def _gain(values: Mapping[str, float]) -> float:
    return (1 - values["dampening"]) * values["velocityScaling"]


class SgdRule(Rule):
    def state(self, name: str, weight: np.ndarray) -> dict[str, StateTensor]:
        if not self.optimizer._of(name).has_momentum:
            return {}
        if not self.accumulates_in_state(name):
            return {"velocity": filled(f"Accl1___{name}", weight, self.settings["accl1_type"])}
        values = self.optimizer._of(name).values
        initial = np.asarray(weight * weight.dtype.type(_gain(values) * values["weightDecay"]))
        state = {"combined": StateTensor(f"Accl___{name}", initial)}
        if self._is_nesterov(name):  # It holds the gradient during a step, and zeros between steps.
            state["gradient"] = filled(f"Accl___{name}_nesterovGrad", weight, DataType.UNDEFINED)
        return state

    def accumulates_in_state(self, name: str) -> bool:
        return (
            self.settings["mode"] is SGDAccumulatorAndMomentum.Combined
            and self.optimizer._of(name).has_momentum
        )

    def streamed_scalars(self, current: Optimizer, count: int) -> dict[str, float]:
        default = current._default
        if default.has_momentum or "learningRate" in default.constants:
            return {}
        rate = default.values["learningRate"] * (1 - default.values["dampening"])
        return {
            "scaledLearningRate0": rate / (current._loss_scale * count),
            "weightDecayScaleFactor0": 1 - rate * default.values["weightDecay"],
        }

    def direction(self, slot: Slot, gradient: torch.Tensor, step: Step) -> torch.Tensor:
        values, tensors = slot.values, slot.tensors
        if "combined" in tensors:
            velocity = tensors["combined"].add_(gradient, alpha=_gain(values) / step.divisor)
        elif "velocity" in tensors:
            velocity = tensors["velocity"].mul_(scalar(values["momentum"]))
            velocity.add_(gradient, alpha=_gain(values) / step.divisor)
            if values["weightDecay"]:
                velocity.add_(tensors[WEIGHT], alpha=_gain(values) * values["weightDecay"])
        else:
            return gradient
        step.store(slot, "combined", "velocity")
        if not self._is_nesterov(slot.name):
            return velocity
        unscale(slot, gradient, step.divisor, values["weightDecay"], step).mul_(values["velocityScaling"])
        return gradient.add_(velocity, alpha=values["momentum"])

    def apply(self, slot: Slot, direction: torch.Tensor, step: Step) -> None:
        values, tensors = slot.values, slot.tensors
        if len(tensors) == 1:
            rate = values["learningRate"] * (1 - values["dampening"])
            descend(slot, direction, rate / step.divisor, rate * values["weightDecay"], step)
            return
        descend(slot, direction, values["learningRate"] / values["velocityScaling"], 0, step)
        if "combined" in tensors:
            tensors["combined"].mul_(scalar(values["momentum"]))
            if values["weightDecay"]:
                tensors["combined"].add_(tensors[WEIGHT], alpha=_gain(values) * values["weightDecay"])
            step.store(slot, "combined")

    def _is_nesterov(self, name: str) -> bool:
        compiled = self.optimizer._of(name).values
        return bool(compiled["nesterov"] and compiled["momentum"])
