"""Reads an ONNX model into a `Graph`, as it is: lowering comes later."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    numpy_helper,
)
from onnx import helper as onnx_helper

from ipu_kit import spec
from ipu_kit.errors import Problem
from ipu_kit.graph.dtypes import FLOAT32, INT64, Unsupported, dtype_name, from_code
from ipu_kit.graph.ir import Graph, Node, Port, Scope, TensorType, Weight
from ipu_kit.graph.state import StateEntry, Whole

_RESERVED = re.compile("|".join(map(re.escape, spec.reserved_prefixes())))
_CONSTANT_DTYPES: dict[str, np.dtype] = {
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": INT64,
    "value_ints": INT64,
}


def from_onnx(
    model: ModelProto,
    input_types: Mapping[str, TensorType],
    *,
    scope_of: Callable[[NodeProto], Scope],
    training: bool,
) -> Graph:
    """Float initializers become trainable weights; other initializers and Constant nodes become constants.

    `input_types` overrides the types that the model declares. Ports and state entries keep the model's names,
    while tensors are named by `safe_name`.
    """
    graph = Graph(opset=default_opset(model), training=training)
    for name, tensor in initializers(model.graph):
        try:
            _add_initializer(graph, name, tensor)
        except Unsupported as error:
            graph.problems.append(Problem(error.kind, f"Initializer {name!r}: {error.message}", error.fix))
    stored = {name for name, _ in initializers(model.graph)}
    for info in model.graph.input:
        if info.name not in stored:
            _add_input(graph, info.name, info.type, input_types.get(info.name))
    declared = {safe_name(info.name): info.type for info in (*model.graph.value_info, *model.graph.output)}
    for proto in model.graph.node:
        _add_node(graph, proto, scope_of(proto), declared)
    for info in model.graph.output:
        code = info.type.tensor_type.elem_type
        graph.outputs.append(Port(info.name, safe_name(info.name), dtype_name(code) if code else ""))
    return graph


def safe_name(name: str) -> str:
    """`name`, with any string that PopART reserves broken up by a dot."""
    return _RESERVED.sub(lambda match: match.group().replace("_", "._"), name) if "_" in name else name


def default_opset(model: ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in ("", spec.ONNX_DOMAIN)]
    return max(versions, default=spec.NEWEST_OPSET)


def initializers(body: GraphProto) -> Iterator[tuple[str, TensorProto | SparseTensorProto]]:
    yield from ((tensor.name, tensor) for tensor in body.initializer)
    yield from ((tensor.values.name, tensor) for tensor in body.sparse_initializer)


def unpack_bools(body: GraphProto) -> None:
    """In place, for a graph from PopART's Builder. It packs bools at the front of a field with a word for each."""
    attributes = [attribute for node in body.node for attribute in node.attribute]
    for tensor in (*body.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.BOOL and tensor.int32_data:
            tensor.raw_data = np.array(tensor.int32_data, "<i4").tobytes()[: math.prod(tensor.dims)]
            tensor.ClearField("int32_data")
    for attribute in attributes:
        if attribute.HasField("g"):
            unpack_bools(attribute.g)


def to_array(tensor: TensorProto | SparseTensorProto) -> np.ndarray:
    if isinstance(tensor, SparseTensorProto):
        values, indices = to_array(tensor.values), to_array(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = (
            values
        )
        return dense
    from_code(tensor.data_type)
    try:
        size = math.prod(tensor.dims)
        if tensor.data_type == TensorProto.FLOAT16 and 0 < len(tensor.int32_data) == (size + 1) // 2:
            # PopART's Builder packs two halves into each entry, where ONNX has one.
            return np.array(tensor.int32_data, "<i4").view("<f2")[:size].reshape(tuple(tensor.dims))
        if tensor.data_type != TensorProto.BFLOAT16:
            return numpy_helper.to_array(tensor)
        bits = np.frombuffer(tensor.raw_data, "<u2") if tensor.raw_data else np.array(tensor.int32_data)
        return (bits.astype(np.uint32) << 16).view(np.float32).reshape(tuple(tensor.dims))
    except ValueError as error:
        message = f"Its data does not fill its shape {list(tensor.dims)}."
        raise Unsupported(message, "Export the model again.", "capture") from error


def static_type(declared: TypeProto) -> TensorType | None:
    """The declared type, if it is a tensor's and has every dimension."""
    tensor = declared.tensor_type
    if not tensor.elem_type or not tensor.HasField("shape"):
        return None
    if not all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in tensor.shape.dim):
        return None
    return TensorType(from_code(tensor.elem_type), tuple(dim.dim_value for dim in tensor.shape.dim))


def read_node(proto: NodeProto, scope: Scope) -> Node:
    return Node(
        proto.op_type,
        tuple(map(safe_name, proto.input)),
        tuple(map(safe_name, proto.output)),
        {attribute.name: read_attribute(attribute) for attribute in proto.attribute},
        "" if proto.domain == spec.ONNX_DOMAIN else proto.domain,
        scope,
    )


def read_attribute(attribute: AttributeProto) -> Any:
    value = onnx_helper.get_attribute_value(attribute)
    return [_plain(item) for item in value] if isinstance(value, list) else _plain(value)


def constant_value(attrs: Mapping[str, Any]) -> np.ndarray:
    """What a Constant node with these attributes holds."""
    for name, value in attrs.items():
        if name in _CONSTANT_DTYPES:
            return np.array(value, _CONSTANT_DTYPES[name])
        if name in ("value", "sparse_value"):
            return value
    raise Unsupported("Its value is neither a number nor a tensor of numbers.", kind="dtype")


def _plain(value: Any) -> Any:
    if isinstance(value, (TensorProto, SparseTensorProto)):
        return to_array(value)
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value


def _add_initializer(graph: Graph, name: str, proto: TensorProto | SparseTensorProto) -> None:
    tensor, value = safe_name(name), to_array(proto)
    graph.types[tensor] = TensorType.of(value)
    code = proto.data_type if isinstance(proto, TensorProto) else proto.values.data_type
    entry = StateEntry(value, value.shape, dtype_name(code), Whole(tensor))
    if value.dtype.kind == "f":
        graph.weights[tensor] = Weight(value, trainable=True)
        graph.state[name] = entry
    else:
        graph.constants[tensor] = value
        graph.state[name] = replace(entry, is_parameter=False, baked=True)


def _add_input(graph: Graph, name: str, declared: TypeProto, given: TensorType | None) -> None:
    code = declared.tensor_type.elem_type
    try:
        type_ = given or static_type(declared)
        if type_ is None:
            raise Unsupported("It is not a tensor of a fixed shape.", "Pass example inputs.", "capture")
    except Unsupported as error:
        graph.problems.append(Problem(error.kind, f"Input {name!r}: {error.message}", error.fix))
        return
    graph.types[safe_name(name)] = type_
    graph.inputs.append(Port(name, safe_name(name), dtype_name(code) if code else type_.dtype.name))


def _add_node(graph: Graph, proto: NodeProto, scope: Scope, declared: Mapping[str, TypeProto]) -> None:
    try:
        node = read_node(proto, scope)
        if node.op == "Constant" and not node.domain and len(node.outputs) == 1:
            graph.constants[node.outputs[0]] = value = constant_value(node.attrs)
            graph.types[node.outputs[0]] = TensorType.of(value)
            return
        if node.domain:
            # Nothing else can tell the output types of a custom operator.
            types = {name: static_type(declared[name]) for name in node.outputs if name in declared}
            graph.types.update({name: type_ for name, type_ in types.items() if type_})
    except Unsupported as error:
        graph.problems.append(Problem(error.kind, f"{proto.op_type}: {error.message}", error.fix, str(scope)))
        return
    graph.nodes.append(node)
