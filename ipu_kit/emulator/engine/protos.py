"""Reading ONNX protos into the engine's own types."""

from __future__ import annotations

import math
from typing import Any, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ipu_kit.emulator.engine.model import Node, TensorType
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception
from ipu_kit.emulator.model_files import value_of
from ipu_kit.spec import GRAPHCORE_DOMAIN, ONNX_DOMAIN

_DEFAULT_OPSETS = {ONNX_DOMAIN: 10, GRAPHCORE_DOMAIN: 1}
_SHORT_STRING = 15  # bytes that a C++ string has room for, whatever its length
_DTYPES = {
    int(helper.np_dtype_to_tensor_dtype(np.dtype(name))): np.dtype(name)
    for name in ["bool", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
}


def read_dtype(code: int) -> np.dtype:
    if code in _DTYPES:
        return _DTYPES[code]
    name = onnx.TensorProto.DataType.Name(code) if code in onnx.TensorProto.DataType.values() else str(code)
    if name.startswith("FLOAT8"):
        raise NotEmulatedError(f"The type {name}")
    raise popart_exception(f"The type {name} does not run on an IPU. Use FLOAT, FLOAT16 or a 32-bit integer.")


def read_tensor(proto: onnx.TensorProto) -> np.ndarray:
    read_dtype(proto.data_type)
    return value_of(proto)


def read_input_type(proto: onnx.ValueInfoProto) -> TensorType:
    declared = proto.type.tensor_type
    dims = declared.shape.dim
    if not declared.HasField("shape") or any(
        not dim.HasField("dim_value") or dim.dim_value < 0 for dim in dims
    ):
        raise popart_exception(
            f"The input '{proto.name}' has no static shape. Give it one in the model, or in an InputShapeInfo."
        )
    return TensorType(read_dtype(declared.elem_type), tuple(dim.dim_value for dim in dims))


def read_opsets(opsets: Mapping[str, int]) -> dict[str, int]:
    return {**_DEFAULT_OPSETS, **{domain or ONNX_DOMAIN: version for domain, version in opsets.items()}}


def read_node(proto: onnx.NodeProto, opsets: Mapping[str, int], index: int = 0) -> Node:
    domain = proto.domain or ONNX_DOMAIN
    if (
        proto.op_type == "Constant"
        and proto.attribute
        and proto.attribute[0].t.data_type == onnx.TensorProto.BOOL
    ):
        proto = helper.make_node("Constant", [], proto.output, proto.name, value=_bools(proto))
    attributes = {each.name: _plain(helper.get_attribute_value(each)) for each in proto.attribute}
    inputs, outputs = tuple(proto.input), tuple(proto.output)
    return Node(proto.op_type, domain, opsets.get(domain, 1), proto.name, inputs, outputs, attributes, index)


def _bools(node: onnx.NodeProto) -> onnx.TensorProto:
    """PopART takes a byte for each element from the front, whichever field holds them, but first copies four."""
    tensor = node.attribute[0].t
    data, size = tensor.raw_data or np.array(tensor.int32_data, "<i4").tobytes(), math.prod(tensor.dims)
    if 4 * size > max(len(data), _SHORT_STRING):
        raise popart_exception(
            f"PopART would read past the end of the bool Constant '{node.output[0]}'. Store it as uint8 and cast it."
        )
    return numpy_helper.from_array(
        np.frombuffer(data, np.uint8, size).astype(bool).reshape(tuple(tensor.dims))
    )


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if isinstance(value, onnx.TensorProto):
        return read_tensor(value)
    return [_plain(each) for each in value] if isinstance(value, list) else value
