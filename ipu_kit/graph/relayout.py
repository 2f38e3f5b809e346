"""For passes that change how weights are held, as a scope setting asks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.state import Layout, Whole

_VIEWS = frozenset({"Cast", "Detach", "Identity", "Slice", "Split", "Transpose"})


@dataclass(frozen=True)
class Nested:
    """A layout whose initializers are in turn laid out over others."""

    outer: Layout
    inner: Mapping[str, Layout]  # one for each tensor of `outer`

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(tensor for layout in self.inner.values() for tensor in layout.tensors)

    def split(self, whole: np.ndarray) -> dict[str, np.ndarray]:
        parts: dict[str, np.ndarray] = {}
        for tensor, part in self.outer.split(whole).items():
            parts.update(self.inner[tensor].split(part))
        return parts

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.outer.join({tensor: layout.join(parts) for tensor, layout in self.inner.items()})


def relayout(graph: Graph, layouts: Mapping[str, Layout]) -> None:
    """Record in `graph.state` that each initializer named in `layouts` has given way to its layout's."""
    for name, entry in graph.state.items():
        if layouts.keys().isdisjoint(entry.layout.tensors):
            continue
        inner = {tensor: layouts.get(tensor, Whole(tensor)) for tensor in entry.layout.tensors}
        layout = (
            inner[entry.layout.tensor] if isinstance(entry.layout, Whole) else Nested(entry.layout, inner)
        )
        graph.state[name] = replace(entry, layout=layout)


def state_name(graph: Graph, tensor: str) -> str:
    """The model's own name for the weight that the initializer `tensor` holds, wholly or in part."""
    return next((name for name, entry in graph.state.items() if tensor in entry.layout.tensors), tensor)


def weight_behind(graph: Graph, producers: Mapping[str, Node], tensor: str) -> tuple[str, bool] | None:
    """The float matrix weight that `tensor` is a view of, and whether the view is transposed."""
    transposed = False
    while tensor in producers and producers[tensor].op in _VIEWS:
        view = producers[tensor]
        transposed ^= view.op == "Transpose" and list(view.attrs.get("perm", [1, 0])) == [1, 0]
        tensor = view.inputs[0]
    type_ = graph.types[tensor]
    return (
        (tensor, transposed) if tensor in graph.weights and type_.is_float and len(type_.shape) == 2 else None
    )


def unused_settings(graph: Graph, key: str, served: Collection[Node], needs: str) -> list[Problem]:
    """One problem for each pattern or block that sets `key` but holds none of the `served` nodes."""
    # All the nodes under one pattern or block share the setting's very object.
    groups: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.settings.get(key):
            groups[id(node.settings[key])].append(node)
    return [
        Problem(
            "config",
            f"`{key}` has no effect here: the scope holds no {needs}.",
            "Set it on a scope that holds one, or remove it.",
            _common_scope(nodes),
        )
        for nodes in groups.values()
        if not any(node in served for node in nodes)
    ]


def _common_scope(nodes: list[Node]) -> str:
    levels = zip(*(node.scope.path for node in nodes))
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
