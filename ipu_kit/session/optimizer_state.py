"""A session's optimizer state: whole arrays in torch's terms, kept on the device in PopART's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ipu_kit.backends.base import Backend
from ipu_kit.optim.binding import BoundOptimizer
from ipu_kit.optim.conversions import export_state, import_state
from ipu_kit.optim.state import State
from ipu_kit.prepare.prepared import Prepared, state_slots, state_variables
from ipu_kit.session.weights import Weights


class OptimizerState:
    def __init__(self, prepared: Prepared, bound: BoundOptimizer, backend: Backend, weights: Weights) -> None:
        self.bound = bound
        self._prepared, self._backend, self._weights = prepared, backend, weights
        self._entries = prepared.graph.state
        initial = bound.read_state()
        if any(array.any() for slots in initial.values() for array in slots.values()):
            self.write(initial)

    def refresh(self) -> None:
        if self.bound.refresh():
            self._backend.update_optimizer()

    def read(self) -> State:
        parts = self._backend.read(state_variables(self._prepared))
        whole = {}
        for name, prefix, is_scalar in state_slots(self._prepared):
            layout = self._entries[name].layout
            own = {tensor: parts[prefix + tensor] for tensor in layout.tensors}
            whole[prefix + name] = own[layout.tensors[0]] if is_scalar else layout.join(own)
        return self.bound.with_steps(self.imported("popart", whole))

    def write(self, state: State) -> None:
        self.write_parts(state, self.parts_of(state))

    def parts_of(self, state: State) -> dict[str, np.ndarray]:
        """`state` as the device's variables. It raises if the state does not fit, and changes nothing."""
        whole, parts = self.exported("popart", state), {}
        for name, prefix, is_scalar in state_slots(self._prepared):
            layout, array = self._entries[name].layout, whole[prefix + name]
            own = dict.fromkeys(layout.tensors, array) if is_scalar else layout.split(array)
            parts.update({prefix + tensor: part for tensor, part in own.items()})
        return parts

    def write_parts(self, state: State, parts: Mapping[str, np.ndarray]) -> None:
        self._backend.write(parts)
        self.bound.count_from(state)

    def exported(self, format: str, state: State, **naming: Any) -> dict[str, Any]:
        settings = self._prepared.current_settings
        return export_state(format, state, self.bound.spec, settings, weights=self._weights.arrays, **naming)

    def imported(self, format: str, data: Mapping[str, Any], **naming: Any) -> State:
        spec, settings = self.bound.spec, self._prepared.current_settings
        return import_state(
            format, data, spec, settings, shapes=self.shapes, weights=self._weights.arrays, **naming
        )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self._entries.items()}
