"""Paddle's state: {"<parameter>_<slot>_<n>": array}, with powers of the betas in place of a step count."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipu_kit.errors import CheckpointError
from ipu_kit.optim.differences import warn_of_differences_from_paddle
from ipu_kit.optim.formats.exchange import Exchange
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.optim.state import STEP, Entries, State, step_array, step_of

_POWERS = ("beta1_pow_acc", "beta2_pow_acc")
_SCHEDULER = "LR_Scheduler"
_NOT_STATE = (_SCHEDULER, "master_weights", "StructuredToParameterName@@")
# The last number counts the optimizers made in the process. Multi-precision keys name the master weight.
_COUNTER = re.compile(r"_\d+$")
_MASTER = re.compile(r"_fp32_master_\d+(?=_)")
_SMALLEST_FLOAT32 = 2.0**-149
_HINT = "Paddle names state after param.name, such as 'linear_0.w_0'. Pass names={ours: theirs}."


def write(state: State, exchange: Exchange) -> dict[str, np.ndarray]:
    spec, data = exchange.spec, {}
    for name, group in spec.group_of.items():
        theirs = exchange.their_name(name)
        for slot in spec.rule.slots:
            if group.keeps(slot):
                array = state[name][slot.torch] * np.float32(_factor(spec, name, slot.torch))
            elif spec.algorithm == "rmsprop":  # Paddle wants all three of its slots, used or not
                array = np.zeros_like(state[name]["square_avg"])
            else:
                continue
            data[f"{theirs}_{slot.paddle}_0"] = exchange.give(array, name)
        for slot_name, beta in zip(_POWERS, _betas(spec, name)):
            # Repeated float32 products never reach 0, and Paddle's IPU backend would read 0 as step 0.
            power = max(beta ** (step_of(state[name]) + 1), _SMALLEST_FLOAT32 if beta else 0.0)
            data[f"{theirs}_{slot_name}_0"] = np.array([power], np.float32)
    warn_of_differences_from_paddle(spec, state, has_scheduler=False)
    return data


def read(data: Mapping[str, Any], exchange: Exchange) -> State:
    spec = exchange.spec
    entries = Entries({key: value for key, value in data.items() if key not in _NOT_STATE})
    keys = _keys_by_stem(data)
    state: State = {}
    powers = {}
    for name, group in spec.group_of.items():
        theirs = exchange.their_name(name)
        state[name] = {}
        for slot in spec.rule.slots:
            key = _key(keys, theirs, slot.paddle)
            if group.keeps(slot):
                array = exchange.take(entries, key, name)
                state[name][slot.torch] = _divide(array, _factor(spec, name, slot.torch), key)
            elif spec.algorithm == "rmsprop" and key in entries:
                _drop_unused(exchange.take(entries, key, name), slot.needs, key)
        powers[name] = [
            entries.take_number(_key(keys, theirs, s)) for s in _POWERS[: spec.rule.paddle_powers]
        ]
    entries.finish(spec, _HINT)
    if spec.rule.paddle_powers:
        for name, slots in state.items():
            slots[STEP] = step_array(_step_count(spec, name, powers[name], slots["exp_avg"]))
    warn_of_differences_from_paddle(spec, state, has_scheduler=_SCHEDULER in data)
    return state


def _keys_by_stem(data: Mapping[str, Any]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for key in map(str, data):
        stem = _MASTER.sub("", _COUNTER.sub("", key))
        if keys.setdefault(stem, key) != key:
            raise CheckpointError(
                f"The Paddle state has both {keys[stem]!r} and {key!r}. Keep the entries of one optimizer."
            )
    return keys


def _key(keys: Mapping[str, str], parameter: str, slot: str) -> str:
    return keys.get(f"{parameter}_{slot}", f"{parameter}_{slot}_0")


def _factor(spec: OptimizerSpec, name: str, slot: str) -> float:
    """Paddle's value over torch's: its RMSProp keeps the learning rate inside the momentum."""
    return spec.group_of[name].values["lr"] if (spec.algorithm, slot) == ("rmsprop", "momentum_buffer") else 1


def _divide(array: np.ndarray, factor: float, key: str) -> np.ndarray:
    if not factor and array.any():
        raise CheckpointError(f"{key!r} holds the learning rate as a factor. Set lr as in Paddle, not to 0.")
    return np.asarray(array / np.float32(factor)) if factor not in (0, 1) else array


def _drop_unused(array: np.ndarray, needs: str, key: str) -> None:
    """Paddle fills `momentum` even when its coefficient is 0, but `mean_grad` only when centered."""
    if needs == "centered" and array.any():
        raise CheckpointError(
            f"{key!r} is in use, so this state is of a centered RMSProp. Set centered=True."
        )


def _betas(spec: OptimizerSpec, name: str) -> list[float]:
    """The betas that Paddle keeps a power of, rounded as it rounds them."""
    betas = spec.group_of[name].values.get("betas", ())[: spec.rule.paddle_powers]
    return [float(np.float32(beta)) for beta in betas]


def _step_count(spec: OptimizerSpec, name: str, powers: Sequence[float], moment: np.ndarray) -> int:
    """t, from beta ** (t + 1). The largest beta's power lasts longest before it underflows."""
    if powers[0] >= 1 or (powers[0] == 0 and not moment.any() and len(powers) == 1):
        return round(powers[0])  # Paddle's IPU backend stores the count itself
    pairs = sorted((pair for pair in zip(_betas(spec, name), powers) if 0 < pair[0] < 1), reverse=True)
    counts = [_exponent(beta, power) for beta, power in pairs if power > _precise_above(beta)]
    if not counts:
        spec.warn_once(
            "Paddle's beta powers have underflowed, so the exact step count is lost. A count is used that "
            "gives the same bias correction."
        )
        return max((_exponent(beta, max(power, _SMALLEST_FLOAT32)) for beta, power in pairs), default=0)
    if abs(counts[0] - counts[-1]) > 1 + counts[0] / 1000:
        spec.warn_once(
            "Paddle's two beta powers give different step counts, so it probably ran with other betas than "
            f"{spec.group_of[name].values['betas']}. The larger beta's count is used."
        )
    return counts[0]


def _precise_above(beta: float) -> float:
    """Below this, a float32 has too few digits left to tell one step's product from the next."""
    return 1000 * _SMALLEST_FLOAT32 / (1 - beta)


def _exponent(beta: float, power: float) -> int:
    return max(round(math.log(power) / math.log(beta)) - 1, 0)
