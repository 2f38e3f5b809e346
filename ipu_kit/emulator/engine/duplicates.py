"""Common subexpression elimination, where it changes results: PopART overlooks some attributes."""

from __future__ import annotations

from typing import Collection, Hashable

from ipu_kit import spec
from ipu_kit.emulator.engine.model import Node


class Duplicates:
    def __init__(self) -> None:
        self._first: dict[Hashable, Node] = {}

    def adopt_attributes(self, node: Node, anchors: Collection[str]) -> bool:
        """Make `node` compute what an earlier one does, if PopART would take the two for the same."""
        overlooked = spec.limits(node.op).get("unkeyed", {})
        if not overlooked:
            return False
        named = spec.limits(node.op).get(
            "unkeyed_inputs", ()
        )  # These stay connected, and are compared by name.
        inputs = [
            node.static_inputs[index].tobytes()
            if index in node.static_inputs and index not in named
            else name
            for index, name in enumerate(node.inputs)
        ]
        compared = {
            name: value
            for name, value in node.attributes.items()
            if name not in overlooked and name != "__pipeline_stage"
        }
        first = self._first.setdefault((node.op, *inputs, repr(sorted(compared.items()))), node)
        if first is node or any(name in anchors for name in node.writes):
            return False
        kept = {name: value for name, value in node.attributes.items() if name not in overlooked}
        node.attributes = {
            **kept,
            **{name: first.attributes[name] for name in overlooked.keys() & first.attributes},
        }
        return True
