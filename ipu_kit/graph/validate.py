"""IR verification: what every pass may assume of its graph, and must leave true. The tests run it after each pass."""

from __future__ import annotations

from collections.abc import Iterator

from ipu_kit import spec
from ipu_kit.graph import ops
from ipu_kit.graph.ir import Graph, TensorType
from ipu_kit.graph.onnx_export import DOMAIN_VERSION


def violations(graph: Graph) -> Iterator[str]:
    """Each is a fault of ipu_kit. A graph with problems may lack types, so it is held to nothing."""
    if graph.problems:
        return
    defined: set[str] = set()

    def define(name: str) -> Iterator[str]:
        if name in defined:
            yield f"{name!r} is defined twice."
        if name not in graph.types:
            yield f"{name!r} has no type."
        defined.add(name)

    for name in (*dict.fromkeys(port.tensor for port in graph.inputs), *graph.constants, *graph.weights):
        yield from define(name)
    for name, value in graph.constants.items():
        if graph.types.get(name, TensorType.of(value)) != TensorType.of(value):
            yield f"The constant {name!r} does not have its type."
    for node in graph.nodes:
        for name in filter(None, node.inputs):
            if name not in defined:
                yield f"{node.op} reads {name!r} before it is defined."
        for name in filter(None, node.outputs):
            yield from define(name)
        if DOMAIN_VERSION not in node.attrs and not (spec.limits(node.op) and node.op in ops.CLASSIFIED):
            yield f"{node.op} is missing from `spec.limits` or from `graph.ops`."
    for name in filter(None, (*(port.tensor for port in graph.outputs), graph.loss)):
        if name not in defined:
            yield f"The output {name!r} is never defined."
