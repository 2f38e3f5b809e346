"""AdaGrad, RMSProp, centred RMSProp and AdaDelta."""

from __future__ import annotations

import numpy as np
import torch

from ipu_kit.emulator.enums import AdaptiveMode, WeightDecayMode
from ipu_kit.emulator.updates.rule import Rule, Slot, StateTensor, Step, descend, filled, unscale

_SECOND_STATE = {AdaptiveMode.CenteredRMSProp: "mean", AdaptiveMode.AdaDelta: "change_square"}


class AdaptiveRule(Rule):
    def state(self, name: str, weight: np.ndarray) -> dict[str, StateTensor]:
        declared, mode = self.settings["accl1_type"], self.settings["mode"]
        state = {"square": filled(f"Accl1___{name}", weight, declared, self.settings["rmsprop_tf_variant"])}
        if mode in _SECOND_STATE:
            state[_SECOND_STATE[mode]] = filled(f"Accl2___{name}", weight, declared)
        if self.optimizer._of(name).has_momentum:
            state["velocity"] = filled(f"Accl3___{name}", weight, self.settings["accl3_type"])
        return state

    def direction(self, slot: Slot, gradient: torch.Tensor, step: Step) -> torch.Tensor:
        coupled = self.settings["weight_decay_mode"] is WeightDecayMode.L2Regularization
        return unscale(slot, gradient, step.divisor, slot.values["weightDecay"] if coupled else 0, step)

    def apply(self, slot: Slot, direction: torch.Tensor, step: Step) -> None:
        change, rate = self._normalize(slot, direction, step), slot.values["learningRate"]
        if "velocity" in slot.tensors:
            if self.settings["rmsprop_tf_variant"]:  # The learning rate goes into the velocity.
                change, rate = change.mul_(rate), 1
            change = slot.tensors["velocity"].mul_(slot.values["momentum"]).add_(change)
            step.store(slot, "velocity")
        decay = (
            slot.values["weightDecay"] if self.settings["weight_decay_mode"] is WeightDecayMode.Decay else 0
        )
        descend(slot, change, rate, rate * decay, step)

    def _normalize(self, slot: Slot, gradient: torch.Tensor, step: Step) -> torch.Tensor:
        tensors, alpha, eps = slot.tensors, slot.values["alpha"], slot.values["eps"]
        square = tensors["square"]
        if self.settings["mode"] is AdaptiveMode.AdaGrad:
            square.addcmul_(gradient, gradient)
        else:
            square.mul_(alpha).addcmul_(gradient, gradient, value=1 - alpha)
        if "mean" in tensors:
            tensors["mean"].lerp_(gradient, 1 - alpha)
        step.store(slot, "square", "mean")
        if "change_square" in tensors:
            change = gradient.mul_(tensors["change_square"].add(eps).sqrt_().div_(square.add(eps).sqrt_()))
            tensors["change_square"].mul_(alpha).addcmul_(change, change, value=1 - alpha)
            step.store(slot, "change_square")
            return change
        variance = square.addcmul(tensors["mean"], tensors["mean"], value=-1) if "mean" in tensors else square
        if self.settings["rmsprop_tf_variant"]:
            return gradient.div_(variance.add(eps).sqrt_())
        return gradient.div_(variance.sqrt().add_(eps))
