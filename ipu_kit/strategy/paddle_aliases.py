"""Paddle's names for PopART's session options: their fields, and the PopART values that they stand for."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Dict, List, Optional, Union

from pydantic import BeforeValidator, Field
from typing_extensions import Annotated

from ipu_kit import spec
from ipu_kit.config.validation import check_entries, shown
from ipu_kit.errors import near_matches
from ipu_kit.strategy import popart_types

# These are options in their own right, declared in `options.py`.
_OWN_OPTIONS = (
    "accumulation_factor",
    "auto_recomputation",
    "cache_path",
    "compilation_progress_logger",
    "enable_floating_point_checks",
    "enable_pipelining",
    "enable_stochastic_rounding",
    "replicated_graph_count",
)
_OTHERS = {name: entry for name, entry in spec.paddle_options().items() if name not in _OWN_OPTIONS}
ALIASES = {name: entry for name, entry in _OTHERS.items() if entry["in_popart_python"]}

REFUSED_NAMES = {
    **{
        name: f"PopART has {entry['popart']} in C++ only, so it cannot be set from Python"
        for name, entry in _OTHERS.items()
        if name not in ALIASES
    },
    "enable_distribution": "start the job under poprun, which is detected",
    "is_dynamic": "every model is traced once, so leave it out",
    "lr": "give the learning rate to the optimizer",
    "need_avg_shard": "use auto_split, which balances work and memory",
    "onnx_dump_path": "save session.onnx_model, or run `ipu-kit export`",
    "runtime_options.enable_eval": "build a second session, without an optimizer",
    "scaled_optimizer_state": "optimizer state is always kept free of the loss scale",
    "weight_decay_mode": "the optimizer decides, as in torch: adam adds an L2 term and adamw decays",
}

# Paddle's key: PopART's path below the location settings, and its values for 0 and for 1.
_LOCATION_SWITCHES = {
    "on_chip": ("location.storage", "TensorStorage.OffChip", "TensorStorage.OnChip"),
    "use_replicated_tensor_sharding": (
        "location.replicatedTensorSharding",
        "ReplicatedTensorSharding.Off",
        "ReplicatedTensorSharding.On",
    ),
    "use_io_tiles_to_load": ("location.loadTileSet", "TileSet.Compute", "TileSet.IO"),
    "use_io_tiles_to_store": ("location.storageTileSet", "TileSet.Compute", "TileSet.IO"),
}
_LOCATION_SIZES = {
    "min_elements_for_off_chip": "minElementsForOffChip",
    "min_elements_for_replicated_tensor_sharding": "minElementsForReplicatedTensorSharding",
}
_SHARDING_DOMAINS = {
    f"sharding_domain_with_{kind.lower()}": f"CommGroupType.{kind}"
    for kind in ("All", "Consecutive", "Orthogonal")
}
_PYTHON_TYPES = {
    "bool": bool,
    "dict": Dict[Any, Any],
    "enum": Union[int, str],
    "float": float,
    "int": int,
    "list": List[Any],
    "str": str,
}


def popart_values(name: str, value: Any) -> dict[str, Any]:
    """The SessionOptions paths and values that one alias stands for. Raises ValueError."""
    path = ALIASES[name]["popart"]
    if path in popart_types.leaves():
        return {path: popart_types.checked_value(popart_types.leaves()[path]["type"], value)}
    if not isinstance(value, dict):
        raise ValueError(f"expected a mapping, got {shown(value)}")
    members = _location(value) if name.startswith("location_") else _outer_fragment(value)
    return {f"{path}.{member}": item for member, item in members.items()}


def _location(settings: Mapping[Any, Any]) -> dict[str, Any]:
    entries = check_entries(settings.items(), _location_entry)
    if len(_SHARDING_DOMAINS.keys() & settings.keys()) > 1:
        raise ValueError("give only one sharding_domain_with_* key")
    return {path: value for entry in entries.values() for path, value in entry.items()}


def _location_entry(key: Any, value: Any) -> dict[str, Any]:
    if key in _LOCATION_SWITCHES:
        path, off, on = _LOCATION_SWITCHES[key]
        if value not in (0, 1):
            raise ValueError(f"expected true, false, 1 or 0, got {shown(value)}")
        return {path: on if value else off}
    if key in _LOCATION_SIZES:
        return {_LOCATION_SIZES[key]: popart_types.checked_value("int", value)}
    if key in _SHARDING_DOMAINS:
        return {
            "location.shardingDomain.type": _SHARDING_DOMAINS[key],
            "location.shardingDomain.replicaGroupSize": popart_types.checked_value("unsigned", value),
        }
    known = [*_LOCATION_SWITCHES, *_LOCATION_SIZES, *_SHARDING_DOMAINS]
    raise ValueError(f"unknown key.{near_matches(key, known) or ' The keys are ' + ', '.join(known)}")


def _outer_fragment(settings: Mapping[Any, Any]) -> dict[str, Any]:
    if len(settings) != 1:
        raise ValueError("expected one entry, {schedule: [excluded IPUs]}, such as {3: [0]}")
    ((schedule, excluded),) = settings.items()
    return {
        "schedule": popart_types.checked_value("AccumulateOuterFragmentSchedule", schedule),
        "excludedVirtualGraphs": popart_types.checked_value("std::vector<int>", excluded),
    }


def _checked(name: str, value: Any) -> Any:
    if value is None or value == {}:
        return None
    values = popart_values(name, value)
    if ALIASES[name]["type"] == "enum" and type(value) not in (int, str):
        return values[ALIASES[name]["popart"]]
    return value


def alias_fields() -> dict[str, Any]:
    """Arguments for pydantic's `create_model`. A value is kept as it was given, as Paddle keeps it."""
    fields = {}
    for name, entry in ALIASES.items():
        type_: Any = Optional[_PYTHON_TYPES[entry["type"]]]
        checked = Annotated[type_, BeforeValidator(partial(_checked, name))]
        fields[name] = (checked, Field(None, description=f"PopART's SessionOptions.{entry['popart']}."))
    return fields


def flatten_groups(options: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `{outer: {inner: value}}` into `{"outer.inner": value}` where Paddle has such names."""
    groups = {name.partition(".")[0] for name in (*ALIASES, *REFUSED_NAMES) if "." in name}
    flat = {}
    for key, value in options.items():
        if key in groups and isinstance(value, dict):
            flat.update({f"{key}.{inner}": item for inner, item in value.items()})
        else:
            flat[key] = value
    return flat


def as_paddle_value(value: Any) -> Any:
    """A PopART value with its enums as integers, which is how Paddle reports them."""
    if isinstance(value, list):
        return [as_paddle_value(item) for item in value]
    enum, _, member = str(value).partition(".")
    return spec.popart_api()["enums"].get(enum, {}).get(member, value)
