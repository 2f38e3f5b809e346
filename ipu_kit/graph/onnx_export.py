"""Writes a lowered `Graph` as the ONNX model that PopART is given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper
from onnx import helper as onnx_helper

from ipu_kit import spec
from ipu_kit.errors import ModelError
from ipu_kit.graph.dtypes import BOOL, to_code
from ipu_kit.graph.ir import Graph, Node

IR_VERSION = 6
# Protobuf stops at 2 GiB. The rest is room for the nodes.
INLINE_LIMIT = 2**31 - 2**26
EXTERNAL_FILE = "weights.bin"
# On a custom operator's node: the version of its domain. It goes into the model's imports.
DOMAIN_VERSION = "__domain_version"


def to_onnx(
    graph: Graph,
    *,
    external_data_dir: Path | None = None,
    virtual_graphs: bool = False,
    pipeline_stages: bool = False,
    with_weights: bool = True,
) -> ModelProto:
    """The graph at opset 11. Equal graphs give equal bytes.

    Weights go to a file in `external_data_dir` only if they are too large for one protobuf. Without
    `with_weights`, initializers have a name, a type and a shape but no values.
    """
    model = ModelProto(ir_version=IR_VERSION, producer_name="ipu_kit")
    model.graph.name = "main"
    for domain, version in _opsets(graph).items():
        model.opset_import.add(domain=domain, version=version)
    _write_nodes(graph, model.graph, virtual_graphs, pipeline_stages)
    for ports, infos in ((graph.inputs, model.graph.input), (graph.outputs, model.graph.output)):
        for name in dict.fromkeys(port.tensor for port in ports):
            type_ = graph.types[name]
            infos.append(onnx_helper.make_tensor_value_info(name, to_code(type_.dtype), type_.shape))
    for name in graph.weights:
        type_ = graph.types[name]
        model.graph.initializer.add(name=name, data_type=to_code(type_.dtype), dims=type_.shape)
    if with_weights and needs_external_data(graph):
        _write_external(graph, model.graph.initializer, external_data_dir)
    elif with_weights:
        for tensor in model.graph.initializer:
            tensor.raw_data = _weight_value(graph, tensor.name).tobytes()
    return model


def needs_external_data(graph: Graph) -> bool:
    return sum(graph.types[name].nbytes for name in (*graph.weights, *graph.constants)) > INLINE_LIMIT


def make_attributes(attrs: Mapping[str, Any]) -> list[AttributeProto]:
    return [_attribute(name, attrs[name]) for name in sorted(attrs) if name != DOMAIN_VERSION]


def _attribute(name: str, value: Any) -> AttributeProto:
    if isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    elif isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, (list, tuple)) and not value:
        return AttributeProto(name=name, type=AttributeProto.INTS)
    return onnx_helper.make_attribute(name, value)


def _opsets(graph: Graph) -> dict[str, int]:
    domains = {node.domain: node.attrs.get(DOMAIN_VERSION, 1) for node in graph.nodes if node.domain}
    return {"": spec.NEWEST_OPSET, spec.GRAPHCORE_DOMAIN: 1, **domains}


def _write_nodes(graph: Graph, body: GraphProto, virtual_graphs: bool, pipeline_stages: bool) -> None:
    """Each constant stands just before its first reader, and shares its scope and placement."""
    unwritten = dict(graph.constants)
    uses: dict[str, int] = {}

    def write(node: Node, op: str, domain: str, attrs: Mapping[str, Any]) -> NodeProto:
        name = "/".join([*node.scope.path, op])
        uses[name] = uses.get(name, -1) + 1
        proto = body.node.add(op_type=op, name=f"{name}_{uses[name]}" if uses[name] else name)
        if domain:
            proto.domain = domain
        placement = {"__ipu_number": node.placement.ipu} if virtual_graphs else {}
        if pipeline_stages and node.placement.stage is not None:
            placement["__pipeline_stage"] = node.placement.stage
        proto.attribute.extend(make_attributes({**attrs, **placement}))
        return proto

    def write_constants(reader: Node) -> None:
        for name in reader.inputs:
            if name in unwritten:
                value = np.asarray(unwritten.pop(name), graph.types[name].dtype)
                if value.dtype != BOOL:
                    write(reader, "Constant", "", {"value": value}).output.append(name)
                    continue
                # PopART reads a bool constant four bytes to an element, so past its end. It folds this Cast.
                write(reader, "Constant", "", {"value": value.astype(np.uint8)}).output.append(
                    f"{name}@bytes"
                )
                cast = write(reader, "Cast", "", {"to": to_code(BOOL)})
                cast.input.append(f"{name}@bytes")
                cast.output.append(name)

    for node in graph.nodes:
        write_constants(node)
        proto = write(node, node.op, node.domain, node.attrs)
        proto.input.extend(node.inputs)
        proto.output.extend(node.outputs)
    write_constants(Node("", tuple(port.tensor for port in graph.outputs), ()))


def _weight_value(graph: Graph, name: str) -> np.ndarray:
    value = graph.weights[name].value
    if value is None:
        raise ModelError(
            f"The weight {name!r} has no values, because the model is on the meta device. "
            "Fix: load its weights; only `check` and `plan` work without them."
        )
    return value.astype(graph.types[name].dtype, copy=False)


def _write_external(graph: Graph, tensors: Iterable[TensorProto], folder: Path | None) -> None:
    if folder is None:
        raise ModelError("The weights exceed ONNX's limit of 2 GB. Fix: give a folder for external data.")
    # PopART resolves the location against the working directory, and demands a positive length.
    path = Path(folder).resolve() / EXTERNAL_FILE
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for tensor in tensors:
                value = _weight_value(graph, tensor.name)
                if not value.size:
                    continue
                tensor.data_location = TensorProto.EXTERNAL
                for key, entry in (("location", path), ("offset", file.tell()), ("length", value.nbytes)):
                    tensor.external_data.add(key=key, value=str(entry))
                file.write(np.ascontiguousarray(value).data)
    except OSError as error:
        raise ModelError(f"Cannot write the weights to {path}: {error.strerror}.") from error
