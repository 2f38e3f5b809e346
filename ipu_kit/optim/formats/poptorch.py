"""PopTorch's state: torch's two keys, PopART's tensors under `ipu_state` and scalars under `ipu_param`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ipu_kit.errors import CheckpointError
from ipu_kit.optim.formats import popart
from ipu_kit.optim.formats.exchange import Exchange
from ipu_kit.optim.formats.torch import param_groups
from ipu_kit.optim.state import Entries, State

_LOSS_SCALE_KEYS = ("lossScaling_FLOAT", "lossScaling_FLOAT16")


def write(state: State, exchange: Exchange) -> dict[str, Any]:
    import torch

    settings = exchange.settings
    # PopTorch scales SGD's separate velocity by the loss scale, so that number has to travel with it.
    scale = settings.fixed_loss_scale
    arrays = popart.write(state, exchange, velocity_scale=scale, combined=settings.combined_velocity)
    is_scaled = exchange.spec.algorithm == "sgd" and arrays and not settings.combined_velocity
    return {
        "ipu_state": {key: torch.tensor(array) for key, array in arrays.items()},
        "ipu_param": {_LOSS_SCALE_KEYS[0]: torch.tensor(scale)} if is_scaled else {},
        "state": {},
        "param_groups": param_groups(exchange.spec),
    }


def read(data: Mapping[str, Any], exchange: Exchange) -> State:
    if not isinstance(data.get("ipu_state"), Mapping):
        raise CheckpointError(
            "This state has no tensors under 'ipu_state'. PopTorch fills that only for a poptorch.optim "
            "optimizer, once the model is compiled. Load a plain torch state as 'torch'."
        )
    return popart.read(data["ipu_state"], exchange, velocity_scale=_saved_loss_scale(data, exchange))


def _saved_loss_scale(data: Mapping[str, Any], exchange: Exchange) -> float:
    scalars = data.get("ipu_param")
    for key in _LOSS_SCALE_KEYS:
        if isinstance(scalars, Mapping) and key in scalars:
            scale = Entries(scalars).take_number(key)
            if not scale:
                raise CheckpointError(f"ipu_param[{key!r}] must be a number above 0, not {scalars[key]!r}.")
            return scale
    return exchange.settings.fixed_loss_scale
