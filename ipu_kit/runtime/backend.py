"""What a `Session` needs from the framework that runs its model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from onnx import ModelProto

    from ipu_kit.runtime.cache import CacheStatus
    from ipu_kit.runtime.devices import Device


class Backend(Protocol):
    """Tensors go by the graph's names, and optimizer state by PopART's prefixes before them.

    A backend starts out detached, holding the graph's weights and a fresh optimizer state.
    """

    device: Device
    cache_status: CacheStatus | None

    def onnx_model(self) -> ModelProto: ...

    def run(self, streams: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One step, attaching if need be. Each output is a fresh array of shape [micro-batches, ...]."""

    def read(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """Fresh copies of some variables, whether attached or not."""

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Set some variables, cast to their types, and leave the others as they are."""

    def update_optimizer(self) -> None:
        """Take up the optimizer's new hyper-parameters."""

    def hidden_state(self) -> dict[str, Any]:
        """The seed, the generator's state and the automatic loss scale, as JSON."""

    def set_hidden_state(self, state: Mapping[str, Any]) -> None: ...

    def attach(self) -> None: ...

    def detach(self) -> None:
        """Give up the IPUs and lose nothing."""

    def close(self) -> None: ...
