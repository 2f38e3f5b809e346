"""`BoundOptimizer`: a user's optimizer tied to a model's parameter names, and watched between runs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from ipu_kit.errors import CheckpointError, ConfigError
from ipu_kit.optim.differences import warn_of_differences_from_torch
from ipu_kit.optim.hyperparameters import CHANGEABLE, plain, read_values
from ipu_kit.optim.optimizer import Optimizer
from ipu_kit.optim.spec import Group, OptimizerSpec
from ipu_kit.optim.state import (
    STEP,
    State,
    as_float32,
    check_state,
    fresh_slots,
    listing,
    step_array,
    step_of,
)
from ipu_kit.optim.torch_optimizers import identify, own_settings

if TYPE_CHECKING:
    import torch

# What torch's schedulers keep in a group, and need again in order to resume.
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
_REBUILD = "Call session.sync() and build a new session."
_requires_grad = attrgetter("requires_grad")


class BoundOptimizer:
    """`optimizer` is from torch.optim or poptorch.optim, or an `Optimizer`.

    `parameters` holds None for a weight that is no torch parameter, as in an ONNX model.
    """

    def __init__(
        self,
        optimizer: Any,
        parameters: Mapping[str, torch.nn.Parameter | None],
        shapes: Mapping[str, Sequence[int]],
    ) -> None:
        self._optimizer = optimizer
        self._is_torch = not isinstance(optimizer, Optimizer)
        self._parameters = _without_aliases(parameters)
        self._shapes = {name: shapes[name] if p is None else p.shape for name, p in self._parameters.items()}
        algorithm = identify(optimizer) if self._is_torch else optimizer.name
        members = self._match_members() if self._is_torch else optimizer.assign(list(self._parameters))
        groups = tuple(self._bind_group(algorithm, index, names) for index, names in enumerate(members))
        self.spec = OptimizerSpec(algorithm, groups, own_settings(optimizer))
        if len({group.values.get("centered") for group in self.spec.active_groups()}) > 1:
            raise ConfigError("PopART needs the same value of centered in every parameter group.")
        if not self.trained:
            raise ConfigError(
                "The optimizer has nothing to train: none of its parameters requires a gradient."
            )
        self.requested = self.trained  # before `restrict`
        warn_of_differences_from_torch(self.spec)
        self._watched = [p for p in self._parameters.values() if p is not None]
        self._structure = self._read_structure()
        self._seen = self._read_groups()
        self._state_object = optimizer.state  # torch's load_state_dict puts a new one in its place
        self._counts: dict[str, int] = {}
        self._updates = 0
        self.loss_scale: float | None = None  # in place of the strategy's, once a session has changed it

    @property
    def trained(self) -> tuple[str, ...]:
        """The names of the parameters that get updates."""
        return tuple(self.spec.group_of)

    def restrict(self, names: Iterable[str]) -> None:
        """Train only those of `trained` that are among `names`, as torch skips one with no gradient."""
        kept = set(names)
        groups = (replace(g, names=tuple(name for name in g.names if name in kept)) for g in self.spec.groups)
        self.spec = replace(self.spec, groups=tuple(groups))

    def refresh(self) -> bool:
        """Read the optimizer again, and say whether the device needs new hyper-parameters."""
        structure, seen = self._read_structure(), self._read_groups()
        if structure != self._structure:
            parts = (
                "The optimizer's parameters",
                "Some parameters' requires_grad",
                "The optimizer's settings",
            )
            changed = next(part for part, a, b in zip(parts, structure, self._structure) if a != b)
            raise ConfigError(f"{changed} changed after the session was built. {_REBUILD}")
        if self._optimizer.state is not self._state_object:
            self.spec.warn_once(
                "The optimizer's state was replaced after the session was built, and the session keeps its "
                "own. Use session.load_optimizer_state_dict(state, 'torch') to replace that."
            )
        if seen == self._seen:
            return False
        groups = tuple(self._updated_group(index, group) for index, group in enumerate(seen))
        differs = any(new.values != old.values for new, old in zip(groups, self.spec.groups))
        self.spec, self._seen = replace(self.spec, groups=groups), seen
        return differs

    def note_step(self, updates: int = 1) -> None:
        """Record a run of `updates` weight updates, where torch's schedulers look for `step()` calls."""
        self._updates += updates
        if self._is_torch:
            self._optimizer._opt_called = True
            if hasattr(self._optimizer, "_step_count"):  # torch 2.0
                self._optimizer._step_count += updates

    def count_from(self, state: State) -> None:
        """Take up the step counts of a state that goes to the device. PopART counts only for Adam."""
        self._counts = {name: step_of(slots) for name, slots in state.items()}
        self._updates = 0
        self._state_object = self._optimizer.state

    def with_steps(self, state: State) -> State:
        """A state that came from the device, with the step counts that PopART does not keep."""
        if not self.spec.rule.counts_steps:
            return state
        return {
            name: {STEP: step_array(self._counts.get(name, 0) + self._updates), **slots}
            for name, slots in state.items()
        }

    def read_state(self) -> State:
        """The optimizer's own state, which its arrays may share. A parameter that has none starts afresh."""
        state = {}
        for name in self.trained:
            state[name] = fresh_slots(self.spec, name, self._shapes[name])
            held = self._held_slots(name)
            if held:
                arrays = {slot: as_float32(held.get(slot)) for slot in state[name]}
                state[name] = {slot: array for slot, array in arrays.items() if array is not None}
        check_state(state, self.spec, self._shapes)
        return state

    def write_state(self, state: State) -> None:
        """Give the optimizer a copy of `state`, from which its own `step()` continues."""
        check_state(state, self.spec, self._shapes)
        for name, slots in self.with_steps(state).items():
            if not slots:
                continue
            if self._is_torch:
                parameter = self._parameters[name]
                self._optimizer.state[parameter].update(_as_tensors(slots, parameter))
            else:
                self._optimizer.state[name] = {slot: np.array(array) for slot, array in slots.items()}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Set lr, momentum, betas and weight decay from `spec.to_dict()` or a torch `state_dict()`.

        Nothing changes if it raises. The next `refresh()` reports the new values.
        """
        algorithm = saved.get("algorithm", self.spec.algorithm)
        if algorithm != self.spec.algorithm:
            raise CheckpointError(
                f"The saved optimizer is {algorithm}, but this session's is {self.spec.algorithm}. "
                "Build with the same optimizer, or load only the weights with weights_only=True."
            )
        pairs = self._pair_groups(saved.get("param_groups") or ())
        changes = [(index, self._restorable(index, group)) for index, group in pairs]
        for index, change in changes:
            for key, value in change.items():
                _assign(self._optimizer.param_groups[index], key, value)

    def _pair_groups(self, saved: Sequence[Mapping[str, Any]]) -> list[tuple[int, Mapping[str, Any]]]:
        ours = [index for index, group in enumerate(self.spec.groups) if group.members]
        theirs = [group for group in saved if group.get("params")]
        pairs = list(zip(ours, theirs))
        if len(ours) == len(theirs) and all(
            _same_members(self.spec.groups[i], g, self._parameters) for i, g in pairs
        ):
            return pairs
        if theirs:
            self.spec.warn_once(
                "The saved optimizer has other parameter groups. Its state is loaded, but the learning rate "
                "and the other hyper-parameters stay as they are."
            )
        return []

    def _restorable(self, index: int, saved: Mapping[str, Any]) -> dict[str, Any]:
        values = self.spec.groups[index].values
        change = {key: plain(saved[key]) for key in values if key in CHANGEABLE and key in saved}
        try:
            theirs = read_values(self.spec.algorithm, {**values, **saved}, f"Parameter group {index}")
            self._updated_group(index, {**self._seen[index], **change})
        except ConfigError as error:
            raise CheckpointError(f"The saved hyper-parameters cannot be used. {error}") from None
        for key in values:
            if key not in CHANGEABLE and theirs[key] != values[key]:
                self.spec.warn_once(
                    f"The optimizer was saved with {key}={theirs[key]}; this session keeps {values[key]}."
                )
        return {**change, **{key: plain(saved[key]) for key in _SCHEDULER_KEYS if key in saved}}

    def _match_members(self) -> list[list[str]]:
        names = {id(p): name for name, p in self._parameters.items() if p is not None}
        groups = [group["params"] for group in self._optimizer.param_groups]
        foreign = [f"shape {tuple(p.shape)}" for group in groups for p in group if id(p) not in names]
        if foreign:
            raise ConfigError(
                f"The optimizer holds {len(foreign)} tensors that are not parameters of this model "
                f"({listing(foreign)}). Create it from this model's parameters(), after any copy of the "
                "model. For an ONNX or Builder model, use ik.Optimizer(name, ...)."
            )
        members = [[names[id(p)] for p in group] for group in groups]
        for group in members:
            if len(set(group)) != len(group):
                repeated = sorted({repr(name) for name in group if group.count(name) > 1})
                raise ConfigError(f"The optimizer lists {listing(repeated)} twice. List each parameter once.")
        return members

    def _bind_group(self, algorithm: str, index: int, members: Sequence[str]) -> Group:
        group = _plain_group(self._optimizer.param_groups[index])
        values = read_values(algorithm, group, f"Parameter group {index}")
        names = tuple(name for name in members if getattr(self._parameters[name], "requires_grad", True))
        has_buffers = bool(names) and all("momentum_buffer" in self._held_slots(name) for name in names)
        # PopART decides on Nesterov's rule when it compiles, and only if the momentum is above 0 then.
        has_momentum = bool(values.get("momentum")) or (has_buffers and not values.get("nesterov"))
        return Group(names, tuple(members), values, _extras(group, values), has_momentum)

    def _updated_group(self, index: int, group: Mapping[str, Any]) -> Group:
        old, where = self.spec.groups[index], f"Parameter group {index}"
        values = read_values(self.spec.algorithm, group, where)
        before = {**old.values, "decoupled_weight_decay": old.extras.get("decoupled_weight_decay")}
        after = {**values, "decoupled_weight_decay": group.get("decoupled_weight_decay")}
        for key in before:
            if key not in CHANGEABLE and after[key] != before[key]:
                raise ConfigError(
                    f"{where}: {key} changed from {before[key]} to {after[key]}, but only "
                    f"{', '.join(CHANGEABLE)} can change after the session is built. {_REBUILD}"
                )
        if values.get("momentum") and old.names and not old.has_momentum:
            raise ConfigError(
                f"{where}: momentum is {values['momentum']}, but the session was built with momentum 0 and "
                "keeps no buffer for it. Build with a momentum above 0 (1e-12 will do), and create a "
                "scheduler that sets it before the session."
            )
        return replace(old, values=values, extras=_extras(group, values))

    def _held_slots(self, name: str) -> dict[str, Any]:
        held = self._optimizer.state.get(self._parameters[name] if self._is_torch else name, {})
        return {slot: value for slot, value in held.items() if value is not None}

    def _read_structure(self) -> tuple[Any, ...]:
        identity = id if self._is_torch else str
        members = [list(map(identity, group["params"])) for group in self._optimizer.param_groups]
        return members, list(map(_requires_grad, self._watched)), own_settings(self._optimizer)

    def _read_groups(self) -> list[dict[str, Any]]:
        return [_plain_group(group) for group in self._optimizer.param_groups[: len(self.spec.groups)]]


def _without_aliases(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A tied parameter goes by its first name."""
    first: dict[int, str] = {}
    return {name: p for name, p in parameters.items() if p is None or first.setdefault(id(p), name) == name}


def _plain_group(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plain(value) for key, value in group.items() if key not in ("params", "param_names")}


def _extras(group: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in values}


def _same_members(group: Group, saved: Mapping[str, Any], known: Container[str]) -> bool:
    """torch's numbered parameters were paired off when its state was read; names have to agree."""
    names = {name for name in saved.get("param_names", saved["params"]) if name in known}
    return not names or names.issuperset(group.names)


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    if hasattr(group.get(key), "fill_"):  # a tensor lr stays the tensor that its owner holds
        group[key].fill_(value)
    else:
        group[key] = value


def _as_tensors(slots: Mapping[str, np.ndarray], parameter: Any) -> dict[str, torch.Tensor]:
    import torch

    # empty_like keeps the parameter's dtype, device and memory format, which torch's fused kernels need.
    return {
        slot: torch.tensor(array) if slot == STEP else torch.empty_like(parameter).copy_(torch.tensor(array))
        for slot, array in slots.items()
    }
