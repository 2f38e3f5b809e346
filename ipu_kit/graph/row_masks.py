"""Masks that keep the rows with which `predict` pads a micro-batch out of a layer's statistics.

A layer marks a sum over its tokens by computing it in one of the two scopes below. In inference, the host then
streams a weight for each row.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu_kit.graph.batch_axes import batch_axes
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import INTERNAL_PORT, Graph, Node, Port, TensorType

TOKEN_COUNT = "token_count"
TOKEN_MEAN = "token_mean"  # The layer divides this sum by the number of tokens.
_PORTS = {scope: f"{INTERNAL_PORT}{scope} weights" for scope in (TOKEN_COUNT, TOKEN_MEAN)}


def mask_rows(graph: Graph) -> Graph:
    """A sum whose tokens do not lie row after row, as in a sequence-first model, is left as it is."""
    sums = _marked_sums(graph)
    rows = next(iter(graph.types[graph.inputs[0].tensor].shape), 0) if sums and graph.inputs else 0
    if not rows:
        return graph
    summed = [Port(node.inputs[0], node.inputs[0], "float32") for node in sums]
    axes, emitter = batch_axes(replace(graph, outputs=summed), rows), Emitter(graph)
    streams: dict[str, str] = {}
    for node in graph.nodes:
        if node not in sums or axes.get(node.inputs[0]) != 0:
            emitter.keep(node)
            continue
        kind, type_ = node.scope.name, graph.types[node.inputs[0]]
        emitter.at(node)
        if kind not in streams:
            streams[kind] = emitter.fresh("row_weights")
            emitter.graph.types[streams[kind]] = TensorType(np.dtype("float32"), (rows, 1))
            emitter.graph.inputs.append(Port(_PORTS[kind], streams[kind], "float32"))
        by_row = emitter.reshape(node.inputs[0], (rows, type_.size // rows))
        weighed = emitter.op("Mul", [by_row, emitter.cast(streams[kind], type_.dtype)])
        emitter.keep(replace(node, inputs=(emitter.reshape(weighed, type_.shape), *node.inputs[1:])))
    return emitter.graph


def mask_streams(graph: Graph, counts: np.ndarray) -> dict[str, np.ndarray]:
    """For micro-batches of which the first `counts` rows are real."""
    streams = {}
    for port in (port for port in graph.inputs if port.name in _PORTS.values()):
        type_ = graph.types[port.tensor]
        weights = np.arange(type_.shape[0]) < counts[:, None]
        if port.name == _PORTS[TOKEN_MEAN]:
            weights = weights * type_.shape[0] / counts[:, None]
        streams[port.tensor] = weights.astype(type_.dtype).reshape(-1, 1)
    return streams


def masked_outputs(graph: Graph) -> set[str]:
    """After `mask_rows`: the names of the outputs that depend on the rows through masked sums alone."""
    masks = [port.tensor for port in graph.inputs if port.name in _PORTS.values()]
    if not masks:
        return set()
    weighed = graph.downstream(masks)
    sums = {node for node in _marked_sums(graph) if node.inputs[0] in weighed}
    others = replace(graph, nodes=[node for node in graph.nodes if node not in sums])
    exposed = others.downstream([port.tensor for port in graph.inputs])
    return {port.name for port in graph.outputs if port.tensor in weighed and port.tensor not in exposed}


def _marked_sums(graph: Graph) -> set[Node]:
    return {node for node in graph.nodes if node.op == "ReduceSum" and node.scope.name in _PORTS}
