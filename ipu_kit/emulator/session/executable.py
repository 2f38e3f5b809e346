"""Saved executables and the engine cache.

An executable holds what PopART compiles in: constants, the first seed and the optimizer's initial state. The key
covers none of those values, so a hit brings back stale ones, as PopART's does. The file is in safetensors format.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import uuid
from pathlib import Path
from typing import Any, Mapping

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ipu_kit.emulator.devices import is_ipu_target
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.emulator.functions import versionString
from ipu_kit.emulator.session.blueprint import Blueprint
from ipu_kit.emulator.settings import Settings

_FORMAT_VERSION = "1"
_UNKEYED_OPTIONS = {
    "cachePath",
    "enableEngineCaching",
    "compileEngine",
    "logDir",
    "_reportOptions",
    "globalReplicaOffset",
}


def cache_key(blueprint: Blueprint) -> int:
    graph, updater = blueprint.graph, blueprint.updater
    # A new learning rate is no miss, unless it was declared constant.
    description = [
        versionString(),
        [
            (node.domain, node.op, node.opset, node.inputs, node.outputs, node.attributes, node.static_inputs)
            for node in graph.nodes
        ],
        blueprint.types,
        {name: [list(group) for group in each.groups] for name, each in blueprint.variables.by_name.items()},
        (
            graph.loss,
            graph.options.disabled_patterns,
            blueprint.broadcast,
            blueprint.data_flow,
            blueprint.device._target,
        ),
        updater and updater.compiled,
        {name: value for name, value in blueprint.options._values.items() if name not in _UNKEYED_OPTIONS},
    ]
    return int.from_bytes(hashlib.sha256(repr(_canonical(description)).encode()).digest()[:8], "big")


def _canonical(value: Any) -> Any:
    """A form whose `repr` is complete, and the same in every process."""
    if isinstance(value, Settings):
        value = value._values
    if isinstance(value, dict):
        return sorted((str(key), _canonical(item)) for key, item in value.items())
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    if isinstance(value, (list, tuple)):
        return [_canonical(item) for item in value]
    return (value.dtype.name, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


def cache_entry(blueprint: Blueprint) -> Path | None:
    """Where this session's cache entry is or will be, if it uses the cache."""
    options = blueprint.options
    if options.enableEngineCaching and options.cachePath and is_ipu_target(blueprint.device):
        return Path(options.cachePath) / f"{cache_key(blueprint)}.popef"
    return None


def write(path: Path, blueprint: Blueprint, seed: int) -> None:
    tensors = {name: np.ascontiguousarray(value) for name, value in blueprint.graph.constants.items()}
    if blueprint.options.enableVariablesCaching:
        for name, variable in blueprint.variables.by_name.items():
            if name not in blueprint.initializers and variable.value.any():
                tensors[name] = np.ascontiguousarray(variable.value)
    header = {"format_version": _FORMAT_VERSION, "key": str(cache_key(blueprint)), "seed": str(seed)}
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(save(tensors, {**header, "digest": _digest(header, tensors)}))
        os.replace(partial, path)
    except OSError as error:
        raise popart_exception(f"Cannot write the executable '{path}': {error.strerror}.") from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def load(path: Path, blueprint: Blueprint) -> int:
    """Put an executable's values into `blueprint`, and return its seed."""
    try:
        with safe_open(str(path), "np") as file:
            header = dict(file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise popart_exception(f"Cannot read the executable '{path}': {error}") from None
    if header.pop("digest", "") != _digest(header, tensors) or header["format_version"] != _FORMAT_VERSION:
        raise popart_exception(f"The executable '{path}' is damaged, or comes from another version.")
    if header["key"] != str(cache_key(blueprint)):
        raise popart_exception(f"The executable '{path}' was compiled for another model, device or options.")
    updater = blueprint.updater
    needs_values = updater is not None and (updater.streamed_scalars() or any(updater.state.values()))
    if needs_values and not blueprint.options.enableVariablesCaching:
        raise popart_exception(
            f"The executable '{path}' has no values for the optimizer, as enableVariablesCaching is off."
        )
    constants = {
        name: tensors[name].reshape(value.shape) for name, value in blueprint.graph.constants.items()
    }
    blueprint.graph = dataclasses.replace(blueprint.graph, constants=constants)
    for name, variable in blueprint.variables.by_name.items():
        if name in tensors and name not in blueprint.initializers:
            variable.value = tensors[name].reshape(variable.host_shape)
    return int(header["seed"])


def _digest(header: Mapping[str, str], tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(repr(sorted(header.items())).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].tobytes())
    return digest.hexdigest()
