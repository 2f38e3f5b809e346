"""Converts the graph, or some of its scopes, to fp16 without losing values that fp16 cannot hold."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import helper

from ipu_kit.graph import ops
from ipu_kit.graph.ir import Graph, Node, Placement, TensorType

HALF, FLOAT = np.dtype("float16"), np.dtype("float32")
LARGEST_HALF = float(np.finfo(HALF).max)
_SMALLEST_NORMAL_HALF = float(np.finfo(HALF).tiny)
# A finite constant this large stands for infinity, as in an attention mask.
_STANDS_FOR_INFINITY = 1e9
# Large enough to vanish under a softmax, and small enough that the sum of two masks is finite.
_HALF_MASK = 30_000.0

_VIEWS = ops.VIEWS | {"Concat", "Slice", "Tile"}
_BOUNDS = frozenset({"Clip", "Greater", "Less", "Max", "Min"})
_MASKING = _VIEWS | {"Add", "Equal", "Pad", "Sub", "Where"}
_REDUCTIONS = frozenset({"ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"})
# A value that fp16 cannot hold stays in fp32 through these, until an operator of another kind reads it.
_KEEP_WIDTH = (
    _MASKING | _BOUNDS | {"Div", "Log", "Mul", "Neg", "Pow", "Reciprocal", "Scale", "Softmax", "Sqrt"}
)
_MAKES_ANGLES = _VIEWS | {"Add", "Cast", "Div", "Exp", "Mul", "Neg", "Pow", "Reciprocal", "Scale", "Sub"}
_DTYPE_ATTRIBUTES = {
    "Cast": "to",
    **{f"Random{kind}": "dtype" for kind in ("Normal", "Uniform", "NormalLike", "UniformLike")},
}


def set_precision(graph: Graph, default: str | None) -> Graph:
    """Run each node in its scope's `precision`, else in `default`, else as it is."""
    asked = {node: node.settings.get("precision", default) for node in graph.nodes}
    if not any(asked.values()) and all(type_.dtype != HALF for type_ in graph.types.values()):
        return graph
    dtypes = {node: HALF if name == "fp16" else FLOAT for node, name in asked.items() if name}
    dtypes.update(
        dict.fromkeys(_needing_fp32(graph, {node for node in dtypes if dtypes[node] == HALF}), FLOAT)
    )
    # PopART keeps the sum and the count of a mean in the operator's own type.
    dtypes.update({node: FLOAT for node in graph.nodes if node.op == "ReduceMean"})
    converter = _Converter(graph, dtypes)
    for node in graph.nodes:
        converter.add(node)
    return converter.finish()


def _data_inputs(graph: Graph, node: Node) -> list[int]:
    """The inputs that share the node's float type. Resize's scales and the like stay in fp32."""
    count = 1 if node.op in ("Resize", "Upsample") else len(node.inputs)
    return [index for index, name in enumerate(node.inputs[:count]) if name and graph.types[name].is_float]


def _magnitude(value: np.ndarray) -> float:
    return float(np.abs(value[np.isfinite(value)]).max(initial=0.0))


def _needing_fp32(graph: Graph, half_nodes: set[Node]) -> set[Node]:
    producers, consumers = graph.producers(), graph.consumers()
    magnitudes = {
        name: _magnitude(value) for name, value in graph.constants.items() if value.dtype.kind == "f"
    }
    wide: set[Node] = set()
    for node in (node for node in graph.nodes if node in half_nodes):
        inputs = [node.inputs[index] for index in _data_inputs(graph, node)]
        sizes = [magnitudes[name] for name in inputs if name in magnitudes]
        sizes += [abs(node.attrs.get("scale", 1.0))] if node.op == "Scale" else []
        overflows = any(
            size > LARGEST_HALF and not _may_saturate(graph, node, size, producers) for size in sizes
        )
        if any(0 < size < _SMALLEST_NORMAL_HALF for size in sizes):
            wide.update([node, *_sum_of_squares_before(node, producers)])
        elif node.op in _REDUCTIONS and inputs and _outgrows_its_terms(graph, node, producers, consumers):
            wide.update([node, *_powers_before(node, producers)])
        elif overflows or (node.op in _KEEP_WIDTH and any(producers.get(name) in wide for name in inputs)):
            wide.add(node)
    return (wide | _making_angles(graph, half_nodes)) & half_nodes


def _sum_of_squares_before(node: Node, producers: dict[str, Node]) -> list[Node]:
    """The variance to which `node` adds an epsilon."""
    reductions = [
        producers[name] for name in node.inputs if name in producers and producers[name].op in _REDUCTIONS
    ]
    terms = [producers[reduction.inputs[0]] for reduction in reductions if reduction.inputs[0] in producers]
    return reductions + [term for term in terms if term.op in ("Mul", "Pow")]


def _powers_before(reduction: Node, producers: dict[str, Node]) -> list[Node]:
    term = producers.get(reduction.inputs[0])
    if term is not None and (term.op == "Pow" or (term.op == "Mul" and len(set(term.inputs)) == 1)):
        return [term]
    return []


def _outgrows_its_terms(
    graph: Graph, reduction: Node, producers: dict[str, Node], consumers: Mapping[str, list[Node]]
) -> bool:
    """Whether it is a sum on the way to a norm or a mean, which overflows long before they would."""
    if reduction.op == "ReduceSumSquare" or _powers_before(reduction, producers):
        return True
    (total,) = reduction.outputs
    is_divided = any(reader.op == "Div" and reader.inputs[0] == total for reader in consumers[total])
    return graph.types[total].size == 1 or (reduction.op == "ReduceSum" and is_divided)


def _making_angles(graph: Graph, half_nodes: set[Node]) -> set[Node]:
    """Sines, cosines and the arithmetic before them. Near 1,000, fp16's steps are half a radian."""
    nodes: set[Node] = set()
    angles: set[str] = set()
    for node in (node for node in reversed(graph.nodes) if node in half_nodes):
        is_outer_product = node.op == "MatMul" and graph.types[node.inputs[0]].shape[-1] == 1
        feeds_an_angle = not angles.isdisjoint(node.outputs)
        if node.op in ("Sin", "Cos") or (feeds_an_angle and (node.op in _MAKES_ANGLES or is_outer_product)):
            nodes.add(node)
            angles.update(node.inputs)
    return nodes


def _may_saturate(graph: Graph, node: Node, size: float, producers: dict[str, Node]) -> bool:
    """Whether the largest fp16 values serve `node` as well as its constant of this size."""
    if size < _STANDS_FOR_INFINITY:
        return False
    if node.op == "Mul":
        return all(name in graph.constants or _is_mask(graph, name, producers) for name in node.inputs)
    return node.op in _MASKING or node.op in _BOUNDS


def _is_mask(graph: Graph, name: str, producers: dict[str, Node]) -> bool:
    """Whether the tensor is whole numbers cast to float, as in `1 - attention_mask`."""
    node = producers.get(name)
    if not graph.types[name].is_float:
        return True
    if node is None or (node.op not in _VIEWS and node.op not in ("Cast", "Sub")):
        return False
    return all(source in graph.constants or _is_mask(graph, source, producers) for source in node.inputs)


class _Converter:
    def __init__(self, graph: Graph, dtypes: dict[Node, np.dtype]) -> None:
        self._source = graph
        self._dtypes = dtypes
        self._graph = graph.copy()
        self._graph.nodes = []
        self._converted: dict[tuple[str, np.dtype, Placement | float], str] = {}
        consumers = graph.consumers()
        for name in (*graph.weights, *(port.tensor for port in graph.inputs)):
            if graph.types[name].is_float and consumers[name]:
                widest = np.result_type(
                    *(dtypes.get(node, graph.types[name].dtype) for node in consumers[name])
                )
                self._graph.types[name] = TensorType(widest, graph.types[name].shape)

    def add(self, node: Node) -> None:
        asked = self._dtypes.get(node)
        inputs, attrs = list(node.inputs), node.attrs
        # A Cast takes any type, so converting its input would only add a second one.
        for index in _data_inputs(self._source, node) if node.op != "Cast" else ():
            name = inputs[index]
            dtype = self._source.types[name].dtype if asked is None else asked
            # PopART reads Clip's bounds and Pad's value as float32, whatever the operator's type.
            inputs[index] = self._as(name, FLOAT if index and node.op in ("Clip", "Pad") else dtype, node)
        floats = [name for name in node.outputs if name and self._source.types[name].is_float]
        if asked is not None and floats:
            self._graph.types.update(
                {name: TensorType(asked, self._source.types[name].shape) for name in floats}
            )
            if node.op in _DTYPE_ATTRIBUTES:
                attrs = {**attrs, _DTYPE_ATTRIBUTES[node.op]: helper.np_dtype_to_tensor_dtype(asked)}
        self._graph.nodes.append(replace(node, inputs=tuple(inputs), attrs=attrs))

    def finish(self) -> Graph:
        read = {name for node in self._graph.nodes for name in node.inputs}
        self._graph.constants = {name: value for name, value in self._graph.constants.items() if name in read}
        return self._graph

    def _as(self, name: str, dtype: np.dtype, reader: Node) -> str:
        graph = self._graph
        if graph.types[name].dtype == dtype:
            return name
        limit = LARGEST_HALF if reader.op in _BOUNDS else _HALF_MASK
        key = (name, dtype, limit if name in graph.constants else reader.placement)
        if key not in self._converted:
            output = self._converted[key] = f"{name}@{dtype.name}_{len(self._converted)}"
            graph.types[output] = TensorType(dtype, graph.types[name].shape)
            if name in graph.constants:
                graph.constants[output] = _saturated(graph.constants[name], dtype, limit)
            else:
                attrs = {"to": helper.np_dtype_to_tensor_dtype(dtype)}
                cast = replace(reader, op="Cast", domain="", inputs=(name,), outputs=(output,), attrs=attrs)
                graph.nodes.append(cast)
        return self._converted[key]


def _saturated(value: np.ndarray, dtype: np.dtype, limit: float) -> np.ndarray:
    too_large = np.isfinite(value) & (np.abs(value) > np.finfo(dtype).max)
    return np.where(too_large, np.copysign(limit, value), value).astype(dtype)
