"""Alias analysis: which tensors share memory, and how much each takes."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.ops import MAYBE_VIEWS, VIEWS
from ipu_kit.graph.updates import UPDATE


class Buffers:
    """A buffer is named after the tensor that owns it. Weights, constants and their views have none."""

    def __init__(self, graph: Graph, row_share: float, replayed: Collection[Node] = ()) -> None:
        self.producers = graph.producers()
        self._graph, self.row_share = graph, row_share
        self._owners = {port.tensor: port.tensor for port in graph.inputs}
        self._streamed = set(self._owners)
        for node in graph.nodes:
            outputs = list(filter(None, node.outputs))
            if not self._streamed.isdisjoint(node.inputs):
                self._streamed.update(outputs)
            source = self._owners.get(node.inputs[0]) if node.inputs else None
            is_checkpoint = node not in replayed and self.producers.get(source or "") in replayed
            if node.op == UPDATE:  # Its result is the variable.
                continue
            is_view = node.op in VIEWS or (node.op == "Concat" and len(node.inputs) == 1)
            is_view |= node.op == "Slice" and node.inputs[0] in graph.weights
            if not is_view or is_checkpoint:
                self._owners.update(zip(outputs, outputs))
            elif source is not None:
                self._owners[outputs[0]] = source

    def of(self, tensors: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(self._owners[name] for name in tensors if name in self._owners))

    def made_by(self, node: Node) -> list[str]:
        return [name for name in node.outputs if self._owners.get(name) == name]

    def size(self, tensor: str) -> int:
        size = self._graph.types[tensor].nbytes
        return int(size * self.row_share) if tensor in self._streamed else size

    def least_size(self, buffer: str) -> int:
        """0 if the compiler could alias the buffer, or derive it from the weights again."""
        producer = self.producers.get(buffer)
        is_avoidable = buffer not in self._streamed or (producer is not None and producer.op in MAYBE_VIEWS)
        return 0 if is_avoidable else self.size(buffer)
