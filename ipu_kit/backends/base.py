"""The backend protocol, the choice of backend, and the seed that it starts with."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch

from ipu_kit.host.devices import announce, choose_device
from ipu_kit.host.launch import Launch
from ipu_kit.prepare.prepared import Prepared
from ipu_kit.prepare.request import Request

if TYPE_CHECKING:
    from onnx import ModelProto

    from ipu_kit.host.cache import CacheStatus
    from ipu_kit.host.devices import Device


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


def open_backend(prepared: Prepared, request: Request, launch: Launch) -> Backend:
    """Compile for the device that the strategy asks for."""
    device = choose_device(prepared.strategy, prepared.num_ipus, launch)
    announce(device)
    # Imported here, since both backends build on this module.
    if device.module == "poptorch":
        from ipu_kit.backends.poptorch.backend import PoptorchBackend

        return PoptorchBackend(prepared, request, device, launch)
    from ipu_kit.backends.popart.backend import PopartBackend

    return PopartBackend(prepared, device, launch)


def is_random(prepared: Prepared) -> bool:
    """Whether PopART needs a seed. A custom operator may."""
    strategy, ops = prepared.strategy, {node.op for node in prepared.graph.nodes}
    has_random_op = any(op.startswith("Random") or op.endswith("Dropout") for op in ops)
    return has_random_op or strategy.enable_stochastic_rounding or bool(strategy.custom_ops)


def first_seed(prepared: Prepared, launch: Launch) -> int:
    """Without `random_seed` it is drawn from torch's generator, so that `torch.manual_seed` covers it.

    PopART's own first seed would come from the clock, or from a cached executable.
    """
    if prepared.strategy.random_seed is not None:
        return prepared.strategy.random_seed
    if not is_random(prepared):
        return 0
    drawn = int(torch.randint(2**62, ()))
    # Replicas must share a seed for stochastic rounding to keep their weights equal.
    return launch.all_gather(drawn)[0] if prepared.graph.training else drawn
