"""PopART's state: {prefix + parameter name: array}."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ipu_kit.errors import CheckpointError
from ipu_kit.optim.formats.exchange import Exchange
from ipu_kit.optim.settings import StateSettings
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.optim.state import STEP, Entries, State, step_array, step_of

STEP_PREFIX = "Step___"
COMBINED_PREFIX = "Accl___"
_TYPE_SETTINGS = {"Accl1___": "accl1_type", "Accl2___": "accl2_type", "Accl3___": "accl3_type"}
_HINT = "If the parameters have other names there, pass names={ours: theirs}."


def popart_slots(spec: OptimizerSpec, name: str, settings: StateSettings) -> dict[str, bool]:
    """{prefix: whether it is a scalar} for the state that PopART keeps for the parameter `name`."""
    if name not in spec.group_of:
        return {}
    slots = {slot.popart: False for slot in spec.slots(name)}
    no_bias = settings.merged_with(spec).use_no_bias_optimizer and "no_bias" in spec.rule.popart_modes
    if spec.rule.popart_class == "Adam" and not no_bias:
        slots[STEP_PREFIX] = True
    return slots


def popart_dtype(spec: OptimizerSpec, prefix: str, settings: StateSettings) -> np.dtype:
    """The type in which PopART keeps the state of that prefix."""
    if spec.rule.popart_class == "Adaptive" and prefix == "Accl2___":
        prefix = "Accl1___"  # PopART ignores accl2_type there
    is_half = (
        prefix in _TYPE_SETTINGS and getattr(settings.merged_with(spec), _TYPE_SETTINGS[prefix]) == "FLOAT16"
    )
    return np.dtype(np.float16 if is_half else np.float32)


def write(
    state: State, exchange: Exchange, *, velocity_scale: float = 1.0, combined: bool = False
) -> dict[str, np.ndarray]:
    spec, data = exchange.spec, {}
    for name in spec.group_of:
        theirs = exchange.their_name(name)
        for slot in spec.slots(name):
            prefix, array = slot.popart, state[name][slot.torch]
            if spec.algorithm == "sgd" and combined:
                prefix, array = COMBINED_PREFIX, _combine(array, name, exchange)
            elif spec.algorithm == "sgd" and velocity_scale != 1:
                array = array * np.float32(velocity_scale)
            dtype = popart_dtype(spec, prefix, exchange.settings)
            data[prefix + theirs] = exchange.give(_narrow(array, dtype, prefix + theirs), name)
        if STEP_PREFIX in popart_slots(spec, name, exchange.settings):
            data[STEP_PREFIX + theirs] = step_array(step_of(state[name]))
    return data


def read(data: Mapping[str, Any], exchange: Exchange, *, velocity_scale: float = 1.0) -> State:
    spec, entries = exchange.spec, Entries(data)
    state: State = {}
    for name in spec.group_of:
        theirs = exchange.their_name(name)
        slots = state[name] = {}
        # Work space, which holds nothing of use between updates.
        entries.discard(f"Accum___{theirs}")
        entries.discard(f"{COMBINED_PREFIX}{theirs}_nesterovGrad")
        for slot in spec.slots(name):
            if spec.algorithm == "sgd" and COMBINED_PREFIX + theirs in entries:
                array = _separate(exchange.take(entries, COMBINED_PREFIX + theirs, name), name, exchange)
            else:
                array = exchange.take(entries, slot.popart + theirs, name)
                if spec.algorithm == "sgd" and velocity_scale != 1:
                    array = array / np.float32(velocity_scale)
            slots[slot.torch] = np.asarray(array, np.float32)
        if STEP_PREFIX in popart_slots(spec, name, exchange.settings):
            slots[STEP] = entries.take_count(STEP_PREFIX + theirs)
    entries.finish(spec, _HINT)
    return state


def _combined_terms(name: str, exchange: Exchange) -> tuple[float, float, Any]:
    """Combined SGD stores scale * (momentum * buffer + decay): the velocity advanced for the next step."""
    group = exchange.spec.group_of[name]
    rate = (1 - group.values["dampening"]) * group.values["weight_decay"]
    decay = rate * exchange.weight(name) if rate else 0.0
    return group.extras.get("velocity_scaling", 1.0), group.values["momentum"], decay


def _combine(buffer: np.ndarray, name: str, exchange: Exchange) -> np.ndarray:
    scale, momentum, decay = _combined_terms(name, exchange)
    return scale * (momentum * buffer + decay)


def _separate(combined: np.ndarray, name: str, exchange: Exchange) -> np.ndarray:
    scale, momentum, decay = _combined_terms(name, exchange)
    return (combined / scale - decay) / momentum if momentum else np.zeros_like(combined)


def _narrow(array: np.ndarray, dtype: np.dtype, key: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrowed = np.asarray(array, dtype)
    if dtype == np.float16 and (np.isinf(narrowed) & np.isfinite(array)).any():
        raise CheckpointError(
            f"The optimizer state {key!r} reaches {np.abs(array).max():g}, too large for FLOAT16. "
            "Keep it in FLOAT: unset accl1_type, accl2_type and accl3_type."
        )
    return narrowed
