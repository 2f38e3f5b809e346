"""Works out the tensors that a static graph needs at compile time, such as shapes and axes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu_kit.graph import folding
from ipu_kit.graph.dtypes import Unsupported
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph

_STATIC_FIX = "Use fixed shapes: mask or pad with `where` instead of selecting by value."


def evaluate(emitter: Emitter, name: str, role: str) -> np.ndarray:
    """Also folds what was too large to keep as a constant. Weights that it reads become constants."""
    if (value := emitter.value(name)) is not None:
        return value
    graph = emitter.graph
    values: dict[str, np.ndarray] = {}
    weights = []
    pending = [name]
    while pending:
        tensor = pending[-1]
        node = emitter.producer(tensor)
        if tensor in values:
            pending.pop()
        elif (value := emitter.value(tensor)) is not None:
            values[tensor] = value
        elif tensor in graph.weights and (value := graph.weights[tensor].value) is not None:
            values[tensor] = value.astype(graph.types[tensor].dtype)
            weights.append(tensor)
        elif node is None or not folding.can_fold(node.op, node.domain):
            message = f"Its {role} depends on the data, but an IPU needs it at compile time."
            raise Unsupported(message, _STATIC_FIX)
        elif missing := [source for source in node.inputs if source and source not in values]:
            pending.extend(missing)
        else:
            operands = emitter.operands(node.inputs, node.attrs)
            operands = replace(operands, values=[values.get(source) for source in node.inputs])
            types = [graph.types[output] for output in node.outputs]
            values.update(zip(node.outputs, folding.fold(node.op, node.domain, operands, types)))
    for weight in weights:
        if graph.training and graph.weights[weight].trainable:
            message = f"Its {role} depends on the trainable weight {weight!r}, but is needed at compile time."
            raise Unsupported(message, "Freeze that weight.", "gradient")
        bake(graph, weight, values[weight])
    return values[name]


def bake(graph: Graph, weight: str, value: np.ndarray) -> None:
    """Turns a weight of `graph` into a constant, in place."""
    del graph.weights[weight]
    graph.constants[weight] = value
    for name, entry in graph.state.items():
        if weight in entry.layout.tensors:
            graph.state[name] = replace(entry, baked=True)
