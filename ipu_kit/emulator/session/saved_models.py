"""Moving a session's variables to and from ONNX models."""

from __future__ import annotations

import os
import shutil

import numpy as np
import onnx
from onnx import numpy_helper

from ipu_kit.emulator import model_files
from ipu_kit.emulator.exceptions import popart_exception, popart_runtime_error
from ipu_kit.emulator.session.blueprint import Blueprint


def save(blueprint: Blueprint, path: str) -> None:
    """Write the downloaded weights and optimizer state, and make them the copy to upload."""
    model, variables = onnx.ModelProto.FromString(blueprint.skeleton), blueprint.variables
    for name, variable in sorted(variables.by_name.items()):
        if variable.role == "state" and variable.streamed and name not in blueprint.initializers:
            model.graph.initializer.add(name=name)
    for tensor in model.graph.initializer:
        if tensor.name in variables.by_name:
            value = variables.by_name[tensor.name].value = variables.downloaded_per_group(tensor.name)
            _store(blueprint, tensor, value)
        elif tensor.name in blueprint.external:
            _store(blueprint, tensor, numpy_helper.to_array(tensor))
    model_files.write_model(model, path)
    # PopART reads the file back through resetHostWeights, which knows no initializer that it dropped.
    if blueprint.graph.training or not blueprint.options.constantWeights:
        used = {name for node in model.graph.node for name in node.input}
        for name in sorted(blueprint.initializers - used - blueprint.types.keys()):
            raise popart_runtime_error(f"'{path}' is written, but nothing uses its initializer '{name}'.")


def _store(blueprint: Blueprint, tensor: onnx.TensorProto, value: np.ndarray) -> None:
    """An external tensor is overwritten where it is. Its optimizer state goes to the end of the same file."""
    name, external = tensor.name, blueprint.external
    owner = name if name in external else blueprint.variables.by_name[name].owner
    if owner not in external:
        model_files.store(tensor, value, raw=name in blueprint.raw_initializers)
        return
    offset = external[name].offset if name in external else None
    external[name] = model_files.write_external(external[owner].path, offset, value)
    model_files.declare(tensor, value)
    model_files.point_at(tensor, external[name])


def reset(blueprint: Blueprint, source: str | bytes, ignore_unknown: bool) -> None:
    model = model_files.read_model(source)
    model_files.inline_external_data(model)
    grouped = any(entry.key == "__replicationFactor" for entry in model.metadata_props)
    values: dict[str, np.ndarray] = {}
    for tensor in model.graph.initializer:
        variable = blueprint.variables.by_name.get(tensor.name)
        if variable is None:
            if not ignore_unknown:
                raise popart_runtime_error(
                    f"The model's initializer '{tensor.name}' is not a variable of this session."
                )
            continue
        value = values[tensor.name] = numpy_helper.to_array(tensor)
        if (value.dtype, value.shape) != (variable.type.dtype, variable.host_shape):
            raise popart_runtime_error(
                f"'{tensor.name}' is {variable.type.dtype} of shape {variable.host_shape} in this session, but "
                f"{value.dtype} of shape {value.shape} in the model."
            )
        if len(variable.groups) > 1 and not grouped:
            raise popart_runtime_error(
                f"'{tensor.name}' has replica groups, so the model needs embedReplicationFactor."
            )
    for name, value in values.items():
        blueprint.variables.by_name[name].value = value


def relocate(blueprint: Blueprint, source: str, target: str) -> None:
    """Keep the external tensors of the file `source` in a copy of it from now on."""
    moved = {name: extent for name, extent in blueprint.external.items() if extent.path == source}
    if not moved or not os.path.isfile(source):
        raise popart_runtime_error(f"The model has no external data in a file '{source}'.")
    if os.path.exists(target):
        raise popart_runtime_error(f"'{target}' exists already.")
    try:
        shutil.copyfile(source, target)
    except OSError as error:
        raise popart_exception(f"Cannot write '{target}': {error.strerror}.") from None
    blueprint.external.update({name: extent._replace(path=target) for name, extent in moved.items()})
