"""Reading and writing ONNX models by PopART's rules, external data included."""

from __future__ import annotations

import math
import os
from typing import Iterable, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception

_NEWEST_IR_VERSION = 6  # of ONNX 1.6, whose checker PopART runs
_FLOAT_DATA_TAG = bytes([onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2])
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data")


class Extent(NamedTuple):
    """Where a tensor's bytes are. A relative path starts from the working directory, not from the model."""

    path: str
    offset: int
    length: int


def read_model(source: str | bytes) -> onnx.ModelProto:
    return unpack_halves(parse_model(source))


def parse_model(source: str | bytes) -> onnx.ModelProto:
    """Load a file if `source` names one, and otherwise parse `source` itself."""
    if not isinstance(source, (str, bytes)):
        raise TypeError(f"expected a file name or a serialised model, got {type(source).__name__}")
    data = os.fsencode(source)
    if len(data) < 4096 and os.path.isfile(data):
        with open(data, "rb") as file:
            data = file.read()
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph"):
        raise popart_exception(f"{source[:80]!r} is neither the name of an ONNX file nor a serialised model.")
    return model


def unpack_halves(model: onnx.ModelProto) -> onnx.ModelProto:
    """PopART keeps two float16 values in each element of `int32_data`, against ONNX's one. Make them raw bytes."""
    attributes = (attribute.t for node in model.graph.node for attribute in node.attribute)
    for tensor in (*model.graph.initializer, *attributes):
        if tensor.data_type == onnx.TensorProto.FLOAT16 and tensor.int32_data:
            size = math.prod(tensor.dims)
            if len(tensor.int32_data) != (size + 1) // 2:
                raise NotEmulatedError(
                    f"Misreading '{tensor.name}', a float16 tensor that is not in raw_data,"
                )
            tensor.raw_data = np.array(tensor.int32_data, "<i4").tobytes()[: 2 * size]
            tensor.ClearField("int32_data")
    return model


def read_checked_model(source: str | bytes) -> onnx.ModelProto:
    model = read_model(source)
    if model.ir_version > _NEWEST_IR_VERSION:
        raise RuntimeError(f"PopART reads IR versions up to {_NEWEST_IR_VERSION}, not {model.ir_version}.")
    try:
        # Later checkers have their own rules for the location of external data.
        if not [extent for extent in map(extent_of, model.graph.initializer) if extent]:
            onnx.checker.check_model(model)
    except (onnx.checker.ValidationError, popart_exception) as error:
        raise RuntimeError(str(error)) from None
    return model


def write_model(model: onnx.ModelProto, path: str) -> None:
    if not isinstance(path, (str, bytes)):
        raise TypeError(f"expected a file name as a str, got {type(path).__name__}")
    try:
        with open(path, "wb") as file:
            file.write(model.SerializeToString())
    except OSError as error:
        raise popart_exception(f"Cannot write the model to '{path}': {error.strerror}.") from None


def extent_of(tensor: onnx.TensorProto) -> Extent | None:
    """Where an external tensor is stored, or None for a tensor that is inside the model."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    extent = Extent(entries.get("location", ""), int(entries.get("offset", 0)), int(entries.get("length", 0)))
    if not os.path.isfile(extent.path):
        raise popart_exception(
            f"The data of '{tensor.name}' is in '{extent.path}', which is not in {os.getcwd()}."
        )
    if extent.length <= 0 or extent.offset < 0:
        raise popart_exception(
            f"The external tensor '{tensor.name}' needs a positive length and a valid offset."
        )
    return extent


def external_extents(model: onnx.ModelProto) -> dict[str, Extent]:
    return {tensor.name: extent for tensor in model.graph.initializer if (extent := extent_of(tensor))}


def value_of(tensor: onnx.TensorProto) -> np.ndarray:
    """External data goes straight into the array, since a protobuf would hold a second copy."""
    extent = extent_of(tensor)
    if extent is None:
        return numpy_helper.to_array(tensor)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return _read_extent(tensor.name, extent).view(dtype).reshape(tuple(tensor.dims))


def inline_external_data(model: onnx.ModelProto) -> None:
    for tensor in model.graph.initializer:
        if extent := extent_of(tensor):
            drop_data(tensor)
            tensor.raw_data = _read_extent(tensor.name, extent).tobytes()


def _read_extent(name: str, extent: Extent) -> np.ndarray:
    if extent.offset + extent.length > os.path.getsize(extent.path):
        raise popart_exception(f"'{extent.path}' ends before the data of '{name}' does.")
    return np.fromfile(extent.path, np.uint8, extent.length, offset=extent.offset)


def drop_data(tensor: onnx.TensorProto) -> None:
    for field in (*_DATA_FIELDS, "external_data", "data_location"):
        tensor.ClearField(field)


def declare(tensor: onnx.TensorProto, value: np.ndarray) -> None:
    tensor.data_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    tensor.dims[:] = value.shape


def store(tensor: onnx.TensorProto, value: np.ndarray, raw: bool = False) -> None:
    """Fill in a tensor that has no data. Unless `raw`, floats go in the fields where PopART puts them."""
    declare(tensor, value)
    data = value.tobytes()
    if raw or value.dtype.kind != "f":
        tensor.raw_data = data
    elif value.dtype == np.float16:
        tensor.int32_data.extend(np.frombuffer(data + bytes(len(data) % 4), "<i4").tolist())
    else:
        # Packed floats have the wire format of raw bytes. Changing the field's tag is far faster than a list.
        tensor.MergeFromString(_FLOAT_DATA_TAG + onnx.TensorProto(raw_data=data).SerializeToString()[1:])


def point_at(tensor: onnx.TensorProto, extent: Extent) -> None:
    drop_data(tensor)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in zip(("location", "offset", "length"), extent):
        tensor.external_data.add(key=key, value=str(value))


def write_external(path: str, offset: int | None, value: np.ndarray) -> Extent:
    """Overwrite part of a data file or, without an offset, add to its end."""
    try:
        with open(path, "r+b") as file:
            start = file.seek(0, os.SEEK_END) if offset is None else file.seek(offset)
            return Extent(path, start, file.write(value.tobytes()))
    except OSError as error:
        raise popart_exception(f"Cannot update '{path}' from {os.getcwd()}: {error.strerror}.") from None


def save_externally(model: onnx.ModelProto, names: Iterable[str], path: str) -> None:
    """Move the data of some initializers to a new file."""
    initializers = {tensor.name: tensor for tensor in unpack_halves(model).graph.initializer}
    tensors = []
    for name in names:
        if name not in initializers:
            raise popart_exception(f"'{name}' is not an initializer.")
        if extent_of(initializers[name]) or 0 in initializers[name].dims:
            raise popart_exception(f"'{name}' has no data inside the model to save.")
        tensors.append(initializers[name])
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise popart_exception(f"Cannot write '{path}', as its folder does not exist.")
    with open(path, "wb") as file:
        for tensor in tensors:
            offset = file.tell()
            point_at(tensor, Extent(path, offset, file.write(numpy_helper.to_array(tensor).tobytes())))


def tensor_settings(model: onnx.ModelProto, key: str) -> dict[str, int]:
    """The per-tensor setting `key`, which the Builder keeps in the model's metadata as `key/tensor`."""
    prefix = f"{key}/"
    return {
        entry.key[len(prefix) :]: int(entry.value)
        for entry in model.metadata_props
        if entry.key.startswith(prefix)
    }
