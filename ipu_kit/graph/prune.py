"""Drops what no output depends on."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import GraphProto

from ipu_kit.graph import ops
from ipu_kit.graph.ir import Graph, Node


def prune(graph: Graph) -> Graph:
    """The graph without dead nodes, constants and weights. Inputs and state entries all stay."""
    live = {port.tensor for port in graph.outputs} | {graph.loss or ""}
    nodes = []
    for node in reversed(graph.nodes):
        if node.op in ops.SIDE_EFFECTS or any(name and name in live for name in node.outputs):
            nodes.append(node)
            live.update(reads(node), node.outputs)
    live.update(port.tensor for port in graph.inputs)
    pruned = graph.copy()
    pruned.nodes = nodes[::-1]
    pruned.types = {name: type_ for name, type_ in graph.types.items() if name in live}
    pruned.constants = {name: value for name, value in graph.constants.items() if name in live}
    pruned.weights = {name: weight for name, weight in graph.weights.items() if name in live}
    return pruned


def reads(node: Node) -> Iterator[str]:
    """The node's inputs, and every name that its subgraphs mention."""
    yield from filter(None, node.inputs)
    for value in node.attrs.values():
        if isinstance(value, GraphProto):
            yield from _mentioned(value)


def _mentioned(body: GraphProto) -> Iterator[str]:
    yield from (output.name for output in body.output)
    for node in body.node:
        yield from node.input
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _mentioned(attribute.g)
