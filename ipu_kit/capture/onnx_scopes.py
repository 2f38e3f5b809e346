"""Reads scopes and their settings from the names and attributes of ONNX nodes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnx import NodeProto

from ipu_kit.errors import ModelError
from ipu_kit.graph.ir import Node, Scope
from ipu_kit.graph.onnx_import import read_attribute
from ipu_kit.strategy.name_scope import BUILDER_KEY_PREFIX
from ipu_kit.strategy.scope_settings import validate_settings

_OUTLINE = "__outline"
_PLACEMENT = {"__ipu_number": "ipu", "__pipeline_stage": "stage"}
# torch's dynamo exporter lists here the enclosing modules' paths, and then the node's own name.
_DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"


class NodeScopes:
    """Gives each node its scope. Nodes with the same path and settings share one."""

    def __init__(self) -> None:
        self._root = Scope()
        self._links: dict[tuple[Scope, str, str], Scope] = {}

    def __call__(self, node: NodeProto) -> Scope:
        attrs = {item.name: read_attribute(item) for item in node.attribute if item.name.startswith("__")}
        stored = {
            _components(key[len(BUILDER_KEY_PREFIX) :]): text for key, text in _outline(attrs, ours=True)
        }
        path = _path(node)
        scope = self._link(self._root, "", stored[()]) if () in stored else self._root
        for depth, name in enumerate(path, 1):
            scope = self._link(scope, name, stored.get(path[:depth], "{}"))
        placement = {setting: attrs[key] for key, setting in _PLACEMENT.items() if key in attrs}
        return self._link(scope, "", json.dumps(placement, default=str)) if placement else scope

    def _link(self, parent: Scope, name: str, settings: str) -> Scope:
        if (parent, name, settings) not in self._links:
            where = ".".join(filter(None, [*parent.path, name])) or "the model"
            try:
                values = dict(json.loads(settings))
            except (TypeError, ValueError):
                raise ModelError(f"The settings stored for {where} are damaged: {settings!r}.") from None
            self._links[parent, name, settings] = Scope(name, parent, validate_settings(values))
        return self._links[parent, name, settings]


def without_scope_attributes(node: Node) -> Node:
    attrs = {key: value for key, value in node.attrs.items() if key != _OUTLINE and key not in _PLACEMENT}
    if others := [text for pair in _outline(node.attrs, ours=False) for text in pair]:
        attrs[_OUTLINE] = others
    return replace(node, attrs=attrs)


def _outline(attrs: Mapping[str, Any], *, ours: bool) -> list[tuple[str, str]]:
    flat = attrs.get(_OUTLINE, ())
    return [
        (key, text) for key, text in zip(flat[::2], flat[1::2]) if key.startswith(BUILDER_KEY_PREFIX) == ours
    ]


def _path(node: NodeProto) -> tuple[str, ...]:
    for entry in node.metadata_props:
        if entry.key == _DYNAMO_SCOPES and len(names := re.findall(r"'([^']*)'", entry.value)) > 1:
            return _components(names[-2])
    return _components(node.name.rpartition("/")[0])


def _components(prefix: str) -> tuple[str, ...]:
    path: list[str] = []
    previous: list[str] = []
    for part in filter(None, prefix.split("/")):
        names = [name for name in part.split(".") if name]
        # torch's exporter repeats a container's name in its numbered children: blocks/blocks.2.
        repeats = len(names) > len(previous) and names[: len(previous)] == previous
        path += names[len(previous) :] if repeats else names
        previous = names
    return tuple(path)
