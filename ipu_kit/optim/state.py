"""The canonical form of optimizer state, and the checks that every format goes through.

`State` is {parameter name: {torch's slot name: float32 array}}, with torch's meaning and whole shapes.
"step" is a 0-d array. It is absent where the source keeps no count, and then reads as 0.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Dict

import numpy as np

from ipu_kit.errors import CheckpointError
from ipu_kit.optim.spec import OptimizerSpec

State = Dict[str, Dict[str, np.ndarray]]
STEP = "step"

_LISTED = 8


def step_array(count: float) -> np.ndarray:
    return np.array(count, np.float32)


def step_of(slots: Mapping[str, np.ndarray]) -> int:
    return int(slots[STEP]) if STEP in slots else 0


def fresh_slots(spec: OptimizerSpec, name: str, shape: Sequence[int]) -> dict[str, np.ndarray]:
    """A parameter's state before its first update."""
    slots = {STEP: step_array(0)} if spec.rule.counts_steps else {}
    for slot in spec.slots(name):
        start = spec.group_of[name].values.get(slot.starts_at)
        # np.zeros touches no memory until it is written.
        slots[slot.torch] = np.full(shape, start, np.float32) if start else np.zeros(shape, np.float32)
    return slots


def check_state(state: State, spec: OptimizerSpec, shapes: Mapping[str, Sequence[int]]) -> None:
    """Raise a CheckpointError that names each missing, extra or misshapen entry of `state`."""
    entries = Entries({f"{name}/{slot}": value for name in state for slot, value in state[name].items()})
    for name in spec.group_of:
        for slot in spec.slots(name):
            entries.take(f"{name}/{slot.torch}", shapes[name])
        if spec.rule.counts_steps and f"{name}/{STEP}" in entries:
            entries.take_count(f"{name}/{STEP}")
    entries.finish(spec)


class Entries:
    """Hands out the entries of a flat state once each, and collects what is wrong with them."""

    def __init__(self, data: Mapping[Any, Any]) -> None:
        self._left = dict(data)
        self._missing: list[str] = []
        self._unusable: list[str] = []

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def discard(self, key: str) -> None:
        self._left.pop(key, None)

    def take(self, key: str, shape: Sequence[int]) -> np.ndarray:
        """The entry as float32. After a fault it is zeros, which `finish` keeps from being used."""
        array = self._pop(key)
        if array is not None and array.shape != tuple(shape):
            hint = " (see `transpose`)" if array.shape == tuple(shape)[::-1] else ""
            self._unusable.append(f"{key!r} has shape {array.shape}, not {tuple(shape)}{hint}")
            array = None
        return np.zeros(shape, np.float32) if array is None else array

    def take_number(self, key: str) -> float:
        """An entry of one element, which is not negative."""
        array = self._pop(key)
        if array is None:
            return 0.0
        if array.size != 1:
            self._unusable.append(f"{key!r} has shape {array.shape}, but must be a single number")
        elif not 0 <= array.item() < np.inf:
            self._unusable.append(f"{key!r} is {array.item()}, but must be finite and not negative")
        else:
            return float(array.item())
        return 0.0

    def take_count(self, key: str) -> np.ndarray:
        count = self.take_number(key)
        if not count.is_integer():
            self._unusable.append(f"{key!r} is {count:g}, but must be a whole number of steps")
        return step_array(count)

    def finish(self, spec: OptimizerSpec, hint: str = "") -> None:
        """Raise if anything was missing or unusable, or is left over. `hint` is for names that differ."""
        faults = {
            "missing": [repr(key) for key in self._missing],
            "unexpected": [repr(key) for key in self._left],
            "unusable": self._unusable,
        }
        lines = [f"\n- {kind}: {listing(items)}" for kind, items in faults.items() if items]
        if lines:
            ending = f"\n{hint}" if hint and self._missing and self._left else ""
            raise CheckpointError(
                f"The optimizer state does not fit this model and its {spec.algorithm} optimizer:"
                f"{''.join(lines)}{ending}"
            )

    def _pop(self, key: str) -> np.ndarray | None:
        if key not in self._left:
            self._missing.append(key)
            return None
        array = as_float32(self._left.pop(key))
        if array is None:
            self._unusable.append(f"{key!r} is not an array of numbers")
        return array


def as_float32(value: Any) -> np.ndarray | None:
    """An array, a tensor of any framework or nested lists as float32; None for anything else."""
    try:
        if hasattr(value, "is_floating_point") and hasattr(value, "float"):  # torch: NumPy has no bfloat16
            value = value.detach().cpu().float()
        array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array.astype(np.float32, copy=False) if array.dtype.kind in "fiu" else None


def listing(items: Iterable[str]) -> str:
    """The first few of `items`, and how many more there are."""
    items = list(items)
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more
