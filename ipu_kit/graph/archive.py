"""Stores a lowered graph as an ONNX model without weights, with what ONNX has no place for as JSON beside it.

This is part of the bundle format, so what it writes must stay readable.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from onnx import ModelProto

from ipu_kit import spec
from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph, Port, Scope, TensorType, Weight
from ipu_kit.graph.onnx_export import DOMAIN_VERSION, to_onnx
from ipu_kit.graph.onnx_import import constant_value, read_node
from ipu_kit.graph.state import Blend, StateEntry, Whole


def pack(graph: Graph) -> tuple[ModelProto, dict[str, Any]]:
    links = [
        link for scope in (*graph.scopes, *(node.scope for node in graph.nodes)) for link in scope.chain()
    ]
    numbers = {scope: number for number, scope in enumerate(dict.fromkeys(links))}
    notes = {
        "training": graph.training,
        "loss": graph.loss,
        "inputs": [asdict(port) for port in graph.inputs],
        "outputs": [asdict(port) for port in graph.outputs],
        "types": {name: [type_.dtype.name, type_.shape] for name, type_ in graph.types.items()},
        "trainable": {name: weight.trainable for name, weight in graph.weights.items()},
        "state": {name: _entry_notes(entry) for name, entry in graph.state.items()},
        "scopes": [_scope_notes(scope, numbers) for scope in numbers],
        "node_scopes": [numbers[node.scope] for node in graph.nodes],
        "scopes_before": [node.scopes_before for node in graph.nodes],
        "guards": {name: asdict(problem) for name, problem in graph.guards.items()},
        "idle_paths": graph.idle_paths,
    }
    return to_onnx(graph, with_weights=False), notes


def unpack(model: ModelProto, notes: Mapping[str, Any], values: Mapping[str, np.ndarray]) -> Graph:
    """`values` holds the state dict."""
    graph = Graph(
        inputs=[Port(**port) for port in notes["inputs"]],
        outputs=[Port(**port) for port in notes["outputs"]],
        types={
            name: TensorType(np.dtype(dtype), tuple(shape)) for name, (dtype, shape) in notes["types"].items()
        },
        state={name: _entry(entry, values[name]) for name, entry in notes["state"].items()},
        idle_paths=[tuple(path) for path in notes["idle_paths"]],
        opset=spec.NEWEST_OPSET,
        training=notes["training"],
        loss=notes["loss"],
        guards={name: Problem(**fields) for name, fields in notes.get("guards", {}).items()},
    )
    by_tensor = {tensor: entry.value for entry in graph.state.values() for tensor in entry.layout.tensors}
    graph.weights = {
        name: Weight(by_tensor[name], trainable) for name, trainable in notes["trainable"].items()
    }
    for scope in notes["scopes"]:
        parent = None if scope["parent"] is None else graph.scopes[scope["parent"]]
        graph.scopes.append(
            Scope(scope["name"], parent, scope["settings"], tuple(map(tuple, scope["module_paths"])))
        )

    custom = {
        entry.domain: entry.version
        for entry in model.opset_import
        if entry.domain not in ("", spec.GRAPHCORE_DOMAIN)
    }
    node_scopes, scopes_before = iter(notes["node_scopes"]), iter(notes.get("scopes_before", ()))
    for proto in model.graph.node:
        node = replace(read_node(proto, Scope()), inputs=tuple(proto.input), outputs=tuple(proto.output))
        if node.op == "Constant":
            graph.constants[node.outputs[0]] = constant_value(node.attrs)
        elif node.op == "Cast" and node.inputs[0] == f"{node.outputs[0]}@bytes":  # how bools are written
            graph.constants[node.outputs[0]] = graph.constants.pop(node.inputs[0]).astype(bool)
        else:
            attrs = (
                {**node.attrs, DOMAIN_VERSION: custom[node.domain]} if node.domain in custom else node.attrs
            )
            scope = graph.scopes[next(node_scopes)]
            graph.nodes.append(replace(node, attrs=attrs, scope=scope, scopes_before=next(scopes_before, 0)))
    return graph


def _scope_notes(scope: Scope, numbers: Mapping[Scope, int]) -> dict[str, Any]:
    parent = None if scope.parent is None else numbers[scope.parent]
    return {
        "name": scope.name,
        "parent": parent,
        "settings": dict(scope.settings),
        "module_paths": scope.module_paths,
    }


def _entry_notes(entry: StateEntry) -> dict[str, Any]:
    plain = ("shape", "host_dtype", "is_parameter", "aliases", "baked", "increment", "persistent")
    notes = {"tensor": entry.layout.tensors[0], **{name: getattr(entry, name) for name in plain}}
    return {**notes, "shares": dict(entry.layout.shares)} if isinstance(entry.layout, Blend) else notes


def _entry(notes: Mapping[str, Any], value: np.ndarray) -> StateEntry:
    if value.shape != tuple(notes["shape"]):
        raise ValueError(
            f"the weight {notes['tensor']!r} has shape {list(value.shape)}, not {notes['shape']}"
        )
    flags = {name: notes[name] for name in ("is_parameter", "baked", "increment")}
    return StateEntry(
        value,
        value.shape,
        notes["host_dtype"],
        Blend(notes["shares"]) if "shares" in notes else Whole(notes["tensor"]),
        aliases=tuple(notes["aliases"]),
        persistent=notes.get("persistent", True),
        **flags,
    )
