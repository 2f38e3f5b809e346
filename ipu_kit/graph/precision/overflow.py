"""Range checks: the weights and inputs that the device keeps in fp16, against the values that they are given."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ipu_kit.errors import Problem, warn
from ipu_kit.graph import ops
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.precision.values import HALF, SMALLEST_HALF, magnitude

_ROUNDS_TO_INFINITY = 65520.0


class HalfRange:
    def __init__(self, graph: Graph) -> None:
        consumers = graph.consumers()
        self._graph = graph
        self._readers: dict[str, Node] = {}  # for each tensor that meets fp16, an operator at which it does
        for name in (*graph.weights, *(port.tensor for port in graph.inputs)):
            reader = _half_reader(graph, consumers, name)
            if reader is not None:
                self._readers[name] = reader

    def __contains__(self, tensor: str) -> bool:
        return tensor in self._readers

    def problem(self, tensor: str, what: str, value: np.ndarray) -> Problem | None:
        """`what` names the tensor for the user. One that would vanish altogether only draws a warning."""
        if tensor not in self._readers or value.dtype == HALF:
            return None
        size, reader = magnitude(value), self._readers[tensor]
        scope = str(reader.scope) or "**"
        fix = (
            f'Scale it, or run what reads it in fp32: `scopes: {{"{scope}": {{"precision": "fp32"}}}}`. '
            "`check --verify` then shows whether the scopes after it need that too."
        )
        if size >= _ROUNDS_TO_INFINITY:
            return reader.problem("dtype", f"{what} reaches {size:.3g}, and fp16 ends at 65,504.", fix)
        if 0 < size <= SMALLEST_HALF / 2:
            warn(str(reader.problem("dtype", f"{what} is too small for fp16, and becomes all zeros.", fix)))
        return None

    def weight_problems(self, state: Mapping[str, np.ndarray | None]) -> list[Problem]:
        """`state` holds whole arrays, under the model's own names."""
        found = []
        for name, value in state.items():
            in_half = [tensor for tensor in self._graph.state[name].layout.tensors if tensor in self]
            if in_half and value is not None:
                found.append(self.problem(in_half[0], f"The weight {name!r}", value))
        return list(filter(None, found))


def _half_reader(graph: Graph, consumers: Mapping[str, list[Node]], name: str) -> Node | None:
    if not graph.types[name].is_float:
        return None
    for node in consumers[name]:
        # The precision pass names its casts with an @. The model's own `half()` overflows as it does in torch.
        if graph.types[name].dtype == HALF or node.outputs[0].startswith(f"{name}@{HALF.name}"):
            return node
        if node.op in ops.VIEWS and (reader := _half_reader(graph, consumers, node.outputs[0])):
            return reader
    return None
