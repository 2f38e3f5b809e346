"""PopTorch's errors, and the checks of its native option parser, all driven by the API table."""

import json
from pathlib import Path

API = json.loads((Path(__file__).parents[2] / "data" / "poptorch-api.json").read_text(encoding="utf-8"))
_KEYS = API["backend_option_keys"]
_KINDS = {bool: "bool", float: "double", int: "uint64", str: "string", (dict, list, set, tuple): "container"}
_LOCATION_KEYS = {
    "minElementsForOffChip",
    "minElementsForReplicatedTensorSharding",
    "onChip",
    "useIOTilesToLoad",
    "useIOTilesToStore",
    "useReplicatedTensorSharding",
}


class Error(Exception):
    def __init__(self, message, type="poptorch_cpp_error"):
        super().__init__(message)
        self.type = type


class RecoverableError(Error):
    pass


class UnrecoverableError(Error):
    pass


def parse_options(values):
    """Raise for the result of `Options.toDict()` where the parser would."""
    for key, value in values.items():
        if not _is_taken(key, value, values):
            raise Error(f"The parser has no setter for {key} = {value!r}.")


def _is_taken(key, value, values):
    if key in _KEYS["handled_by_parser"]["keys"]:
        return _is_taken_specially(key, value, values)
    kind = next((name for types, name in _KINDS.items() if isinstance(value, types)), None)
    if kind == "container":
        items = [*value, *value.values()] if isinstance(value, dict) else value
        if not items or not all(isinstance(item, str) for item in items):
            return not items  # An empty one reaches no setter.
    return kind is not None and kind == _KEYS["types"].get(key) and (kind != "uint64" or 0 <= value < 2**64)


def _is_taken_specially(key, value, values):
    if key == "available_memory_proportion":
        return all(type(ipu) is int and type(share) is float for ipu, share in value.items())
    if key == "patterns":
        return "patterns_level" in values and all(type(enabled) is bool for enabled in value.values())
    if key.startswith("location_"):
        return all(name in _LOCATION_KEYS and type(item) is int and item >= 0 for name, item in value.items())
    return key != "compilation_progress_bar_fn" or callable(value)
