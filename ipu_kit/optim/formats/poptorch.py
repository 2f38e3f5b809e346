"""PopTorch's state: torch's two keys, PopART's tensors under `ipu_state` and scalars under `ipu_param`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ipu_kit.errors import CheckpointError, ConfigError
from ipu_kit.optim.formats import popart
from ipu_kit.optim.formats.exchange import Exchange
from ipu_kit.optim.formats.torch import param_groups
from ipu_kit.optim.hyperparameters import read_values
from ipu_kit.optim.spec import OptimizerSpec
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
    if exchange.spec.algorithm == "sgd":
        exchange = replace(exchange, spec=_as_saved(exchange.spec, data.get("param_groups")))
    return popart.read(data["ipu_state"], exchange, velocity_scale=_saved_loss_scale(data, exchange))


def _as_saved(spec: OptimizerSpec, saved: Any) -> OptimizerSpec:
    """`spec` with the momentum, decay and velocity scaling that went into a Combined velocity."""
    if not isinstance(saved, list) or [isinstance(g, Mapping) for g in saved] != [True] * len(spec.groups):
        return spec
    groups = []
    for index, (ours, theirs) in enumerate(zip(spec.groups, saved)):
        try:
            values = read_values("sgd", {**ours.values, **theirs}, f"Parameter group {index}")
        except ConfigError as error:
            raise CheckpointError(f"The saved hyper-parameters cannot be used. {error}") from None
        scale = _read_scale(theirs, "velocity_scaling") if "velocity_scaling" in theirs else 1.0
        groups.append(replace(ours, values=values, extras={"velocity_scaling": scale}))
    return replace(spec, groups=tuple(groups))


def _saved_loss_scale(data: Mapping[str, Any], exchange: Exchange) -> float:
    scalars = data.get("ipu_param")
    for key in _LOSS_SCALE_KEYS:
        if isinstance(scalars, Mapping) and key in scalars:
            return _read_scale(scalars, key)
    return exchange.settings.fixed_loss_scale


def _read_scale(scalars: Mapping[str, Any], key: str) -> float:
    scale = Entries(scalars).take_number(key)
    if not scale:
        raise CheckpointError(f"The saved {key} must be a number above 0, not {scalars[key]!r}.")
    return scale
