"""Reads and validates the hyper-parameters of one parameter group."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

from ipu_kit.errors import ConfigError
from ipu_kit.optim.algorithms import ALGORITHMS

# What may differ from one run to the next without a new compile.
CHANGEABLE = ("lr", "momentum", "betas", "weight_decay")

# torch's arguments that PopART has no counterpart of, with the way out. Each is off when false.
UNSUPPORTED = {
    "amsgrad": "Train without it.",
    "maximize": "Negate the loss instead.",
    "differentiable": "Train without it.",
    "lr_decay": "Use a learning-rate schedule instead.",
}

# torch's arguments that choose among its kernels and leave the arithmetic alone.
KERNEL_CHOICES = ("foreach", "fused", "capturable")

_NOT_NEGATIVE: tuple[Callable[[float], bool], str] = (lambda value: value >= 0, "0 or more")
_FRACTION = (lambda value: 0 <= value <= 1, "from 0 to 1")
_RANGES = {
    "eps": (lambda value: value > 0, "above 0, as PopART demands"),
    "betas": (lambda value: 0 <= value < 1, "at least 0 and below 1"),
    "alpha": _FRACTION,
    "rho": _FRACTION,
    "dampening": _FRACTION,
}
_SCALARS = frozenset({float, int, bool, str, type(None)})


def plain(value: Any) -> Any:
    """`value` without tensors or lists, so that a later change in place shows up in a comparison."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, (tuple, list)):
        return tuple(map(plain, value))
    if hasattr(value, "tolist"):
        listed = plain(value.tolist())
        return listed[0] if isinstance(listed, tuple) and len(listed) == 1 else listed
    return value


def read_values(algorithm: str, group: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The hyper-parameters that `algorithm` uses, as plain Python values. `where` names the group."""
    for key, way_out in UNSUPPORTED.items():
        if plain(group.get(key)):
            raise ConfigError(f"{where}: PopART cannot do {key}={group[key]!r}. {way_out}")
    values = {
        key: _read_like(default, key, plain(group.get(key, default)), where)
        for key, default in ALGORITHMS[algorithm].defaults.items()
    }
    if values.get("nesterov") and values["dampening"]:
        raise ConfigError(f"{where}: nesterov=True needs dampening=0, not {values['dampening']}.")
    return values


def _read_like(default: Any, key: str, value: Any, where: str) -> Any:
    if isinstance(default, bool):
        if value not in (True, False):
            raise ConfigError(f"{where}: {key} must be True or False, not {value!r}.")
        return bool(value)
    if isinstance(default, tuple):
        if not isinstance(value, tuple) or len(value) != len(default):
            raise ConfigError(f"{where}: {key} must be two numbers such as {default}, not {value!r}.")
        return tuple(_read_number(key, item, where) for item in value)
    return _read_number(key, value, where)


def _read_number(key: str, value: Any, where: str) -> float:
    number = math.nan
    if not isinstance(value, bool):
        # Text is taken too: YAML 1.1 reads 1e-3 as a string.
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            number = float(value)
    in_range, wording = _RANGES.get(key, _NOT_NEGATIVE)
    if not (math.isfinite(number) and in_range(number)):
        raise ConfigError(f"{where}: {key} must be a finite number, {wording}; it is {value!r}.")
    return number
