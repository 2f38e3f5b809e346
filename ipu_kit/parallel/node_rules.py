"""Which SPMD rule each of PopART's operators follows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Optional

from ipu_kit import spec
from ipu_kit.graph import ops
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.parallel.spmd import WHOLE, TensorSpec
from ipu_kit.parallel.spmd.infer import notation_of
from ipu_kit.parallel.spmd.rules import Labels, Notation

# The input that is added after the sum, and so by one shard only.
BIAS_INPUT = {"Conv": 2, "Gemm": 2}


def node_notation(graph: Graph, node: Node) -> Notation | None:
    """Labels for all the node's inputs and outputs, or None if it needs whole inputs."""
    rule = _RULES.get(node.op) if spec.operator(node.op, node.domain) else None
    notation = rule and rule(graph, node)
    if not notation:
        return None
    settings: list[Labels] = [[None] * len(shape_of(graph, name)) for name in node.inputs]
    # Further outputs, such as Split's and Dropout's mask, are cut like the first.
    outputs = notation.outputs + notation.outputs[:1] * len(node.outputs)
    return replace(
        notation,
        inputs=notation.inputs + settings[len(notation.inputs) :],
        outputs=[labels if name else [] for labels, name in zip(outputs, node.outputs)],
        output_shapes=[shape_of(graph, name) for name in node.outputs],
    )


def shape_of(graph: Graph, name: str) -> list[int]:
    return list(graph.types[name].shape) if name else []


def _rule(graph: Graph, op: str, tensors: tuple[str, ...], **attrs: Any) -> Notation:
    shapes = [shape_of(graph, name) for name in tensors]
    return notation_of(op, [TensorSpec(shape, [WHOLE] * len(shape)) for shape in shapes], attrs)


def _elementwise(graph: Graph, node: Node) -> Notation:
    return _rule(graph, "elementwise", node.inputs)


def _expand(graph: Graph, node: Node) -> Notation:
    notation = _rule(graph, "elementwise", (node.inputs[0], node.outputs[0]))
    return replace(notation, inputs=notation.inputs[:1])


def _matmul(graph: Graph, node: Node) -> Notation:
    flags = {"trans_x": node.attrs.get("transA", 0), "trans_y": node.attrs.get("transB", 0)}
    notation = _rule(graph, "matmul", node.inputs[:2], **flags)
    biases: list[Labels] = [
        [None if size == 1 else label for size, label in zip(shape, ["m", "n"][2 - len(shape) :])]
        for shape in (shape_of(graph, name) for name in node.inputs[2:])
    ]
    return replace(notation, inputs=notation.inputs + biases)


def _conv(graph: Graph, node: Node) -> Notation | None:
    if node.attrs.get("group", 1) != 1:
        return None
    space = [None] * (len(shape_of(graph, node.inputs[0])) - 2)
    inputs: list[Labels] = [["batch", "in", *space], ["out", "in", *space], ["out"]]
    return Notation(inputs[: len(list(filter(None, node.inputs)))], [["batch", "out", *space]], [])


def _gather(graph: Graph, node: Node) -> Notation | None:
    table, ids = node.inputs
    if len(shape_of(graph, table)) != 2 or node.attrs.get("axis", 0) % 2:
        return None
    notation = _rule(graph, "embedding", (ids, table))
    return replace(notation, inputs=notation.inputs[::-1])


def _reduce(graph: Graph, node: Node) -> Notation:
    axes, keep = list(node.attrs.get("axes", ())), node.attrs.get("keepdims", 1)
    return _rule(graph, "mean" if node.op == "ReduceMean" else "sum", node.inputs, axis=axes, keepdim=keep)


def _softmax(graph: Graph, node: Node) -> Notation:
    # At opset 11 it covers every axis from `axis` on.
    rank = len(shape_of(graph, node.inputs[0]))
    return _rule(graph, "softmax", node.inputs, axis=list(range(rank))[node.attrs.get("axis", 1) :])


def _along(graph: Graph, tensors: tuple[str, ...], axes: list[int]) -> Notation:
    """An operator that, like softmax, works along some axes and leaves the others alone."""
    notation = _rule(graph, "softmax", tensors[:1], axis=axes)
    return replace(notation, inputs=notation.inputs * len(tensors))


def _slice(graph: Graph, node: Node) -> Notation:
    _, starts, _, axes, *_ = (*node.inputs, "")
    sliced = graph.constants[axes].tolist() if axes else list(range(graph.types[starts].size))
    return _along(graph, node.inputs[:1], sliced)


def _group_norm(graph: Graph, node: Node) -> Notation | None:
    return (
        _rule(graph, "layer_norm", node.inputs, begin_norm_axis=1) if node.attrs["num_groups"] == 1 else None
    )


def _reshape(graph: Graph, node: Node) -> Notation:
    return _rule(graph, "reshape", node.inputs[:1], shape=shape_of(graph, node.outputs[0]))


def _transpose(graph: Graph, node: Node) -> Notation:
    reverse = range(len(shape_of(graph, node.inputs[0])))[::-1]
    return _rule(graph, "transpose", node.inputs, perm=list(node.attrs.get("perm", reverse)))


def _on_floats(rule: _Rule) -> _Rule:
    """For rules that can leave partial sums: PopART's Sum takes floats only."""
    return lambda graph, node: rule(graph, node) if graph.types[node.outputs[0]].is_float else None


_Rule = Callable[[Graph, Node], Optional[Notation]]

_RULES: dict[str, _Rule] = {
    **dict.fromkeys(ops.ELEMENTWISE, _elementwise),
    **dict.fromkeys(ops.RESHAPES, _reshape),
    "Concat": lambda graph, node: _along(graph, node.inputs, [node.attrs["axis"]]),
    "Conv": _conv,
    "Expand": _expand,
    "Gather": _on_floats(_gather),
    "Gemm": _on_floats(_matmul),
    "GroupNormalization": _group_norm,
    "LogSoftmax": _softmax,
    "MatMul": _on_floats(_matmul),
    "ReduceMean": _on_floats(_reduce),
    "ReduceSum": _on_floats(_reduce),
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": lambda graph, node: _along(graph, node.inputs[:1], [node.attrs.get("axis", 0)]),
    "Transpose": _transpose,
}
