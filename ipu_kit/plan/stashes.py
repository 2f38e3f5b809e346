"""Pipeline stashes: the tensors that PopART holds once for each micro-batch in flight, by its transform's rules.

Of N stages, stage s has its backward pass in stage 2(N-1)-s. Whatever one IPU uses in two stages is stashed, unless it
is a variable or a constant. A view is a tensor like any other, with a stash of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from ipu_kit.graph import ops
from ipu_kit.graph.factors import held_factor
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.recompute import ATTRIBUTE, CHECKPOINT, stages_that_wait_for_last
from ipu_kit.graph.tied_tables import sparse_readers
from ipu_kit.plan.buffers import Buffers
from ipu_kit.plan.operators import hidden_bytes, saved_tensors

_SEED_BYTES = 8


@dataclass(frozen=True)
class Stash:
    node: Node  # the first that needs it
    size: int  # for one micro-batch
    depth: int


class Stashes:
    """`positions` gives each node's stage, and `mode` is the session's `auto_recomputation`."""

    def __init__(
        self,
        graph: Graph,
        buffers: Buffers,
        positions: Mapping[Node, int],
        with_gradient: Collection[str],
        mode: str | None,
        *,
        scales_loss: bool,
    ) -> None:
        self._graph, self._buffers, self._positions = graph, buffers, positions
        self._with_gradient, self._mode = set(with_gradient), mode
        self._scales_loss = scales_loss
        self._last = max(positions.values(), default=0)
        self._consumers = graph.consumers()
        self._varying = graph.downstream(
            [*graph.weights, *(port.tensor for port in graph.inputs)]
            + [name for node in graph.nodes if node.op in ops.RANDOM for name in node.outputs]
        ) - set(graph.weights)

    def __iter__(self) -> Iterator[Stash]:
        yield from self._waiting_gradients()
        if self._mode == "Pipeline":
            waiting = stages_that_wait_for_last(self._graph, scales_loss=self._scales_loss)
            yield from self._recomputation_roots(self._last - min(waiting, default=self._last) + 1)
        else:
            yield from self._activations()

    def _depth(self, node: Node) -> int:
        return 2 * (self._last - self._positions[node]) + 1

    def _held(self, node: Node) -> Iterator[tuple[str, bool]]:
        """What the node's gradient reads, and whether as a copy of its own."""
        if not self._with_gradient.isdisjoint(node.outputs):
            for name in dict.fromkeys(saved_tensors(self._graph, node, self._with_gradient)):
                held, is_copy = held_factor(self._graph, self._buffers.producers, node, name)
                if held in self._varying or (is_copy and held in self._graph.weights):
                    yield held, is_copy

    def _activations(self) -> Iterator[Stash]:
        """Without Pipeline recomputation: what the gradients read, and what a later stage of the IPU reads."""
        uses: dict[tuple[str, int], list[tuple[int, Node]]] = defaultdict(list)
        own: list[tuple[str, Stash]] = []
        for node, position in self._positions.items():
            ipu, depth = node.placement.ipu, self._depth(node)
            for name in self._varying.intersection((*node.inputs, *node.outputs)):
                uses[name, ipu].append((position, node))
            for name, is_copy in self._held(node):
                if is_copy:
                    own.append((name, Stash(node, self._buffers.size(name), depth)))
                else:
                    uses[name, ipu].append((position + depth - 1, node))
            if self._mode is None and not self._with_gradient.isdisjoint(node.outputs):
                gates = int(hidden_bytes(self._graph, node) * self._buffers.row_share)
                own.append(("", Stash(node, gates + _SEED_BYTES * (node.op in ops.RANDOM), depth)))
        shared = {}
        for (name, ipu), found in uses.items():
            first, (last, node) = min(stage for stage, _ in found), max(found, key=lambda use: use[0])
            shared[name, ipu] = Stash(node, self._buffers.size(name), last - first + 1)
        if self._mode is None:
            yield from (*shared.values(), *(stash for _, stash in own))
            return
        # The other modes keep only the first of these on each path from a stage's inputs.
        stashed = {key for key, stash in shared.items() if stash.depth > 1 or self._last == 0}
        kept = self._before_first(stashed, {(name, stash.node) for name, stash in own})
        yield from (shared[key] for key in stashed & kept)
        yield from (stash for name, stash in own if (name, stash.node.placement.ipu) in kept - stashed)

    def _before_first(
        self, stashed: set[tuple[str, int]], copied: set[tuple[str, Node]]
    ) -> set[tuple[str, int]]:
        """The tensors that cannot be recomputed from `stashed` or `copied`, and those that leave their IPU."""
        kept: set[tuple[str, int]] = set()
        for node in self._graph.nodes:
            ipu = node.placement.ipu
            inputs = {(name, ipu) for name in self._varying.intersection(node.inputs)}
            kept.update(key for key in inputs if self._arrives(key[0], node))
            leaves = any(each.placement.ipu != ipu for name in node.outputs for each in self._consumers[name])
            if leaves or any((name, node) not in copied for name, _ in (inputs & kept) - stashed):
                kept.update((name, ipu) for name in node.outputs)
        return kept

    def _arrives(self, name: str, reader: Node) -> bool:
        producer = self._buffers.producers.get(name)
        return producer is None or producer.placement.ipu != reader.placement.ipu

    def _recomputation_roots(self, last_depth: int) -> Iterator[Stash]:
        """Each stage's inputs and checkpoints, if a gradient there depends on them, even through other checkpoints.

        The last stage's count as well, for `last_depth`, where a gradient from there waits for a later stage.
        """
        needed: dict[tuple[str, int], Node] = {}
        seeded: dict[int, Node] = {}
        for node in reversed(self._graph.nodes):
            position = self._positions[node]
            needed.update({(name, position): node for name, _ in self._held(node)})
            is_differentiated = not self._with_gradient.isdisjoint(node.outputs)
            feeds = any((name, position) in needed for name in node.outputs)
            if feeds or (is_differentiated and position == self._last and last_depth > 1):
                needed.update({(name, position): node for name in self._varying.intersection(node.inputs)})
            if node.op in ops.RANDOM and (feeds or is_differentiated):
                seeded[position] = node

        def depth(node: Node) -> int:
            return last_depth if self._positions[node] == self._last else self._depth(node)

        for (name, _), node in needed.items():
            producer = self._buffers.producers.get(name)
            is_checkpoint = producer is not None and producer.attrs.get(ATTRIBUTE) == CHECKPOINT
            if name in self._varying and (is_checkpoint or self._arrives(name, node)):
                yield Stash(node, self._buffers.size(name), depth(node))
        yield from (Stash(node, _SEED_BYTES, depth(node)) for node in seeded.values())

    def _waiting_gradients(self) -> Iterator[Stash]:
        """The shares of a gradient are summed when the last is ready, in the stage of the first reader."""
        sparse = sparse_readers(self._graph)
        for name in self._with_gradient:
            readers = [
                node
                for node in self._consumers[name]
                if node not in sparse and not self._with_gradient.isdisjoint(node.outputs)
            ]
            if not readers:
                continue
            first = min(readers, key=self._positions.__getitem__)
            waits = [(node, first) for node in readers]
            if name in self._buffers.producers:
                waits.append((first, self._buffers.producers[name]))
            for source, sink in waits:
                depth = self._positions[source] - self._positions[sink] + 1
                if depth > 1 and source.placement.ipu == sink.placement.ipu:
                    yield Stash(source, self._buffers.size(name), depth)
