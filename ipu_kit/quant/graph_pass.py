"""The pass behind the `quantize` setting: replaces the weights of matmuls by integers and scales."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ipu_kit.errors import Problem
from ipu_kit.graph import ops
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph, Node, Weight
from ipu_kit.graph.precision.values import SMALLEST_NORMAL_HALF
from ipu_kit.graph.prune import reads
from ipu_kit.graph.relayout import relayout, state_name, unused_settings, weight_behind
from ipu_kit.quant.layout import Quantized

_INTEGERS = ("@int4", "@int8")
_LARGEST_CONSTANTS = 2 * 10**9  # a protobuf holds 2 GiB


def quantize_weights(graph: Graph, *, recompute: bool) -> Graph:
    """Every reader of a quantised weight, a tied embedding too, dequantises it just before use.

    With `recompute`, the backward pass dequantises it again instead of keeping the floats.
    """
    asking = [node for node in graph.nodes if node.settings.get("quantize")]
    if not asking:
        return graph
    emitter = Emitter(graph)
    result = emitter.graph
    chosen = _choose(graph, asking, result.problems)
    layouts = {tensor: _store(result, layout) for tensor, layout in chosen.items()}
    relayout(result, layouts)
    for node in _recomputing(graph, layouts) if recompute and graph.training else graph.nodes:
        floats = {name: layouts[name].emit(emitter.at(node)) for name in node.inputs if name in layouts}
        emitter.keep(replace(node, inputs=tuple(floats.get(name, name) for name in node.inputs)))
    return emitter.finish()


def compile_in_quantized(graph: Graph) -> Graph:
    """A training session takes no integer variable, so there the quantised weights become constants.

    PopART would fold them back into floats, even through the Detach that reads them. It folds no Nop.
    """
    integers = {name for name in graph.weights if name.endswith(_INTEGERS)}
    if not graph.training or not integers:
        return graph
    result, total = graph.copy(), 0
    result.nodes = [
        replace(node, op="Nop") if node.op == "Detach" and node.inputs[0] in integers else node
        for node in graph.nodes
    ]
    for name, entry in graph.state.items():
        if not integers.isdisjoint(entry.layout.tensors):
            result.state[name] = replace(entry, baked=True)
            for tensor in entry.layout.tensors:
                value, type_ = result.weights.pop(tensor).value, graph.types[tensor]
                unknown = np.broadcast_to(np.zeros((), type_.dtype), type_.shape)
                result.constants[tensor] = unknown if value is None else value.astype(type_.dtype, copy=False)
                total += type_.nbytes
    if total > _LARGEST_CONSTANTS:
        message = f"The quantised weights take {total / 1e9:.1f} GB, and in training they must fit in one ONNX file."
        result.problems.append(Problem("config", message, "Quantise fewer scopes, or use int4."))
    return result


def _recomputing(graph: Graph, quantized: Collection[str]) -> Iterator[Node]:
    """The nodes from each weight to its matmul, which PopART gives a view of the floats, get `recompute`."""
    data_nodes, matrices = set(graph.data_nodes()), set(quantized)
    for node in graph.nodes:
        reads_matrix = not matrices.isdisjoint(node.inputs)
        if reads_matrix and node not in data_nodes:
            matrices.update(node.outputs)
        if (
            reads_matrix
            and "recompute" not in node.settings
            and (node not in data_nodes or node.op in ops.MATMULS)
        ):
            node = replace(node, settings={**node.settings, "recompute": True, "recompute_scope": node.scope})
        yield node


def _choose(graph: Graph, asking: list[Node], problems: list[Problem]) -> dict[str, Quantized]:
    producers, consumers = graph.producers(), graph.consumers()
    # Outputs and subgraphs refer to a weight by its name, so they cannot be pointed at a dequantised copy.
    by_name = {port.tensor for port in graph.outputs}
    by_name.update(name for node in graph.nodes for name in reads(node) if name not in node.inputs)
    found = {node: layout for node in asking if (layout := _layout_for(graph, producers, node))}
    needed = "matmul with a weight matrix"
    if graph.training:
        found = {node: layout for node, layout in found.items() if not graph.weights[layout.tensor].trainable}
        needed = "matmul with a frozen weight matrix, and one that is trained cannot be quantised"
    problems += unused_settings(graph, "quantize", found, needed)
    chosen = {}
    for tensor, node in {layout.tensor: node for node, layout in reversed(found.items())}.items():
        value, setting = graph.weights[tensor].value, node.settings["quantize"]
        other = next((n for n in consumers[tensor] if n.settings.get("quantize", setting) != setting), None)
        if other is not None:
            reason = f"{str(other.scope)!r} shares it and has another `quantize` setting"
            fix = "Give both scopes the same setting."
        elif tensor in by_name:
            reason, fix = "an output or a subgraph holds it", "Set `quantize: false` on this scope."
        elif value is not None and not np.isfinite(value).all():
            reason, fix = "it holds NaN or infinity", "Repair it, or set `quantize: false` on this scope."
        else:
            chosen[tensor] = found[node]
            continue
        problems.append(
            node.problem("config", f"{state_name(graph, tensor)!r} cannot be quantised: {reason}.", fix)
        )
    return chosen


def _layout_for(graph: Graph, producers: Mapping[str, Node], node: Node) -> Quantized | None:
    """The layout for a matmul's weight, with its groups along the axis that the matmul sums over."""
    if node.op not in ("Gemm", "MatMul"):
        return None
    for index, flipped in ((1, bool(node.attrs.get("transB"))), (0, not node.attrs.get("transA"))):
        found = weight_behind(graph, producers, node.inputs[index])
        if found:
            (tensor, transposed), setting = found, node.settings["quantize"]
            return Quantized(
                tensor, graph.types[tensor], transposed != flipped, setting["bits"], setting["group_size"]
            )
    return None


def _store(graph: Graph, layout: Quantized) -> Quantized:
    """Put the layout's initializers in place of the float one, and measure the error."""
    value = graph.weights.pop(layout.tensor).value
    parts = {} if value is None else layout.split(value)
    scale = parts.get(layout.tensors[1])
    if value is not None and scale is not None and scale.min() < SMALLEST_NORMAL_HALF:
        layout = replace(layout, scale_factor=2 ** (layout.bits - 1))
        parts = layout.split(value)
    graph.types.update(layout.types)
    graph.weights.update({name: Weight(parts.get(name), trainable=False) for name in layout.tensors})
    if value is None:
        return layout
    exact = value.astype(np.float64)
    return replace(
        layout, norms=(float(np.linalg.norm(exact - layout.join(parts))), float(np.linalg.norm(exact)))
    )
