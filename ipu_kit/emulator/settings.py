"""SessionOptions and the settings classes inside it, made from the API table."""

from __future__ import annotations

import copy
import os
from typing import Any, Callable, ClassVar

from ipu_kit import spec
from ipu_kit.emulator.bindings import bind_constructor, bound, convert, default_value

# Constructor arguments that are not named after the field that they set.
_FIELD_OF_ARGUMENT = {"optimizerSchedule": "schedule"}


class _WriteThroughDict(dict):
    """Item assignment reaches the option. As in PopART, `update` and `del` do not."""

    def __init__(self, items: dict[str, Any], store: Callable[[Any], None]) -> None:
        super().__init__(items)
        self._store = store

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._store(self)


class Settings:
    """A record of typed fields that takes no others."""

    __slots__ = ("_values",)
    _fields: ClassVar[dict[str, dict[str, Any]]]
    _values: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._values = {
            name: set(default_value(field["default"]))
            if field["type"].startswith("std::set")
            else default_value(field["default"])
            for name, field in self._fields.items()
            if "alias_of" not in field
        }
        for name, value in bind_constructor(type(self).__name__, args, kwargs).items():
            if name == "storage" and "location" in self._fields:
                name, value = "location", SETTINGS["TensorLocation"](value)
            setattr(self, _FIELD_OF_ARGUMENT.get(name, name), value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._values})"


def _field_property(name: str, field: dict[str, Any]) -> property:
    key = field.get("alias_of", name)

    def store(self: Settings, value: Any) -> None:
        try:
            self._values[key] = convert(value, field["type"])
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}.{name}: {error}") from None

    def load(self: Settings) -> Any:
        value = self._values[key]
        if key == f"_{name}":
            return _WriteThroughDict(value, lambda items: store(self, items))
        return copy.copy(value) if isinstance(value, (list, set, dict)) else value

    return property(load, store)


def _make(name: str, fields: dict[str, dict[str, Any]], **methods: Any) -> Any:
    typed = {key: field for key, field in fields.items() if "type" in field}
    members = {key: _field_property(key, field) for key, field in typed.items()}
    return bound(name)(
        type(
            name,
            (Settings,),
            {"__module__": __name__, "__slots__": (), "_fields": typed, **members, **methods},
        )
    )


def _init_options(self: Any) -> None:
    Settings.__init__(self)
    cache_path = os.environ.get("POPXL_CACHE_DIR", os.environ.get("POPART_CACHE_DIR"))
    if cache_path is not None:
        self.enableEngineCaching, self.cachePath = True, cache_path


def _enable_explicit_ir(self: Any, enable: bool, /) -> None:
    self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable


def _global_replication_factor(self: Any) -> int:
    if self.enableDistributedReplicatedGraphs:
        return self.globalReplicationFactor
    return self.replicatedGraphCount if self.enableReplicatedGraphs else 1


SETTINGS: dict[str, Any] = {
    name: _make(name, spec.popart_api()["classes"][name]["properties"])
    for name in (
        "AccumulateOuterFragmentSettings",
        "AutodiffSettings",
        "AutomaticLossScalingSettings",
        "BatchSerializationSettings",
        "CommGroup",
        "ExecutionPhaseSettings",
        "ExperimentalSettings",
        "ReplicatedCollectivesSettings",
        "TensorLocation",
        "TensorLocationSettings",
    )
}
CommGroup: Any = SETTINGS["CommGroup"]
SessionOptions: Any = _make(
    "SessionOptions",
    spec.popart_api()["session_options"],
    __init__=_init_options,
    enableExplicitIR=_enable_explicit_ir,
    getGlobalReplicationFactor=_global_replication_factor,
)
