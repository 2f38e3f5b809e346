"""Sharding propagation: spreads the shardings of a few weights over the graph, forwards and then in reverse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.prune import reads
from ipu_kit.parallel.mesh import DimsMapping, Mesh
from ipu_kit.parallel.node_rules import BIAS_INPUT, node_notation, shape_of
from ipu_kit.parallel.spmd import WHOLE, ShardingError, TensorSpec
from ipu_kit.parallel.spmd.infer import propagate_backward, propagate_forward


@dataclass(frozen=True)
class Split:
    """How one operator is cut: the specs of its inputs and outputs."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    @property
    def mesh_dims(self) -> set[int]:
        return {dim for spec in (*self.inputs, *self.outputs) for dim in spec.mesh_dims}


@dataclass
class Sharding:
    """The operators and tensors that are cut. A partial result is summed at once, so no tensor is partial."""

    splits: dict[Node, Split] = field(default_factory=dict)
    mappings: dict[str, DimsMapping] = field(default_factory=dict)


def propagate(graph: Graph, mesh: Mesh, pins: Mapping[str, DimsMapping], *, pipelined: bool) -> Sharding:
    """Cut what follows from `pins`, which maps initializers to their dims_mapping."""
    fixed = set(pins)
    while True:
        attempt = _Propagation(graph, mesh, pins, fixed, pipelined)
        attempt.forward()
        attempt.reverse()
        # A parameter whose readers disagree cannot follow them all. It stays whole, and they adapt.
        contested = attempt.contested()
        if not contested:
            return attempt.result
        fixed |= contested


class _Propagation:
    def __init__(
        self, graph: Graph, mesh: Mesh, pins: Mapping[str, DimsMapping], fixed: set[str], pipelined: bool
    ) -> None:
        self.result = Sharding(mappings={name: pin for name, pin in pins.items() if _is_cut(pin)})
        self._graph, self._mesh, self._pipelined = graph, mesh, pipelined
        data_nodes = set(graph.data_nodes())
        self._homes = {name: node.placement for node in data_nodes for name in node.outputs}
        parameters = (entry.layout.tensors for entry in graph.state.values() if entry.is_parameter)
        # Both sets take in whatever is computed from their members without an input.
        self._parameters = {tensor for tensors in parameters for tensor in tensors} | set(pins)
        self._fixed = set(fixed)
        for node in graph.nodes:
            for members in (self._parameters, self._fixed):
                if node not in data_nodes and not members.isdisjoint(node.inputs):
                    members.update(filter(None, node.outputs))

    def forward(self) -> None:
        for node in self._graph.nodes:
            given = [self._spec(name, cut=self._reaches(name, node)) for name in node.inputs]
            notation = any(spec.mesh_dims for spec in given) and node_notation(self._graph, node)
            if not notation:
                continue
            # Where activations and weights disagree, the weights keep their sharding.
            weights_only = [self._spec(name, cut=name in self._parameters) for name in node.inputs]
            for inputs in (given, weights_only):
                with suppress(ShardingError):
                    if self._adopt(node, Split(*propagate_forward(notation, self._mesh.shape, inputs))):
                        break

    def reverse(self) -> None:
        """Cut each whole operator and parameter whose readers all want the same blocks."""
        graph = self._graph
        wanted: dict[str, set[DimsMapping]] = defaultdict(set)
        for port in graph.outputs:
            wanted[port.tensor].add(self._whole(port.tensor))
        for node in reversed(graph.nodes):
            if node not in self.result.splits:
                self._follow_readers(node, [self._agreed(name, wanted[name]) for name in node.outputs])
            split = self.result.splits.get(node)
            if split is None:
                for name in filter(graph.types.__contains__, reads(node)):
                    wanted[name].add(self._whole(name))
                continue
            for name, spec in zip(node.inputs, split.inputs):
                wanted[name].add(tuple(spec.dims_mapping) if self._reaches(name, node) else self._whole(name))
        for name in (graph.weights.keys() & self._parameters) - self._fixed:
            self._record(name, self._agreed(name, wanted[name]).dims_mapping)

    def contested(self) -> set[str]:
        return {
            name
            for node, split in self.result.splits.items()
            for name, spec in zip(node.inputs, split.inputs)
            if name in self._parameters and spec != self._spec(name)
        } - self._fixed

    def _follow_readers(self, node: Node, outputs: list[TensorSpec]) -> None:
        notation = any(spec.mesh_dims for spec in outputs) and node_notation(self._graph, node)
        if notation:
            inputs = [self._spec(name) for name in node.inputs]
            with suppress(ShardingError):
                self._adopt(node, Split(*propagate_backward(notation, self._mesh.shape, inputs, outputs)))

    def _adopt(self, node: Node, split: Split) -> bool:
        if not split.mesh_dims or not all(
            self._suits(node, split, index) for index in range(len(node.inputs))
        ):
            return False
        self.result.splits[node] = split
        for name, spec in zip(node.outputs, split.outputs):
            self._record(name, spec.dims_mapping)
        return True

    def _suits(self, node: Node, split: Split, index: int) -> bool:
        name, spec = node.inputs[index], split.inputs[index]
        if name in self._fixed and spec != self._spec(name):
            return False
        if not self._pipelined or name not in self._parameters:
            return True
        # A pipeline cannot read one block of a weight from several IPUs.
        skipped = split.outputs[0].partial if index == BIAS_INPUT.get(node.op) else []
        return split.mesh_dims.difference(skipped) == set(spec.mesh_dims)

    def _reaches(self, name: str, reader: Node) -> bool:
        """A sharding does not cross a cut, where it would take IPUs that nobody asked for."""
        return self._homes.get(name, reader.placement) == reader.placement

    def _record(self, name: str, mapping: Sequence[int]) -> None:
        if _is_cut(mapping):
            self.result.mappings[name] = tuple(mapping)

    def _agreed(self, name: str, wanted: set[DimsMapping]) -> TensorSpec:
        return TensorSpec(shape_of(self._graph, name), min(wanted) if len(wanted) == 1 else self._whole(name))

    def _spec(self, name: str, *, cut: bool = True) -> TensorSpec:
        whole = self._whole(name)
        return TensorSpec(
            shape_of(self._graph, name), self.result.mappings.get(name, whole) if cut else whole
        )

    def _whole(self, name: str) -> DimsMapping:
        return (WHOLE,) * len(shape_of(self._graph, name))


def _is_cut(mapping: Sequence[int]) -> bool:
    return any(dim != WHOLE for dim in mapping)
