"""Captures an ONNX model: a file, its bytes, a ModelProto or a PopART Builder."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, NodeProto, ValueInfoProto, external_data_helper

from ipu_kit import spec
from ipu_kit.errors import ModelError, near_matches
from ipu_kit.graph.dtypes import Unsupported, from_code
from ipu_kit.graph.ir import Graph, Node, Scope, TensorType
from ipu_kit.graph.lowering.compile_time import bake
from ipu_kit.graph.onnx_import import from_onnx, initializers, read_attribute, unpack_bools
from ipu_kit.strategy.name_scope import BUILDER_KEY_PREFIX
from ipu_kit.strategy.scope_settings import validate_settings

# ONNX does not say which initializers are parameters. Those at these inputs are not.
_BUFFER_INPUTS = {
    "BatchNormalization": (3, 4),
    "DequantizeLinear": (1,),
    "QuantizeLinear": (1,),
    "RotaryEmbedding": (1, 2),
}
# Beyond those that PopART itself needs at compile time.
_SETTING_INPUTS = {"Dropout": (1,), "OneHot": (1, 2), "Range": (0, 1, 2)}


def capture_onnx(
    source: Any,
    inputs: Sequence[np.ndarray] | Mapping[str, np.ndarray] | None,
    *,
    micro_batch_size: int | None,
    training: bool,
) -> Graph:
    """`inputs` is one micro-batch. Without it, the model's own shapes are used."""
    model = _load(source)
    infos = _fed_inputs(model)
    examples = _by_name(inputs, [info.name for info in infos])
    symbols: dict[str, int] = {}
    types = {
        info.name: _input_type(info, examples.get(info.name), micro_batch_size, symbols) for info in infos
    }
    graph = from_onnx(model, types, scope_of=NodeScopes(), training=training)
    graph.nodes = [without_scope_attributes(node) for node in graph.nodes]
    used = (*graph.data_nodes(), *graph.nodes)
    graph.scopes = list(
        dict.fromkeys(link for scope in dict.fromkeys(n.scope for n in used) for link in scope.chain())
    )
    _set_weight_roles(graph)
    return graph


def declared_inputs(source: Any) -> list[ValueInfoProto]:
    """The inputs that a caller has to feed."""
    return _fed_inputs(_parse(source)[0])


def _fed_inputs(model: ModelProto) -> list[ValueInfoProto]:
    stored = {name for name, _ in initializers(model.graph)}
    return [info for info in model.graph.input if info.name not in stored]


def _load(source: Any) -> ModelProto:
    """A model with its external data read and its functions inlined. `source` is left as it is."""
    model, folder, name = _parse(source)
    if not model.graph.output:
        raise ModelError(
            f"{name} has no outputs. Fix: pass an ONNX model; on a Builder, call addOutputTensor."
        )
    external = any(map(external_data_helper.uses_external_data, model.graph.initializer))
    # The Builder names its graphs, unless it is told otherwise.
    built = hasattr(source, "getModelProto") or model.graph.name.startswith("BuilderGraph")
    if model is source and not (external or built or model.functions):
        return model
    if model is source:
        model = ModelProto()
        model.CopyFrom(source)
    if built:
        unpack_bools(model.graph)
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
    except Exception as error:  # The native inliner has no exception type of its own.
        raise ModelError(f"The functions of {name} cannot be inlined: {error}") from error
    try:
        external_data_helper.load_external_data_for_model(model, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        fix = "Keep the data files beside the model file, and pass the model by its path."
        raise ModelError(f"The external data of {name} cannot be read: {error} Fix: {fix}") from error
    return model


def _parse(source: Any) -> tuple[ModelProto, Path, str]:
    """The model, the folder of its external data, and what to call it."""
    folder, name = Path.cwd(), "The model"
    if isinstance(source, ModelProto):
        _refuse_broken_text(source, name)
        return source, folder, name
    if isinstance(source, (str, os.PathLike)):
        folder, name = Path(source).resolve().parent, f"The file {source}"
        try:
            source = Path(source).read_bytes()
        except OSError as error:
            raise ModelError(f"{name} cannot be read: {error.strerror}.") from error
    elif hasattr(source, "getModelProto"):
        source = source.getModelProto()
    if not isinstance(source, (bytes, bytearray, memoryview)):
        kinds = "a torch.nn.Module, an ONNX model (a path, bytes or a ModelProto) or a PopART Builder"
        raise ModelError(f"The model must be {kinds}, not {type(source).__name__}.")
    try:
        model = ModelProto.FromString(bytes(source))
    except DecodeError as error:
        raise ModelError(f"{name} is not an ONNX model, or is cut short.") from error
    _refuse_broken_text(model, name)
    return model, folder, name


def _refuse_broken_text(message: Any, name: str) -> None:
    """protobuf hands out bytes for a string that is not UTF-8."""
    fields = message.DESCRIPTOR.fields  # ListFields would copy the weights.
    for field in (field for field in fields if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE)):
        value = getattr(message, field.name)
        is_single = isinstance(value, (str, bytes, Message))
        if field.name == "doc_string" or (is_single and not message.HasField(field.name)):
            continue
        for item in [value] if is_single else value:
            if isinstance(item, bytes):
                raise ModelError(
                    f"{name} is damaged: the {field.name} {item!r} is not text. Copy or export it again."
                )
            if isinstance(item, Message):
                _refuse_broken_text(item, name)


def _by_name(inputs: Any, names: list[str]) -> Mapping[str, np.ndarray]:
    if inputs is None:
        return {}
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise ModelError(
                f"The model takes {len(names)} inputs, {names}, but the example has {len(inputs)}."
            )
        return dict(zip(names, inputs))
    for name in inputs:
        if name not in names:
            raise ModelError(
                f"The model has no input {name!r}.{near_matches(name, names)} Its inputs are {names}."
            )
    if missing := [name for name in names if name not in inputs]:
        raise ModelError(f"The example lacks the model's inputs {missing}.")
    return inputs


def _input_type(
    info: ValueInfoProto, example: np.ndarray | None, micro_batch_size: int | None, symbols: dict[str, int]
) -> TensorType:
    what, tensor = f"The model's input {info.name!r}", info.type.tensor_type
    if not info.type.HasField("tensor_type"):
        raise ModelError(f"{what} is not a tensor, and only tensors can be sent to an IPU.")
    try:
        dtype = from_code(tensor.elem_type)
    except Unsupported as error:
        raise ModelError(f"{what}: {error}") from None
    # A size, or the name of one that is left open.
    dims = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
        for d in tensor.shape.dim
    ]
    if example is None:
        shape = [micro_batch_size, *dims[1:]] if dims and micro_batch_size else dims
        if not tensor.HasField("shape") or not all(isinstance(size, int) for size in shape):
            fix = "pass example inputs, or set micro_batch_size if only the first axis is open"
            raise ModelError(f"{what} has the open shape {dims}, and an IPU needs a fixed one. Fix: {fix}.")
    else:
        shape = list(np.shape(example))
        given = np.asarray(example).dtype
        if given.kind not in "biuf" or (given.kind == "f" and dtype.kind != "f"):
            raise ModelError(f"{what} is {dtype}, but the example is {given}.")
    if tensor.HasField("shape") and not _fits(dims, shape, symbols):
        fix = "match it, or export the model with that axis open"
        raise ModelError(f"{what} has the shape {dims}, but a micro-batch has {shape}. Fix: {fix}.")
    return TensorType(dtype, tuple(map(int, shape)))


def _fits(dims: Sequence[int | str], shape: Sequence[Any], symbols: dict[str, int]) -> bool:
    sizes = [
        dim if isinstance(dim, int) else size if dim == "?" else symbols.setdefault(dim, size)
        for dim, size in zip(dims, shape)
    ]
    return len(dims) == len(shape) and sizes == list(shape)


def _set_weight_roles(graph: Graph) -> None:
    """Settings such as Resize's scales become constants, and statistics become buffers."""
    streamed = graph.downstream(port.tensor for port in graph.inputs)
    settings: set[str] = set()
    buffers: set[str] = set()
    for node in reversed(graph.nodes):
        fixed = (spec.operator(node.op, node.domain) or {}).get("const_inputs", ())
        settings.update(_inputs_at(node, [*map(int, fixed), *_SETTING_INPUTS.get(node.op, ())]) - streamed)
        buffers.update(_inputs_at(node, _BUFFER_INPUTS.get(node.op, ())) - streamed)
        for names in (settings, buffers):
            if node.op not in ("Shape", "Size") and not names.isdisjoint(node.outputs):
                names.update(node.inputs)
    for name, entry in [item for item in graph.state.items() if not item[1].baked]:
        (tensor,) = entry.layout.tensors
        if tensor in settings or tensor in buffers:
            graph.state[name] = replace(entry, is_parameter=False)
            graph.weights[tensor] = replace(graph.weights[tensor], trainable=False)
        if tensor in settings and entry.value is not None:
            bake(graph, tensor, entry.value)


def _inputs_at(node: Node, positions: Sequence[int]) -> set[str]:
    return {name for position, name in enumerate(node.inputs) if name and position in positions}


_OUTLINE = "__outline"
_PLACEMENT = {"__ipu_number": "ipu", "__pipeline_stage": "stage"}
# torch's dynamo exporter lists here the enclosing modules' paths, and then the node's own name.
_DYNAMO_SCOPES = ".name_scopes"  # the end of the metadata key


class NodeScopes:
    """Gives each node its scope. Nodes with the same path and settings share one."""

    def __init__(self) -> None:
        self._root = Scope()
        self._links: dict[tuple[Scope, str, str], Scope] = {}

    def __call__(self, node: NodeProto) -> Scope:
        attrs = {item.name: read_attribute(item) for item in node.attribute if item.name.startswith("__")}
        stored = {
            _components(key[len(BUILDER_KEY_PREFIX) :]): text for key, text in _outline(attrs, ours=True)
        }
        path = _path(node)
        scope = self._link(self._root, "", stored[()]) if () in stored else self._root
        for depth, name in enumerate(path, 1):
            scope = self._link(scope, name, stored.get(path[:depth], "{}"))
        placement = {setting: attrs[key] for key, setting in _PLACEMENT.items() if key in attrs}
        return self._link(scope, "", json.dumps(placement, default=str)) if placement else scope

    def _link(self, parent: Scope, name: str, settings: str) -> Scope:
        if (parent, name, settings) not in self._links:
            where = ".".join(filter(None, [*parent.path, name])) or "the model"
            try:
                values = dict(json.loads(settings))
            except (TypeError, ValueError):
                raise ModelError(f"The settings stored for {where} are damaged: {settings!r}.") from None
            self._links[parent, name, settings] = Scope(name, parent, validate_settings(values))
        return self._links[parent, name, settings]


def without_scope_attributes(node: Node) -> Node:
    attrs = {key: value for key, value in node.attrs.items() if key != _OUTLINE and key not in _PLACEMENT}
    if others := [text for pair in _outline(node.attrs, ours=False) for text in pair]:
        attrs[_OUTLINE] = others
    return replace(node, attrs=attrs)


def _outline(attrs: Mapping[str, Any], *, ours: bool) -> list[tuple[str, str]]:
    flat = attrs.get(_OUTLINE, ())
    return [
        (key, text) for key, text in zip(flat[::2], flat[1::2]) if key.startswith(BUILDER_KEY_PREFIX) == ours
    ]


def _path(node: NodeProto) -> tuple[str, ...]:
    for entry in node.metadata_props:
        if entry.key.endswith(_DYNAMO_SCOPES) and len(names := re.findall(r"'([^']*)'", entry.value)) > 1:
            return _components(names[-2])
    return _components(node.name.rpartition("/")[0])


def _components(prefix: str) -> tuple[str, ...]:
    path: list[str] = []
    previous: list[str] = []
    for part in filter(None, prefix.split("/")):
        names = [name for name in part.split(".") if name]
        # torch's exporter repeats a container's name in its numbered children: blocks/blocks.2.
        repeats = len(names) > len(previous) and names[: len(previous)] == previous
        path += names[len(previous) :] if repeats else names
        previous = names
    return tuple(path)
