"""What an optimizer's equations are written against."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import torch

from ipu_kit.emulator.enums import DataType
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.emulator.optimizers import Optimizer
from ipu_kit.emulator.tensor_info import dtype_named

WEIGHT = "weight"
UNSCALED = "unscaled"  # a role without a tensor: the gradient once the loss scale is out of it


@dataclass(frozen=True)
class StateTensor:
    name: str
    initial: np.ndarray  # one replica's


@dataclass(eq=False)
class Slot:
    """One weight of one replica group, with its state. Both are in `tensors`, by role."""

    name: str
    tensors: dict[str, torch.Tensor]
    half_roles: frozenset[str]
    values: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """What is particular to one update."""

    loss_scale: float
    count: int  # what a summed gradient has still to be divided by
    round_in_place: Callable[[torch.Tensor], None]
    rescale: float = 1.0  # the loss scale over the last update's, for state that holds it

    @property
    def divisor(self) -> float:
        return self.loss_scale * self.count

    def store(self, slot: Slot, *roles: str) -> None:
        """Round those of the slot's tensors that the device keeps in float16."""
        for role in roles:
            if role in slot.half_roles:
                self.round_in_place(slot.tensors[role])


def state_dtype(declared: DataType, weight: np.ndarray) -> np.dtype:
    if declared not in (DataType.UNDEFINED, DataType.FLOAT, DataType.FLOAT16):
        raise popart_exception(f"Optimizer state must be FLOAT or FLOAT16, not {declared.name}.")
    return weight.dtype if declared is DataType.UNDEFINED else dtype_named(declared.name)


def filled(name: str, weight: np.ndarray, declared: DataType, value: float = 0.0) -> StateTensor:
    """State of the weight's shape, which takes no host memory."""
    return StateTensor(name, np.broadcast_to(np.array(value, state_dtype(declared, weight)), weight.shape))


class Rule:
    """An update has two halves, so that clipping can scale what passes between them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer  # as it was compiled
        self.settings: dict[str, Any] = optimizer._structure

    def state(self, name: str, weight: np.ndarray) -> dict[str, StateTensor]:
        """The state of one weight, by role."""
        raise NotImplementedError

    def accumulates_in_state(self, name: str) -> bool:
        """Whether gradients are added straight to the state, with no accumulator of their own."""
        return False

    def streamed_scalars(self, current: Optimizer, count: int) -> dict[str, float]:
        """Those of the optimizer's factors that can be anchored, by the start of their names."""
        return {}

    def direction(self, slot: Slot, gradient: torch.Tensor, step: Step) -> torch.Tensor:
        """The tensor that PopART would clip. `gradient` may be overwritten."""
        raise NotImplementedError

    def apply(self, slot: Slot, direction: torch.Tensor, step: Step) -> None:
        raise NotImplementedError

    def update(self, slots: Sequence[Slot], gradients: Sequence[torch.Tensor], step: Step) -> None:
        """Both halves, without clipping, for slots that have the same values."""
        for slot, gradient in zip(slots, gradients):
            self.apply(slot, self.direction(slot, gradient, step), step)


def unscale(slot: Slot, gradient: torch.Tensor, divisor: float, decay: float, step: Step) -> torch.Tensor:
    """`gradient / divisor + decay * weight`, in place."""
    if divisor != 1:
        gradient.div_(scalar(divisor))
    if decay:
        gradient.add_(slot.tensors[WEIGHT], alpha=decay)
    if UNSCALED in slot.half_roles:
        step.round_in_place(gradient)
    return gradient


def descend(
    slot: Slot, change: torch.Tensor, rate: float, shrink: float, step: Step, over: torch.Tensor | None = None
) -> None:
    """`weight -= shrink * weight + rate * change / over`."""
    weight = slot.tensors[WEIGHT]
    if shrink:
        weight.add_(weight, alpha=-shrink)
    if over is None:
        weight.add_(change, alpha=-rate)
    else:
        weight.addcdiv_(change, over, value=-rate)
    step.store(slot, WEIGHT)


@lru_cache(maxsize=64)
def scalar(value: float) -> torch.Tensor:
    """For a small tensor, torch takes longer to wrap a Python number than to do the arithmetic."""
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=torch.float32, device="cpu")
