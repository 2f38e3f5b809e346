"""Converts optimizer state between the canonical `State` and each framework's own form."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ipu_kit.errors import CheckpointError, ConfigError, near_matches
from ipu_kit.optim.formats import paddle, popart, poptorch, torch
from ipu_kit.optim.formats.exchange import Exchange
from ipu_kit.optim.formats.popart import popart_dtype, popart_slots
from ipu_kit.optim.settings import StateSettings
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.optim.state import STEP, State, check_state

__all__ = ["FORMATS", "export_state", "import_state", "popart_dtype", "popart_slots"]

FORMATS = {"torch": torch, "popart": popart, "poptorch": poptorch, "paddle": paddle}


def export_state(
    format: str,
    state: State,
    spec: OptimizerSpec,
    settings: StateSettings,
    *,
    weights: Callable[[], Mapping[str, Any]],
    names: Mapping[str, str] | None = None,
    transpose: Sequence[str] = (),
) -> dict[str, Any]:
    """`state` as `format` has it. "popart" arrays may share memory with `state`.

    `weights` is called only where the values depend on the weights, which is for Combined SGD.
    """
    module = _format_module(format)
    if names and module is torch:
        raise ConfigError("names has no use in the 'torch' format, which numbers the parameters.")
    shapes = {name: _shape_of(state.get(name, {})) for name in spec.group_of if spec.slots(name)}
    check_state(state, spec, shapes)
    exchange = Exchange(spec, settings.merged_with(spec), shapes, weights, names or {}, transpose or ())
    return module.write(state, exchange)


def import_state(
    format: str,
    data: Mapping[str, Any],
    spec: OptimizerSpec,
    settings: StateSettings,
    *,
    shapes: Mapping[str, Sequence[int]],
    weights: Callable[[], Mapping[str, Any]],
    names: Mapping[str, str] | None = None,
    transpose: Sequence[str] = (),
) -> State:
    """The inverse of `export_state`. The result may share memory with `data`, which is left unchanged."""
    module = _format_module(format)
    if not isinstance(data, Mapping):
        raise CheckpointError(f"Optimizer state must be a dict, not a {type(data).__name__}.")
    exchange = Exchange(spec, settings.merged_with(spec), shapes, weights, names or {}, transpose or ())
    return module.read(data, exchange)


def _format_module(format: object) -> ModuleType:
    if not isinstance(format, str) or format not in FORMATS:
        hint = near_matches(format, FORMATS)
        raise ConfigError(f"Unknown optimizer state format {format!r}.{hint} Known: {', '.join(FORMATS)}.")
    return FORMATS[format]


def _shape_of(slots: Mapping[str, np.ndarray]) -> tuple[int, ...]:
    return next((np.shape(array) for slot, array in slots.items() if slot != STEP), ())
