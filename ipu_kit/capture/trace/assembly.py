"""Turns the exporter's numbered nodes into a Graph's nodes, constants and types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ipu_kit.capture.tensors import to_array
from ipu_kit.capture.trace.torchscript import UNSUPPORTED_DOMAIN, Exported, ExportedNode
from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph, Node, Scope, TensorType
from ipu_kit.graph.onnx_import import safe_name


def tensor_type(dtype: torch.dtype, shape: Sequence[int]) -> TensorType:
    return TensorType(to_array(torch.empty(0, dtype=dtype)).dtype, tuple(shape))


def add_nodes(
    graph: Graph, exported: Exported, input_names: Sequence[str], sites: Sequence[tuple[Scope, str]]
) -> list[str]:
    """Add what the outputs depend on to `graph`, and return a tensor of its own for each output."""
    names: dict[int | None, str] = {None: "", **dict(zip(exported.inputs, input_names))}
    for item, site in _live_nodes(exported):
        scope, source = (graph.scopes[0], "") if site is None else sites[site]
        for number in item.outputs:
            names[number] = safe_name("/".join([*scope.path, f"{item.op}:{len(names)}"]))
        inputs = [names[number] for number in item.inputs]
        while inputs and not inputs[-1]:
            inputs.pop()
        outputs = tuple(names[number] for number in item.outputs)
        attrs = {name: _attribute(value) for name, value in item.attrs.items()}
        if item.op == "Constant":
            graph.constants[outputs[0]] = attrs["value"]
            graph.types[outputs[0]] = TensorType.of(attrs["value"])
            continue
        typed = [number for number in item.outputs if number in exported.types]
        graph.types.update({names[number]: tensor_type(*exported.types[number]) for number in typed})
        _add_node(graph, Node(item.op, tuple(inputs), outputs, attrs, item.domain, scope, source))
    return _distinct_outputs(graph, [names[number] for number in exported.outputs])


def _live_nodes(exported: Exported) -> list[tuple[ExportedNode, int | None]]:
    """Each with its site. One that the exporter's passes made, or a scripted function, takes its reader's."""
    needed: dict[int | None, int | None] = dict.fromkeys(exported.outputs)
    live = []
    for node in reversed(exported.nodes):
        readers = [needed[number] for number in node.outputs if number in needed]
        if readers:
            site = readers[0] if node.site is None else node.site
            needed.update(dict.fromkeys(node.inputs, site))
            live.append((node, site))
    return live[::-1]


def _attribute(value: Any) -> Any:
    return to_array(value) if isinstance(value, torch.Tensor) else value


def _add_node(graph: Graph, node: Node) -> None:
    if node.domain != UNSUPPORTED_DOMAIN:
        graph.nodes.append(node)
        return
    graph.problems.append(_unsupported(node, node.attrs))
    # Zeros stand in for its results, so that the operators after it are still checked.
    for name in node.outputs:
        type_ = graph.types.setdefault(name, tensor_type(torch.float32, ()))
        graph.constants[name] = np.zeros(type_.shape, type_.dtype)


def _unsupported(node: Node, attrs: Mapping[str, Any]) -> Problem:
    reason = f" in this form: {attrs['reason']}" if attrs["reason"] else ""
    fix = "Express it with other operators, or move it out of the model."
    return node.problem("operator", f"{attrs['name']} cannot be exported to ONNX{reason}.", fix)


def _distinct_outputs(graph: Graph, tensors: Sequence[str]) -> list[str]:
    unclaimed = graph.producers()
    last_scope = graph.nodes[-1].scope if graph.nodes else graph.scopes[0]
    distinct = []
    for position, tensor in enumerate(tensors):
        if unclaimed.pop(tensor, None) is None:
            copy = f"Identity:output{position}"
            graph.nodes.append(Node("Identity", (tensor,), (copy,), scope=last_scope))
            tensor = copy
        distinct.append(tensor)
    return distinct
