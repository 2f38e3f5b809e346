"""Adam, AdaMax and Lamb."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, Sequence

import numpy as np
import torch

from ipu_kit.emulator.enums import AdamMode, WeightDecayMode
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


class AdamRule(Rule):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._mode = self.settings["mode"]
        self._layerwise = self._mode in (AdamMode.Lamb, AdamMode.LambNoBias)
        self._decoupled = self.settings["weight_decay_mode"] is WeightDecayMode.Decay
        self._scaled = self.settings["scaled_optimizer_state"]
        # torch's fused kernels have the same equations, but no place to round the moments.
        self._fusable = self._mode is AdamMode.Adam and not self._scaled and _has_fused_kernels()

    def state(self, name: str, weight: np.ndarray) -> dict[str, StateTensor]:
        state = {
            "mean": filled(f"Accl1___{name}", weight, self.settings["accl1_type"]),
            "square": filled(f"Accl2___{name}", weight, self.settings["accl2_type"]),
        }
        if self._mode not in (AdamMode.AdamNoBias, AdamMode.LambNoBias):
            state["step"] = StateTensor(f"Step___{name}", np.zeros((), np.float32))
        return state

    def direction(self, slot: Slot, gradient: torch.Tensor, step: Step) -> torch.Tensor:
        kept_scale = step.loss_scale if self._scaled else 1
        decay = 0 if self._decoupled else slot.values["weightDecay"] * kept_scale
        return unscale(slot, gradient, step.divisor / kept_scale, decay, step)

    def apply(self, slot: Slot, direction: torch.Tensor, step: Step) -> None:
        values, weight = slot.values, slot.tensors[WEIGHT]
        self._update_moments(slot, direction, step)
        denominator, correction = self._denominator(slot, direction, step)
        rate, decay = values["learningRate"], values["weightDecay"] if self._decoupled else 0
        if not self._layerwise:
            descend(slot, slot.tensors["mean"], rate / correction, rate * decay, step, over=denominator)
            return
        change = slot.tensors["mean"].div(denominator.mul_(correction)).add_(weight, alpha=decay)
        weight_norm, change_norm = min(float(weight.norm()), values["maxWeightNorm"]), float(change.norm())
        trust = weight_norm / change_norm if weight_norm and change_norm else 1
        descend(slot, change, rate * trust, 0, step)

    def update(self, slots: Sequence[Slot], gradients: Sequence[torch.Tensor], step: Step) -> None:
        if not self._fusable or any(slot.half_roles - {WEIGHT} for slot in slots):
            super().update(slots, gradients, step)
            return
        values = slots[0].values
        weights, means, squares, steps = zip(*[slot.tensors.values() for slot in slots])
        _fused(
            torch._fused_adamw_ if self._decoupled else torch._fused_adam_,
            [weights, gradients, means, squares, steps],
            lr=values["learningRate"],
            beta1=values["beta1"],
            beta2=values["beta2"],
            weight_decay=values["weightDecay"],
            eps=values["eps"],
            grad_scale=None if step.divisor == 1 else scalar(step.divisor),
        )
        for slot in slots:
            step.store(slot, WEIGHT)

    def _update_moments(self, slot: Slot, gradient: torch.Tensor, step: Step) -> None:
        mean, square, beta2 = slot.tensors["mean"], slot.tensors["square"], slot.values["beta2"]
        if step.rescale != 1:  # PopART gives both moments the same factor, although one is a square.
            mean.mul_(step.rescale)
            square.mul_(step.rescale)
        mean.lerp_(gradient, 1 - slot.values["beta1"])
        if self._mode is AdamMode.AdaMax:
            torch.maximum(square.mul_(beta2), gradient.abs(), out=square)
        else:
            square.mul_(scalar(beta2)).addcmul_(gradient, gradient, value=1 - beta2)
        step.store(slot, "mean", "square")

    def _denominator(self, slot: Slot, scratch: torch.Tensor, step: Step) -> tuple[torch.Tensor, float]:
        """What to divide the first moment by: a tensor, and a number that holds both bias corrections."""
        values, tensors = slot.values, slot.tensors
        eps = values["eps"] * (step.loss_scale if self._scaled else 1)
        first = second = 1.0
        if "step" in tensors:
            count = tensors["step"].add_(scalar(1)).item()
            first, second = 1 - values["beta1"] ** count, 1 - values["beta2"] ** count
        if self._mode is AdamMode.AdaMax:
            return torch.add(tensors["square"], eps, out=scratch), first
        root = second**0.5
        return torch.sqrt(tensors["square"], out=scratch).add_(scalar(1), alpha=eps * root), first / root


def _fused(kernel: Callable[..., None], tensors: Sequence[Any], **values: Any) -> None:
    weights, gradients, means, squares, steps = tensors
    torch._foreach_add_(steps, scalar(1), alpha=1.0)
    kernel(weights, gradients, means, squares, [], steps, amsgrad=False, maximize=False, **values)


@lru_cache(maxsize=None)
def _has_fused_kernels() -> bool:
    """Older torch has them for CUDA only."""
    tensors = [[torch.zeros_like(scalar(1))] for _ in range(5)]
    try:
        _fused(torch._fused_adamw_, tensors, lr=0.0, beta1=0.0, beta2=0.0, weight_decay=0.0, eps=1.0)
    except (NotImplementedError, RuntimeError, TypeError):
        return False
    return True
