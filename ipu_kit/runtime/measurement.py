"""Runs one micro-batch of a graph on the emulator's engine, and keeps a summary of each tensor and gradient."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from ipu_kit.capture.tensors import converted
from ipu_kit.emulator import engine
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.onnx_export import to_onnx
from ipu_kit.graph.precision.values import STANDS_FOR_INFINITY
from ipu_kit.graph.precision.widening import HALF_MASK

_SAMPLE = 4099  # elements. A prime, so that the stride does not keep to one channel.


@dataclass(frozen=True)
class Summary:
    peak: float  # the largest finite magnitude, masks aside
    is_finite: bool
    sample: np.ndarray


@dataclass
class Measurement:
    """Tensors go by the graph's names. Gradients are without the loss scale."""

    graph: Graph
    loss_scale: float
    outputs: dict[str, np.ndarray] = field(default_factory=dict)  # by the ports' names
    weight_gradients: dict[str, np.ndarray] = field(default_factory=dict)
    values: dict[str, Summary] = field(default_factory=dict)
    gradients: dict[str, Summary] = field(default_factory=dict)


def measure(
    graph: Graph, inputs: Mapping[str, np.ndarray], loss_scale: float, *, inside: bool
) -> Measurement:
    """`inputs` go by the ports' names. Only with `inside` are the summaries filled. Dropout is off."""
    graph = without_dropout(graph)
    result = Measurement(graph, loss_scale)
    ports = [port for port in graph.outputs if not port.is_internal]
    loaded = _load(graph, [port.tensor for port in ports])
    computed = [*loaded.trained, *(name for node in loaded.nodes for name in node.writes)]
    observed = [name for name in computed if inside and name in graph.types and graph.types[name].is_float]
    program = engine.compile_graph(loaded, None, observed, partial(_summarise, result.values, 1.0))
    streams = {
        port.tensor: converted(inputs[port.name], graph.types[port.tensor].dtype)[None]
        for port in graph.inputs
    }
    variables = {name: engine.to_torch(value) for name, value in loaded.variables.items()}
    with torch.enable_grad():
        run = program.run(
            variables, streams, [0], loss_scale, partial(_summarise, result.gradients, loss_scale)
        )
    result.outputs = {port.name: np.array(run.anchors[port.tensor][0]) for port in ports}
    result.weight_gradients = {name: each.div_(loss_scale).numpy() for name, each in run.gradients.items()}
    return result


def without_dropout(graph: Graph) -> Graph:
    def switched_off(node: Node) -> Node:
        if len(node.outputs) > 1:  # Its mask is read too.
            return replace(node, attrs={**node.attrs, "ratio": 0.0})
        return replace(node, op="Identity", domain="", attrs={})

    nodes = [switched_off(node) if node.op.endswith("Dropout") else node for node in graph.nodes]
    return replace(graph, nodes=nodes)


def _load(graph: Graph, anchors: list[str]) -> engine.Graph:
    # The weights are filled in here, as this model is never serialised and so may pass 2 GB.
    model = to_onnx(graph, with_weights=False)
    for tensor in model.graph.initializer:
        value = graph.weights[tensor.name].value
        assert value is not None
        tensor.raw_data = converted(value, graph.types[tensor.name].dtype).tobytes()
    loss, options = graph.loss if graph.training else None, engine.GraphOptions(constant_weights=False)
    return engine.load_graph(model, list(dict.fromkeys(anchors)), loss=loss, options=options)


def _summarise(summaries: dict[str, Summary], scale: float, name: str, tensor: torch.Tensor) -> None:
    flat = tensor.to_dense().flatten()
    if flat.numel():
        sizes = flat.abs()
        peak = largest = float(sizes.max())
        if not largest < STANDS_FOR_INFINITY:
            peak = float(sizes.where(sizes < STANDS_FOR_INFINITY, sizes.new_zeros(())).max())
        sample = flat[torch.arange(min(_SAMPLE, len(flat))) * len(flat) // min(_SAMPLE, len(flat))]
        sample = sample.masked_fill((sample <= -STANDS_FOR_INFINITY) & sample.isfinite(), -HALF_MASK)
        summaries[name] = Summary(
            peak / scale, bool(np.isfinite(largest)), sample.numpy() / np.float32(scale)
        )
