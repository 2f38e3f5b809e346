"""Means over the targets that count, such as a cross-entropy with ignored labels.

Each micro-batch divides by its own count. To weigh the targets of several equally, the host must know those counts
before the device runs, so it evaluates the few nodes that lead from the inputs to them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Mapping

import numpy as np

from ipu_kit.graph import folding, ops
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import INTERNAL_PORT, Graph, Node, Port, TensorType
from ipu_kit.graph.shapes import Operands

Arrays = Mapping[str, np.ndarray]

_REARRANGING = ops.RESHAPES | {"Cast", "Identity", "Transpose"}
_SAME_SCALAR = _REARRANGING | {"ReduceMean", "ReduceSum"}
_ADDING = frozenset({"Add", "Neg", "Scale", "Sub", "Sum"})
_WEIGHT_PORT = f"{INTERNAL_PORT}weight of "


class Mean:
    """An Nll with an ignored label, or a division by a sum over the inputs, such as `mask.sum()`."""

    def __init__(self, graph: Graph, node: Node, sums: Sequence[str] = ()) -> None:
        self.node, self.ignored = node, node.attrs.get("ignoreIndex")
        self._graph, self._sums = graph, sums
        self._counting = _upstream(graph, sums or [node.inputs[1]])
        self._dividing = _upstream(graph, [node.inputs[1]], stop=sums) if sums else []
        read = {node.inputs[1], *(name for each in self._counting for name in each.inputs)}
        self.inputs = [port for port in graph.inputs if port.tensor in read]
        self.is_countable = read.isdisjoint(graph.weights) and all(
            folding.can_fold(each.op, each.domain) for each in (*self._counting, *self._dividing)
        )
        self._reads_labels = (
            not sums and len(self.inputs) == 1 and all(each.op in _REARRANGING for each in self._counting)
        )

    def totals(self, streams: Arrays, count: int) -> np.ndarray:
        """What the divisor is made of, in a row for each of the `count` micro-batches in `streams`."""
        if self._reads_labels:  # The usual case, at a fraction of the cost.
            labels = streams[self.inputs[0].tensor].reshape(count, 1, -1).astype(np.int64, copy=False)
            return (labels != self.ignored).sum(2)
        types = self._graph.types
        stacked = {
            port.tensor: streams[port.tensor].reshape(count, *types[port.tensor].shape)
            for port in self.inputs
        }
        return np.array(
            [self._totals({name: each[n] for name, each in stacked.items()}) for n in range(count)]
        )

    def _totals(self, inputs: Arrays) -> list[float]:
        types = self._graph.types
        values = self._evaluate(self._counting, {n: x.astype(types[n].dtype) for n, x in inputs.items()})
        if self._sums:
            return [values[name].item() for name in self._sums]
        return [(values[self.node.inputs[1]] != self.ignored).sum()]

    def divisor(self, totals: np.ndarray) -> float:
        if not self._sums:
            return max(int(totals[0]), 1)
        types = self._graph.types
        sums = {name: np.full(types[name].shape, x, types[name].dtype) for name, x in zip(self._sums, totals)}
        return float(self._evaluate(self._dividing, sums)[self.node.inputs[1]].item())

    def _evaluate(self, nodes: Sequence[Node], given: Arrays) -> dict[str, np.ndarray]:
        values, types = {**self._graph.constants, **given}, self._graph.types
        for node in nodes:
            operands = Operands([*map(types.get, node.inputs)], [*map(values.get, node.inputs)], node.attrs)
            results = folding.fold(node.op, node.domain, operands, [types[name] for name in node.outputs])
            values.update(zip(node.outputs, results))
        return values


def mean_behind(graph: Graph, tensor: str) -> Mean | None:
    """The mean that `tensor` is, if it is one that the host can count."""
    producers = graph.producers()
    node = producers.get(tensor)
    while node and node.op in _SAME_SCALAR and graph.types[node.inputs[0]].size == 1:
        node = producers.get(node.inputs[0])
    mean = node and _as_mean(graph, producers, node)
    return mean if mean and mean.is_countable else None


def countable_means_in(graph: Graph, tensor: str | None) -> list[Mean]:
    return [mean for mean in _means_in(graph, tensor) if mean.is_countable]


def _means_in(graph: Graph, tensor: str | None) -> list[Mean]:
    """Those of which `tensor` is a weighted sum."""
    producers, found = graph.producers(), {}

    def visit(name: str) -> None:
        node = producers.get(name)
        if node is None or node in found or graph.types[name].size != 1:
            return
        found[node] = _as_mean(graph, producers, node)
        if found[node] is None:
            for term in _linear_inputs(graph, node):
                visit(term)

    visit(tensor or "")
    return [mean for mean in found.values() if mean]


def are_proportional(counts: Sequence[float], weights: Sequence[float]) -> bool:
    """Whether means over `counts` targets, averaged with `weights`, give the mean over all of them."""
    return np.allclose(np.multiply(counts, sum(weights)), np.multiply(weights, sum(counts)))


def weigh_means(graph: Graph) -> Graph:
    """Multiply each mean in the loss by a number that the host streams with the micro-batch."""
    means = {mean.node: mean for mean in _means_in(graph, graph.loss)}
    emitter = Emitter(graph)
    for node in graph.nodes:
        if node not in means:
            emitter.keep(node)
        elif means[node].is_countable:
            _weigh(emitter.at(node), node)
        else:
            emitter.keep(node)
            message = "loss_normalization is 'update', but this loss's targets are known only on the device."
            fix = "Compute the targets in the data pipeline and pass them as an input, or use 'micro_batch'."
            emitter.graph.problems.append(node.problem("config", message, fix))
    return emitter.graph


def weighed_means(graph: Graph) -> dict[str, Mean]:
    """After `weigh_means`: each stream of weights, and its mean."""
    producers = graph.producers()
    nodes = {
        port.tensor: producers[port.name[len(_WEIGHT_PORT) :]]
        for port in graph.inputs
        if port.name.startswith(_WEIGHT_PORT)
    }
    return {stream: mean for stream, node in nodes.items() if (mean := _as_mean(graph, producers, node))}


def _weigh(emitter: Emitter, node: Node) -> None:
    graph, type_ = emitter.graph, emitter.type(node.outputs[0])
    mean, stream = emitter.fresh(node.op), emitter.fresh("loss_weight")
    graph.types.update({mean: type_, stream: TensorType(type_.dtype, ())})
    graph.inputs.append(Port(_WEIGHT_PORT + mean, stream, type_.dtype.name))
    emitter.keep(replace(node, outputs=(mean,)))
    emitter.op("Mul", [mean, stream], outputs=node.outputs)


def _linear_inputs(graph: Graph, node: Node) -> Sequence[str]:
    varying = [name for name in node.inputs if name not in graph.constants]
    is_scaling = node.op == "Mul" or (node.op == "Div" and node.inputs[1] in graph.constants)
    return varying if node.op in _ADDING or node.op in _SAME_SCALAR or is_scaling else ()


def _as_mean(graph: Graph, producers: Mapping[str, Node], node: Node) -> Mean | None:
    if node.op == "Nll" and node.attrs.get("reduction") == "Mean":
        return None if node.attrs.get("ignoreIndex") is None else Mean(graph, node)
    if node.op != "Div" or graph.types[node.outputs[0]].size != 1:
        return None

    def sums(name: str) -> Iterator[str]:
        """An empty name where something else than a sum reduces the rows."""
        producer = producers.get(name)
        if producer and producer.op == "ReduceSum" and graph.types[name].size == 1:
            yield name
        elif producer and graph.types[name].size == 1:
            for source in filter(None, producer.inputs):
                yield from sums(source)
        elif name not in graph.constants:
            yield ""

    found = list(dict.fromkeys(sums(node.inputs[1])))
    mean = Mean(graph, node, found) if found and all(found) else None
    # A divisor that depends on the weights, as in a Dice loss, counts no targets.
    return mean if mean and mean.is_countable else None


def _upstream(graph: Graph, tensors: Sequence[str], stop: Sequence[str] = ()) -> list[Node]:
    needed, nodes = set(tensors).difference(stop), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(name for name in node.inputs if name and name not in stop)
    return nodes[::-1]
