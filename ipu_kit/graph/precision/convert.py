"""Gives each operator its float type, and puts casts between those that differ."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu_kit.graph.dtypes import to_code
from ipu_kit.graph.ir import Graph, Node, Placement, TensorType
from ipu_kit.graph.precision.values import FLOAT, HALF, LARGEST_HALF, Values, float_inputs
from ipu_kit.graph.precision.widening import BOUNDS, HALF_MASK, is_saturated_test, needing_fp32
from ipu_kit.graph.precision.zero_rows import bound_gradients, norms_of_zero_rows
from ipu_kit.graph.scope_settings import LOSS_SCOPE

# A torch model is captured in fp32. This attribute, "fp16" or "fp32", is what the model itself computes a node in.
OWN_PRECISION = "__own_precision"

_DTYPES: dict[str, np.dtype] = {"fp16": HALF, "fp32": FLOAT}
_DTYPE_ATTRIBUTES = {
    "Cast": "to",
    **{f"Random{kind}": "dtype" for kind in ("Normal", "Uniform", "NormalLike", "UniformLike")},
}


def has_half(graph: Graph) -> bool:
    return any(type_.dtype == HALF for type_ in graph.types.values())


def read_own_precision(graph: Graph) -> Graph:
    """Move the attribute into the nodes' settings, which the passes hand on to the nodes that they add."""
    nodes: list[Node] = []
    wide: set[str] = set()
    is_half_model = any(entry.host_dtype == "float16" for entry in graph.state.values())
    has_fp32_loss = any(port.tensor == graph.loss and port.host_dtype == "float32" for port in graph.outputs)
    for node in graph.nodes:
        own = node.attrs.get(OWN_PRECISION)
        # A named loss follows the model's result.
        if own is None and ((is_half_model and has_fp32_loss) or not wide.isdisjoint(node.inputs)):
            own = "fp32" if node.scope.path == (LOSS_SCOPE,) else None
        if own == "fp32":
            wide.update(node.outputs)
        if own is not None:
            attrs = {name: value for name, value in node.attrs.items() if name != OWN_PRECISION}
            node = replace(node, settings={**node.settings, OWN_PRECISION: own}, attrs=attrs)
        nodes.append(node)
    return replace(graph, nodes=nodes)


def set_precision(graph: Graph, default: str | None) -> Graph:
    """Run each node in its scope's `precision`, else in the model's own, else in `default`, else as it is.

    What the model keeps in fp32 stays there, and a `default` of "fp32" overrules what it keeps in fp16.
    """
    asked = _asked_types(graph, default)
    if HALF not in asked.values() and not has_half(graph):
        return graph
    values = Values(graph)
    if graph.training:
        bounded = bound_gradients(values, {node for node, dtype in asked.items() if dtype == HALF})
        if bounded is not graph:
            graph, values, asked = bounded, Values(bounded), _asked_types(bounded, default)
    wide = needing_fp32(values, norms_of_zero_rows(values))
    dtypes = {node: FLOAT if node in wide else dtype for node, dtype in asked.items()}
    forced = {node for node in asked if node.settings.get("precision", default) == "fp32"}
    converter = _Converter(values, dtypes, forced)
    for node in graph.nodes:
        converter.add(node)
    return converter.finish()


def _asked_types(graph: Graph, default: str | None) -> dict[Node, np.dtype]:
    """A node that is left out keeps the types that it has."""
    asked: dict[Node, np.dtype] = {}
    typed_by_model = has_half(graph)
    widened: set[str] = set()  # what an ONNX model computes in fp32 from its fp16 tensors
    for node in graph.nodes:
        own, name = node.settings.get(OWN_PRECISION), node.settings.get("precision", default)
        if own is None and typed_by_model:
            inputs = [node.inputs[index] for index in float_inputs(graph, node)]
            reads, writes = (
                {graph.types[tensor].dtype for tensor in side if tensor} & {HALF, FLOAT}
                for side in (inputs, node.outputs)
            )
            if reads | writes == {HALF} or (node.op == "Cast" and writes == {HALF}):
                own = "fp16"
            elif HALF in reads or not widened.isdisjoint(inputs):
                widened.update(
                    tensor for tensor in node.outputs if tensor and graph.types[tensor].dtype == FLOAT
                )
                if name != "fp32":
                    continue
        name = name if name == "fp32" else own or name
        if name:
            asked[node] = _DTYPES[name]
    return asked


class _Converter:
    def __init__(self, values: Values, dtypes: dict[Node, np.dtype], forced: set[Node]) -> None:
        """`forced` are the nodes that the strategy puts in fp32."""
        self._values, self._source, self._dtypes = values, values.graph, dtypes
        self._graph = graph = values.graph.copy()
        graph.nodes = []
        self._converted: dict[tuple[str, np.dtype, Placement | float], str] = {}
        host_dtypes = {port.tensor: port.host_dtype for port in graph.inputs}
        host_dtypes.update(
            {name: entry.host_dtype for entry in graph.state.values() for name in entry.layout.tensors}
        )
        for name in (*graph.weights, *(port.tensor for port in graph.inputs)):
            type_, readers = graph.types[name], values.consumers[name]
            if type_.is_float and readers:
                is_half = host_dtypes.get(name) == "float16"
                widest = np.result_type(*(self._stored_for(node, type_, is_half, forced) for node in readers))
                graph.types[name] = TensorType(widest, type_.shape)

    def _stored_for(self, reader: Node, type_: TensorType, is_half: bool, forced: set[Node]) -> np.dtype:
        """The type in which a reader wants a weight or an input to be kept."""
        # PopART writes BatchNormalization's statistics back, so no cast may come between.
        if is_half and reader not in forced and reader.op != "BatchNormalization":
            return HALF
        if reader.op == "Cast" and self._source.types[reader.outputs[0]].dtype == HALF:
            return type_.dtype
        return self._dtypes.get(reader, type_.dtype)

    def add(self, node: Node) -> None:
        source, asked = self._source, self._dtypes.get(node)
        inputs, attrs = list(node.inputs), node.attrs
        # A Cast takes any type, so converting its input would only add a second one.
        for index in float_inputs(source, node) if node.op != "Cast" else ():
            name = inputs[index]
            inputs[index] = self._as(name, source.types[name].dtype if asked is None else asked, node)
            if index and node.op in ("Clip", "Pad"):  # PopART reads these as float32 in an fp16 operator too.
                inputs[index] = self._as(inputs[index], FLOAT, node)
        floats = [name for name in node.outputs if name and source.types[name].is_float]
        if asked is not None and floats:
            self._graph.types.update({name: TensorType(asked, source.types[name].shape) for name in floats})
            if node.op in _DTYPE_ATTRIBUTES:
                attrs = {**attrs, _DTYPE_ATTRIBUTES[node.op]: to_code(asked)}
        if node.op == "Cast" and self._graph.types[inputs[0]] == self._graph.types[node.outputs[0]]:
            self._graph.nodes.append(replace(node, op="Identity", attrs={}))
        else:
            self._graph.nodes.append(replace(node, inputs=tuple(inputs), attrs=attrs))

    def finish(self) -> Graph:
        read = {name for node in self._graph.nodes for name in node.inputs}
        self._graph.constants = {name: value for name, value in self._graph.constants.items() if name in read}
        return self._graph

    def _as(self, name: str, dtype: np.dtype, reader: Node) -> str:
        graph = self._graph
        limit = self._limit(name, reader) if dtype == HALF else np.inf
        if graph.types[name].dtype == dtype and self._values.sizes.get(name, 0) <= limit:
            return name
        key = (name, dtype, limit if name in graph.constants else reader.placement)
        if key not in self._converted:
            output = self._converted[key] = f"{name}@{dtype.name}_{len(self._converted)}"
            graph.types[output] = TensorType(dtype, graph.types[name].shape)
            if name in graph.constants:
                value = graph.constants[name]
                graph.constants[output] = np.where(np.isinf(value), value, value.clip(-limit, limit)).astype(
                    dtype
                )
            else:
                attrs = {"to": to_code(dtype)}
                graph.nodes.append(
                    replace(reader, op="Cast", domain="", inputs=(name,), outputs=(output,), attrs=attrs)
                )
        return self._converted[key]

    def _limit(self, name: str, reader: Node) -> float:
        """The largest magnitude that a constant keeps in fp16."""
        values = self._values
        if values.sizes.get(name, 0) <= HALF_MASK or reader.op in BOUNDS:
            return LARGEST_HALF
        return HALF_MASK if reader in values.masks or is_saturated_test(values, reader) else LARGEST_HALF
