"""PopART's SessionOptions as flat dotted paths, and the check of a value against each one's C++ type."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from ipu_kit import spec
from ipu_kit.config.validation import check_entries, shown
from ipu_kit.errors import near_matches

INTEGER_RANGES = {
    "int": (-(2**31), 2**31 - 1),
    "int64_t": (-(2**63), 2**63 - 1),
    "unsigned": (0, 2**32 - 1),
    "size_t": (0, 2**64 - 1),
}
FLOAT_TYPES = ("float", "double")
TEXT_TYPES = ("std::string", "TensorId")
_CONTAINER = re.compile(r"std::(vector|set|map)<(?:[\w:]+, )?(.+)>")


def container_of(cpp_type: str) -> tuple[str, str]:
    """("vector", "set" or "map", the type of the items), or ("", `cpp_type`) for any other type."""
    if cpp_type.startswith("nonstd::optional<"):
        cpp_type = cpp_type[len("nonstd::optional<") : -1]
    match = _CONTAINER.fullmatch(cpp_type)
    return (match[1], match[2]) if match else ("", cpp_type)


def is_enum(cpp_type: str) -> bool:
    return cpp_type in spec.popart_api()["enums"]


def is_class(cpp_type: str) -> bool:
    return cpp_type in spec.popart_api()["classes"]


@lru_cache(maxsize=None)
def leaves(class_name: str = "SessionOptions") -> dict[str, dict[str, Any]]:
    """The spec's entry (`type`, `default`) for each settable value below a class, by its dotted path."""
    api = spec.popart_api()
    is_root = class_name == "SessionOptions"
    properties = api["session_options"] if is_root else api["classes"][class_name]["properties"]
    found = {}
    for name, entry in properties.items():
        if is_class(entry.get("type", "")):
            found.update({f"{name}.{path}": leaf for path, leaf in leaves(entry["type"]).items()})
        elif "type" in entry:
            found[name] = entry
    return found


def canonical(path: str) -> str:
    """The one name that we use for an option that PopART binds under several."""
    parent, dot, name = path.rpartition(".")
    entry = leaves()[path]
    return parent + dot + (entry.get("cpp_name") or entry.get("alias_of", "").lstrip("_") or name)


def default_of(path: str) -> Any:
    def unwrapped(value: Any) -> Any:
        if isinstance(value, list):
            return [unwrapped(item) for item in value]
        return value.get("enum", {}) if isinstance(value, dict) else value

    return unwrapped(leaves()[path]["default"])


def check_popart_options(options: Mapping[str, Any], class_name: str = "SessionOptions") -> dict[str, Any]:
    """`options` with nested settings flattened to dotted paths, and values as `checked_value` gives them."""
    known = leaves(class_name)

    def checked(path: str, value: Any) -> Any:
        if path not in known:
            raise ValueError(_unknown(path, class_name))
        return checked_value(known[path]["type"], value)

    return check_entries(_flattened(options, known), checked)


def _flattened(options: Mapping[str, Any], known: Mapping[str, Any], prefix: str = "") -> Iterator[Any]:
    for key, value in options.items():
        path = f"{prefix}{key}"
        if isinstance(value, dict) and any(name.startswith(f"{path}.") for name in known):
            yield from _flattened(value, known, f"{path}.")
        else:
            yield path, value


def _unknown(path: str, class_name: str) -> str:
    if path.partition(".")[0] in spec.popart_api()["session_options_cpp_only"]:
        return "PopART has this option in C++ only, so it cannot be set from Python"
    members = [name[len(path) + 1 :] for name in leaves(class_name) if name.startswith(f"{path}.")]
    if members:
        return f"expected a mapping with some of {', '.join(members)}"
    public = [name for name in leaves(class_name) if not name.startswith("_")]
    return f"PopART's {class_name} has no such attribute.{near_matches(path, public)}"


def checked_value(cpp_type: str, value: Any) -> Any:
    """`value` as JSON-able data of the right type, an enum as "Enum.Member". Raises ValueError."""
    container, item_type = container_of(cpp_type)
    if container == "map":
        _require(isinstance(value, dict), "a mapping", value)
        return {str(key): checked_value(item_type, _as_text(item, item_type)) for key, item in value.items()}
    if container:
        _require(isinstance(value, list), "a list", value)
        return [checked_value(item_type, item) for item in value]
    if is_enum(cpp_type):
        return f"{cpp_type}.{enum_member(cpp_type, value)}"
    if is_class(cpp_type):
        _require(isinstance(value, dict), f"a mapping of {cpp_type}'s attributes", value)
        return check_popart_options(value, cpp_type)
    return _checked_scalar(cpp_type, value)


def _checked_scalar(cpp_type: str, value: Any) -> Any:
    if cpp_type in FLOAT_TYPES:
        _require(type(value) in (int, float) and -1e308 < value < 1e308, "a finite number", value)
        return float(value)
    if cpp_type in INTEGER_RANGES:
        low, high = INTEGER_RANGES[cpp_type]
        _require(type(value) is int, "a whole number", value)
        _require(low <= value <= high, f"a number from {low} to {high}", value)
    elif cpp_type == "bool":
        _require(isinstance(value, bool), "true or false", value)
    else:
        _require(isinstance(value, str), "text", value)
    return value


def _as_text(value: Any, item_type: str) -> Any:
    """Poplar's option maps hold text, but people write `true` and `0.3`."""
    if item_type in TEXT_TYPES and isinstance(value, (bool, int, float)):
        return str(value).lower()
    return value


def enum_member(enum: str, value: Any) -> str:
    """The member of a PopART enum that `value` is: by name, by number, or as PopART's own object."""
    members = spec.popart_api()["enums"][enum]
    spellings = {str(number): name for name, number in reversed(list(members.items()))}
    spellings.update({key.lower(): name for name in members for key in (name, f"{enum}.{name}")})
    if "Off" in members:  # YAML reads a bare Off or On as a boolean
        spellings.update({"false": "Off", **({"true": "On"} if "On" in members else {})})
    text = f"{type(value).__name__}.{value.name}" if hasattr(value, "name") else str(value)
    choices = ", ".join(f"{name} ({number})" for name, number in members.items())
    _require(text.lower() in spellings, f"one of {choices}", value)
    return spellings[text.lower()]


def _require(condition: bool, expected: str, value: Any) -> None:
    if not condition:
        raise ValueError(f"expected {expected}, got {shown(value)}")
