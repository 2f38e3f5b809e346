"""`Exchange`: all that a format needs to know, beside the state itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ipu_kit.errors import ConfigError, near_matches
from ipu_kit.optim.settings import StateSettings
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.optim.state import Entries, as_float32


@dataclass(frozen=True)
class Exchange:
    spec: OptimizerSpec
    settings: StateSettings
    shapes: Mapping[str, Sequence[int]]
    read_weights: Callable[[], Mapping[str, Any]]
    names: Mapping[str, str]  # ours -> theirs
    transpose: Sequence[str]  # parameters that they store as [in, out]

    def __post_init__(self) -> None:
        if not isinstance(self.names, Mapping) or not all(isinstance(n, str) for n in self.names.values()):
            raise ConfigError(f"names must map our parameter names to theirs, not be {self.names!r}.")
        if not isinstance(self.transpose, (list, tuple, set, frozenset)):
            raise ConfigError(f"transpose must be a list of parameter names, not {self.transpose!r}.")
        known = [name for group in self.spec.groups for name in group.members]
        for argument, given in (("names", self.names), ("transpose", self.transpose)):
            for name in given:
                if name not in known and name not in self.shapes:
                    raise ConfigError(
                        f"{argument} lists {name!r}, which is no parameter of the optimizer."
                        f"{near_matches(name, known)}"
                    )
        for name in self.transpose:
            if name in self.shapes and len(self.shapes[name]) != 2:
                raise ConfigError(f"transpose lists {name!r}, but its shape is {tuple(self.shapes[name])}.")
        for theirs, count in Counter(map(self.their_name, self.spec.group_of)).items():
            if count > 1:
                raise ConfigError(f"names gives {count} parameters the one name {theirs!r}.")

    def their_name(self, name: str) -> str:
        return self.names.get(name, name)

    def take(self, entries: Entries, key: str, name: str) -> np.ndarray:
        """The entry `key`, which belongs to the parameter `name`, in our layout."""
        if name in self.transpose:
            return np.ascontiguousarray(entries.take(key, tuple(self.shapes[name])[::-1]).T)
        return entries.take(key, self.shapes[name])

    def give(self, array: np.ndarray, name: str) -> np.ndarray:
        """`array` in their layout. Contiguous, since PopART and PopTorch read raw memory."""
        return np.asarray(array.T if name in self.transpose else array, order="C")

    def weight(self, name: str) -> Any:
        return as_float32(self._weights[name])

    @cached_property
    def _weights(self) -> Mapping[str, Any]:
        return self.read_weights()
