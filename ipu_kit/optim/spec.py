"""`OptimizerSpec`: what an optimizer does to which parameters at one moment, free of any framework."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ipu_kit.errors import warn
from ipu_kit.optim.algorithms import ALGORITHMS, Algorithm, Slot


@dataclass(frozen=True)
class Group:
    """One parameter group."""

    names: tuple[str, ...]  # the parameters that get updates
    members: tuple[str, ...]  # all of them, frozen ones too, in the order that torch numbers them
    values: Mapping[str, Any]  # the algorithm's hyper-parameters
    extras: Mapping[str, Any]  # the group's other keys, such as a scheduler's initial_lr
    has_momentum: bool  # whether a buffer is kept; fixed at build, though the momentum may fall to 0

    def keeps(self, slot: Slot) -> bool:
        if slot.needs == "momentum":
            return self.has_momentum
        return not slot.needs or bool(self.values[slot.needs])


@dataclass(frozen=True)
class OptimizerSpec:
    algorithm: str
    groups: tuple[Group, ...]
    # Settings that a poptorch.optim optimizer carries itself, under the names of `StateSettings`.
    own_settings: Mapping[str, Any] = field(default_factory=dict)
    # Shared by the successive specs of one session, so that a schedule does not repeat a warning.
    _warned: set[str] = field(default_factory=set, compare=False, repr=False)

    @property
    def rule(self) -> Algorithm:
        return ALGORITHMS[self.algorithm]

    @cached_property
    def group_of(self) -> Mapping[str, Group]:
        """Each trained parameter's group."""
        return {name: group for group in self.groups for name in group.names}

    def active_groups(self) -> Iterator[Group]:
        return (group for group in self.groups if group.names)

    def slots(self, name: str) -> list[Slot]:
        """The state tensors of a trained parameter, apart from its step count."""
        return [slot for slot in self.rule.slots if self.group_of[name].keeps(slot)]

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def to_dict(self) -> dict[str, Any]:
        """As JSON. `param_groups` is laid out as torch's, with names for numbers."""
        return {"algorithm": self.algorithm, "param_groups": [_as_json(group) for group in self.groups]}


def _as_json(group: Group) -> dict[str, Any]:
    extras = {str(key): value for key, value in group.extras.items() if isinstance(value, (int, float))}
    values = {key: list(value) if isinstance(value, tuple) else value for key, value in group.values.items()}
    return {**extras, **values, "params": list(group.members)}
