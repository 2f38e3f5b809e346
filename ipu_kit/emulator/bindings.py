"""What pybind11 does at PopART's boundary: choose an overload, convert arguments, and raise TypeError."""

from __future__ import annotations

import copy
import numbers
import operator
import re
from collections.abc import Sequence
from typing import Any, Callable, NoReturn, TypeVar

import numpy as np

from ipu_kit import spec
from ipu_kit.emulator.enums import ENUMS
from ipu_kit.emulator.exceptions import NotEmulatedError

_Class = TypeVar("_Class", bound=type)
_TEMPLATE = re.compile(r"(?:std|nonstd)::(\w+)<(.*)>")
_INTEGER_RANGES = {
    "int": range(-(2**31), 2**31),
    "int64_t": range(-(2**63), 2**63),
    "unsigned": range(2**32),
    "uint64_t": range(2**64),
    "size_t": range(2**64),
}

CLASSES: dict[str, Any] = {}


def bound(*names: str) -> Callable[[_Class], _Class]:
    """Register a class under its names in the API table. Methods listed there that it lacks say so when called."""

    def register(cls: _Class) -> _Class:
        for name in names:
            CLASSES[name] = cls
            for method in spec.popart_api()["classes"][name].get("methods", {}):
                if not hasattr(cls, method):
                    setattr(cls, method, not_emulated(f"{cls.__name__}.{method}"))
        return cls

    return register


def not_emulated(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotEmulatedError(feature)

    return refuse


def convert(value: Any, cpp_type: str) -> Any:
    """A private copy of `value` as the C++ type would hold it."""
    cpp_type = cpp_type.replace("const ", "").rstrip(" &")
    template = _TEMPLATE.fullmatch(cpp_type)
    if template:
        return _convert_container(value, template[1], _split_types(template[2]))
    if cpp_type in _INTEGER_RANGES:
        if hasattr(value, "__index__") and operator.index(value) in _INTEGER_RANGES[cpp_type]:
            return operator.index(value)
    elif cpp_type in ("float", "double"):
        if hasattr(value, "__float__"):
            return float(np.float32(value)) if cpp_type == "float" else float(value)
    elif cpp_type == "bool":
        if value is None or isinstance(value, (numbers.Real, np.bool_)):
            return bool(value)
    elif cpp_type in ("std::string", "TensorId"):
        if isinstance(value, (str, bytes)):
            return value.decode() if isinstance(value, bytes) else value
    elif cpp_type == "array":  # shared, not copied
        return np.asarray(value)
    elif isinstance(value, ENUMS.get(cpp_type) or CLASSES.get(cpp_type, ())):
        return copy.deepcopy(value)
    raise TypeError(f"expected {cpp_type}, got {value!r:.80}")


def _convert_container(value: Any, kind: str, parameters: list[str]) -> Any:
    if kind == "optional":
        return None if value is None else convert(value, parameters[0])
    if kind == "map" and isinstance(value, dict):
        return {convert(key, parameters[0]): convert(item, parameters[1]) for key, item in value.items()}
    if kind == "set" and isinstance(value, (set, frozenset)):
        return {convert(item, parameters[0]) for item in value}
    if kind == "vector" and isinstance(value, (Sequence, np.ndarray)) and not isinstance(value, (str, bytes)):
        return [convert(item, parameters[0]) for item in value]
    raise TypeError(f"expected a {kind} of {', '.join(parameters)}, got {value!r:.80}")


def _split_types(text: str) -> list[str]:
    """Split at the commas that are outside angle brackets."""
    types: list[str] = []
    for part in text.split(", "):
        if types and types[-1].count("<") > types[-1].count(">"):
            types[-1] += f", {part}"
        else:
            types.append(part)
    return types


def default_value(entry: Any) -> Any:
    """The value of a default in the API table. Its constructor calls all spell out the class's own defaults."""
    if isinstance(entry, list):
        return [default_value(item) for item in entry]
    if isinstance(entry, dict) and "enum" in entry:
        name, member = entry["enum"].split(".")
        return ENUMS[name][member]
    if isinstance(entry, dict) and "expr" in entry:
        return CLASSES[entry["expr"].partition("(")[0]]()
    return copy.copy(entry)


def bind(name: str, overloads: list[dict[str, Any]], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, defaults included, for the first overload that takes them."""
    reasons = []
    for overload in overloads:
        try:
            return _bind_one(overload, args, kwargs)
        except TypeError as error:
            reasons.append(f"({', '.join(arg['name'] for arg in overload['args'])}): {error}")
    raise TypeError(f"{name} does not take these arguments. " + "; ".join(reasons))


def bind_constructor(name: str, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return bind(name, spec.popart_api()["classes"][name]["constructors"], args, kwargs)


def _bind_one(overload: dict[str, Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [parameter["name"] for parameter in overload["args"]]
    unexpected = kwargs.keys() - names[len(args) :]
    if unexpected or len(args) > len(names):
        raise TypeError(f"unexpected {', '.join(sorted(unexpected)) or 'positional argument'}")
    values = {**dict(zip(names, args)), **kwargs}
    for parameter in overload["args"]:
        if parameter["name"] not in values:
            if "default" not in parameter:
                raise TypeError(f"missing {parameter['name']}")
            values[parameter["name"]] = default_value(parameter["default"])
    if "cpp_types" not in overload:
        return values
    return {key: convert(values[key], kind) for key, kind in zip(names, _split_types(overload["cpp_types"]))}
