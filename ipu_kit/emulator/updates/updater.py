"""One weight update: accumulators, clipping, the optimizer's rule and rounding to float16."""

from __future__ import annotations

import copy
import itertools
from dataclasses import dataclass
from typing import Callable, Mapping, Sequence

import numpy as np
import torch

from ipu_kit.emulator.engine import derive_seed, round_to_half_
from ipu_kit.emulator.enums import DataType
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.emulator.optimizers import Optimizer, check_replacement, compiled_settings
from ipu_kit.emulator.updates.adam import AdamRule
from ipu_kit.emulator.updates.adaptive import AdaptiveRule
from ipu_kit.emulator.updates.rule import UNSCALED, WEIGHT, Rule, Slot, StateTensor, Step, filled
from ipu_kit.emulator.updates.sgd import SgdRule

ACCUMULATOR_PREFIX = "Accum___"
_RULES: dict[str, type[Rule]] = {"SGD": SgdRule, "Adam": AdamRule, "Adaptive": AdaptiveRule}
_PREVIOUS_SCALE = "PreviousLossScaling___default___FLOAT"


@dataclass(frozen=True)
class Reduction:
    """How the gradients of one update's micro-batches come together."""

    accumulating: bool
    micro_batches: int  # on one replica
    replicas: int  # over all processes
    mean: bool
    running: bool  # the mean is taken on the way, and not at the update

    @property
    def final_divisor(self) -> int:
        return self.micro_batches * self.replicas if self.mean and not self.running else 1


class Updater:
    """Describes the state of `weights` (one replica's initial values), and updates the copies bound to it."""

    def __init__(self, optimizer: Optimizer, weights: Mapping[str, np.ndarray], reduction: Reduction) -> None:
        self.compiled = compiled_settings(optimizer)
        self.loss_scale = self.last_loss_scale = optimizer._loss_scale
        self._optimizer, self.reduction = _snapshot(optimizer), reduction
        self._rule = _RULES[optimizer._structure["family"]](self._optimizer)
        self.state = {name: self._rule.state(name, weight) for name, weight in weights.items()}
        self.accumulators = {
            name: filled(f"{ACCUMULATOR_PREFIX}{name}", weight, optimizer._structure["accum_type"])
            for name, weight in weights.items()
            if reduction.accumulating and not self._rule.accumulates_in_state(name)
        }
        self.shared_state: list[StateTensor] = []
        if optimizer._structure.get("scaled_optimizer_state") and not optimizer._loss_scale_is_const:
            self.shared_state.append(StateTensor(_PREVIOUS_SCALE, np.array(self.loss_scale, np.float32)))
        self.clipping = _clipping_groups(optimizer, list(weights))
        self._norms: list[float] = []  # of each clipping group, in the last update
        self._half_weights = {name for name, weight in weights.items() if weight.dtype == np.float16}
        self._half_sums = self._sums_kept_in_half()
        self.bind([])

    def bind(self, copies: Sequence[tuple[str, Mapping[str, torch.Tensor]]]) -> None:
        """Work on these weights, each given with the device memory that holds it and its state."""
        self._slots = [self._slot(name, memory) for name, memory in copies]
        self._previous_scale = copies[0][1].get(_PREVIOUS_SCALE) if copies else None
        self._assign_values()

    def replace(self, optimizer: Optimizer) -> None:
        check_replacement(self.compiled, optimizer)
        self._optimizer, self.loss_scale = _snapshot(optimizer), optimizer._loss_scale
        self._assign_values()

    def update(self, gradients: Sequence[torch.Tensor], loss_scale: float, seed: int | None) -> None:
        """Apply summed gradients, in the order of the bound weights. With a seed, round stochastically."""
        reduction, self.last_loss_scale = self.reduction, loss_scale
        if reduction.running and gradients:
            torch._foreach_div_(list(gradients), reduction.micro_batches * reduction.replicas)
        step = Step(loss_scale, reduction.final_divisor, _rounding(seed), self._rescale(loss_scale))
        if self._half_sums:
            for slot, gradient in zip(self._slots, gradients):
                if slot.name in self._half_sums:
                    step.round_in_place(gradient)
        if self.clipping:
            self._update_clipped(gradients, step)
            return
        for slots, positions in self._batches:
            self._rule.update(slots, [gradients[position] for position in positions], step)

    def reduces_over_all_replicas(self, name: str) -> bool:
        """SGD1 does, even for a weight that has replica groups."""
        return self._rule.accumulates_in_state(name)

    def last_norm(self, group: int) -> float:
        return self._norms[group]

    def streamed_scalars(self) -> dict[str, float]:
        """The default factors that PopART sends to the device, as they are not constant."""
        return self._rule.streamed_scalars(self._optimizer, self.reduction.final_divisor)

    def streamed_scalar(self, name: str) -> float:
        return self.streamed_scalars()[name]

    def _update_clipped(self, gradients: Sequence[torch.Tensor], step: Step) -> None:
        slots = {slot.name: slot for slot in self._slots}
        directions = {
            name: self._rule.direction(slots[name], each, step) for name, each in zip(slots, gradients)
        }
        self._norms = []
        for names, largest in self.clipping:
            norms = torch.stack([directions[name].norm() * self._velocity_copies(name) for name in names])
            self._norms.append(float(norms.norm()))
            if not self._norms[-1] <= largest:
                directions.update({name: directions[name] * (largest / self._norms[-1]) for name in names})
        for name, direction in directions.items():
            self._rule.apply(slots[name], direction, step)

    def _velocity_copies(self, name: str) -> int:
        """When it accumulates, SGD1 sums the replicas' velocities, and clipping sees that sum."""
        summed = self.reduction.accumulating and self._rule.accumulates_in_state(name)
        return self.reduction.replicas if summed else 1

    def _rescale(self, loss_scale: float) -> float:
        if self._previous_scale is None:
            return 1.0
        previous = float(self._previous_scale)
        return float(self._previous_scale.fill_(loss_scale)) / previous

    def _sums_kept_in_half(self) -> set[str]:
        if self.reduction.accumulating:
            return {name for name, tensor in self.accumulators.items() if tensor.initial.dtype == np.float16}
        return self._half_weights if self.reduction.replicas > 1 else set()

    def _slot(self, name: str, memory: Mapping[str, torch.Tensor]) -> Slot:
        state = self.state[name]
        tensors = {WEIGHT: memory[name], **{role: memory[tensor.name] for role, tensor in state.items()}}
        half = {role for role, tensor in state.items() if tensor.initial.dtype == np.float16}
        half_weight = name in self._half_weights
        half_gradient = name in self._half_sums if self.reduction.accumulating else half_weight
        # PopART widens a float16 gradient first only if accum_type says float16 and the moments are float32.
        widened = self._rule.settings["accum_type"] is not DataType.FLOAT and half <= {"velocity"}
        flags = {WEIGHT: half_weight, UNSCALED: half_gradient and not widened}
        return Slot(name, tensors, frozenset(half.union(role for role, is_half in flags.items() if is_half)))

    def _assign_values(self) -> None:
        """Give each slot its values, and batch the slots whose values are equal."""
        batches: dict[tuple[float, ...], tuple[list[Slot], list[int]]] = {}
        for position, slot in enumerate(self._slots):
            slot.values = self._optimizer._of(slot.name).values
            slots, positions = batches.setdefault(tuple(slot.values.values()), ([], []))
            slots.append(slot)
            positions.append(position)
        self._batches = list(batches.values())


def _snapshot(optimizer: Optimizer) -> Optimizer:
    """A copy that later calls of `insertSpecific` do not reach."""
    snapshot = copy.copy(optimizer)
    snapshot._specific = dict(optimizer._specific)
    return snapshot


def _clipping_groups(optimizer: Optimizer, trained: list[str]) -> list[tuple[list[str], float]]:
    groups = []
    for names, largest in optimizer._clipping:
        if names is None and len(optimizer._clipping) > 1:
            raise popart_exception("clipAllWeights cannot be combined with other clipping groups.")
        for name in set(names or ()) - set(trained):
            raise popart_exception(f"'{name}' cannot be clipped, as it is not a weight that gets a gradient.")
        groups.append((trained if names is None else names, largest))
    return [group for group in groups if group[0]]


def _rounding(seed: int | None) -> Callable[[torch.Tensor], None]:
    """Stochastic rounding draws new numbers for each tensor that it is given."""
    draws = itertools.count()

    def round_in_place(tensor: torch.Tensor) -> None:
        round_to_half_(tensor, None if seed is None else derive_seed(seed, next(draws)))

    return round_in_place
