"""The cost model of operators: what each computes, and what its gradient reads."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Callable

from ipu_kit.graph import ops
from ipu_kit.graph.ir import Graph, Node


def saved_tensors(graph: Graph, node: Node, with_gradient: Collection[str]) -> list[str]:
    """The inputs and outputs that the node's gradient reads. An unknown operator is taken to read its inputs."""
    inputs, outputs = ([name for name in names if name] for names in (node.inputs, node.outputs))
    if node.op in ops.GRADIENT_READS_NO_FLOATS:
        return [name for name in (*inputs, *outputs) if not graph.types[name].is_float]
    if node.op in ops.GRADIENT_READS_OTHER_FACTOR:
        return [name for name, other in (inputs[:2], inputs[1::-1]) if other in with_gradient]
    if node.op == "Div":
        return inputs if inputs[1] in with_gradient else inputs[1:]
    if node.op in ops.NORMS:
        return [inputs[0], *outputs[1:][-2:]]
    if node.op in ops.GRADIENT_READS_BOTH:
        return [*inputs, *outputs]
    return outputs if node.op in ops.GRADIENT_READS_OUTPUT else inputs


def hidden_bytes(graph: Graph, node: Node) -> int:
    """What a recurrent layer keeps for its gradient beside its inputs and outputs: each step's gates."""
    if node.op not in ops.RECURRENT:
        return 0
    sequence = graph.types[node.inputs[0]]
    return (
        math.prod(sequence.shape[:2])
        * ops.RECURRENT[node.op]
        * _hidden_size(graph, node)
        * sequence.dtype.itemsize
    )


def forward_flops(graph: Graph, node: Node) -> int:
    """Two for each multiply-add of a matmul, convolution or recurrent layer, and one for each value looked up."""
    return _FLOPS[node.op](graph, node) if node.op in _FLOPS else 0


def backward_passes(node: Node, with_gradient: Collection[str]) -> int:
    """How many times the forward work the gradient takes: once for each factor that gets one."""
    return 2 if node.op in ops.RECURRENT else sum(name in with_gradient for name in node.inputs[:2])


def _output_size(graph: Graph, node: Node) -> int:
    return graph.types[node.outputs[0]].size


def _matmul(graph: Graph, node: Node) -> int:
    return (
        2
        * _output_size(graph, node)
        * graph.types[node.inputs[0]].shape[0 if node.attrs.get("transA") else -1]
    )


def _convolution(graph: Graph, node: Node) -> int:
    dense_side = node.outputs[0] if node.op == "Conv" else node.inputs[0]
    return 2 * graph.types[dense_side].size * math.prod(graph.types[node.inputs[1]].shape[1:])


def _hidden_size(graph: Graph, node: Node) -> int:
    return graph.types[next(filter(None, node.outputs))].shape[-1]


def _recurrent(graph: Graph, node: Node) -> int:
    steps, rows, features = graph.types[node.inputs[0]].shape
    hidden = _hidden_size(graph, node)
    return 2 * steps * rows * ops.RECURRENT[node.op] * hidden * (features + hidden)


_FLOPS: dict[str, Callable[[Graph, Node], int]] = {
    "Gather": _output_size,
    **dict.fromkeys(ops.MATMULS, _matmul),
    **dict.fromkeys(ops.CONVOLUTIONS, _convolution),
    **dict.fromkeys(ops.RECURRENT, _recurrent),
}
