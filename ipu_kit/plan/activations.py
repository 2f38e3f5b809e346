"""Saved activations: what training keeps for the backward pass, and what it rebuilds there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping

from ipu_kit.graph.ir import Graph, Node
from ipu_kit.plan.buffers import Buffers
from ipu_kit.plan.groups import Groups
from ipu_kit.plan.loads import Load
from ipu_kit.plan.operators import hidden_bytes, saved_tensors


class Backward:
    """Walks back from the loss. `homes` gives each node's stage, or without pipelining its IPU."""

    def __init__(
        self,
        graph: Graph,
        buffers: Buffers,
        with_gradient: set[str],
        replayed: Collection[Node],
        homes: Mapping[Node, Hashable],
    ) -> None:
        self._graph, self._buffers, self._with_gradient = graph, buffers, with_gradient
        self._replayed, self._homes = replayed, homes
        self.keepers: dict[tuple[str, Hashable], Node] = {}  # the first node in each home that needs a buffer
        self.rerun: set[Node] = set()
        self._rebuilt: set[str] = set()
        self._segments: Groups[Node] = Groups()
        for node in reversed(graph.nodes):
            self._visit(node)

    def has_gradient(self, node: Node) -> bool:
        return not self._with_gradient.isdisjoint(node.outputs)

    def last_segment(self) -> set[Node]:
        """The nodes between the last checkpoint and the loss."""
        loss = self._buffers.producers.get(self._graph.loss or "")
        root = loss and self._segments.find(loss)
        return {node for node in self.rerun if self._segments.find(node) is root}

    def add_to(self, loads: Mapping[Node, Load], row_share: float) -> None:
        buffers = self._buffers
        for (name, _), node in self.keepers.items():
            loads[node].kept += buffers.size(name)
            loads[node].least_kept += buffers.least_size(name)
        segments: dict[Node, Load] = defaultdict(Load)
        for node in self._graph.nodes:
            hidden = int(hidden_bytes(self._graph, node) * row_share) if self.has_gradient(node) else 0
            if node not in self._replayed:
                loads[node].kept += hidden
                continue
            rebuilt = self._rebuilt.intersection(node.outputs)
            loads[node].rebuilt = hidden + sum(map(buffers.size, rebuilt))
            segment = segments[self._segments.find(node)]
            segment.live += loads[node].rebuilt
            segment.least_live += sum(map(buffers.least_size, rebuilt))
        for node in self._replayed:
            segment = segments[self._segments.find(node)]
            loads[node].live, loads[node].least_live = segment.live, segment.least_live

    def _visit(self, node: Node) -> None:
        if self.has_gradient(node):
            for name in self._buffers.of(saved_tensors(self._graph, node, self._with_gradient)):
                if self._require(name, node):
                    self._rebuilt.add(name)
        for name in self._buffers.of(node.inputs) if node in self._replayed else ():
            if self._can_rebuild(name, node):
                self._segments.join(node, self._buffers.producers[name])
            if node in self.rerun:
                self._require(name, node)

    def _can_rebuild(self, buffer: str, reader: Node) -> bool:
        producer = self._buffers.producers.get(buffer)
        return (
            producer is not None
            and producer in self._replayed
            and self._homes[producer] == self._homes[reader]
        )

    def _require(self, buffer: str, reader: Node) -> bool:
        """Have the buffer at hand in the backward pass. Returns whether it is rebuilt there, rather than kept."""
        if self._can_rebuild(buffer, reader):
            self.rerun.add(self._buffers.producers[buffer])
            return True
        self.keepers[buffer, self._homes[reader]] = reader
        return False
