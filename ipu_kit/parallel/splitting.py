"""SPMD partitioning: runs each cut operator block by block, with the sums, concats and slices in between."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from typing import Dict

from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph, Node, Placement, TensorType
from ipu_kit.graph.ops import RESHAPES
from ipu_kit.graph.prune import reads
from ipu_kit.graph.relayout import relayout
from ipu_kit.graph.state import Blocks
from ipu_kit.parallel.mesh import Device, DimsMapping, Mesh, block_shape
from ipu_kit.parallel.node_rules import BIAS_INPUT
from ipu_kit.parallel.ordering import group_by_ipu
from ipu_kit.parallel.propagation import Sharding, Split
from ipu_kit.parallel.spmd import WHOLE, TensorSpec
from ipu_kit.spec import GRAPHCORE_DOMAIN

Pieces = Dict[Device, str]


def split_graph(graph: Graph, mesh: Mesh, sharding: Sharding) -> Graph:
    """A whole tensor keeps its name. The block of device k runs k IPUs past the operator's own."""
    splitter = _Splitter(graph, mesh, sharding)
    result = splitter.emitter.graph
    relayout(result, {name: splitter.cut_weight(name) for name in graph.weights if name in sharding.mappings})
    outputs = {port.tensor for port in graph.outputs} | {graph.loss}
    enclosing: dict[Node, Placement] = {}
    for node in graph.nodes:
        start = len(result.nodes)
        splitter.add(node)
        for name in filter(outputs.__contains__, (*node.inputs, *node.outputs)):
            splitter.make_whole(name)
        enclosing.update(dict.fromkeys(result.nodes[start:], node.placement))
    for port in graph.outputs:
        splitter.make_whole(port.tensor)
    result.nodes = group_by_ipu(result, enclosing)
    return splitter.emitter.finish()


class _Splitter:
    def __init__(self, graph: Graph, mesh: Mesh, sharding: Sharding) -> None:
        self.emitter = Emitter(graph)
        self._graph, self._mesh, self._sharding = graph, mesh, sharding
        self._pieces: dict[tuple[str, DimsMapping], Pieces] = {}
        self._node = Node("", (), ())

    def cut_weight(self, name: str) -> Blocks:
        result, mapping = self.emitter.graph, self._sharding.mappings[name]
        weight, type_ = result.weights.pop(name), result.types[name]
        pieces = {device: f"{name}@block{index}" for index, device in enumerate(self._mesh.devices(mapping))}
        blocks = {piece: self._mesh.block(type_.shape, mapping, device) for device, piece in pieces.items()}
        for piece, block in blocks.items():
            result.weights[piece] = replace(
                weight, value=None if weight.value is None else weight.value[block]
            )
            result.types[piece] = TensorType(type_.dtype, block_shape(block))
        self._pieces[name, mapping] = pieces
        return Blocks(type_.shape, blocks)

    def add(self, node: Node) -> None:
        self._node = node
        split = self._sharding.splits.get(node)
        if split is None:
            for name in reads(node):
                self.make_whole(name)
            self.emitter.keep(node)
            return
        inputs = [
            self._fetch(name, tuple(spec.dims_mapping)) for name, spec in zip(node.inputs, split.inputs)
        ]
        results = {device: self._run(split, inputs, device) for device in self._mesh.devices(split.mesh_dims)}
        for index, (name, spec) in enumerate(zip(node.outputs, split.outputs)):
            pieces = {device: outputs[index] for device, outputs in results.items()}
            self._pieces[name, tuple(spec.dims_mapping)] = self._sum(name, spec, pieces)

    def make_whole(self, name: str) -> None:
        if name in self._sharding.mappings:
            self._fetch(name, (WHOLE,) * len(self._sharding.mappings[name]))

    def _on(self, device: Device) -> Emitter:
        home = self._node.placement
        placement = replace(home, ipu=home.ipu + self._mesh.ipu_offset(device))
        return self.emitter.at(replace(self._node, placement=placement))

    def _fetch(self, name: str, mapping: DimsMapping) -> Pieces:
        """The blocks of `name` under `mapping`. Axes that are cut otherwise are joined first, then sliced."""
        if (name, mapping) not in self._pieces:
            held = self._sharding.mappings.get(name, (WHOLE,) * len(mapping))
            shared = tuple(dim if dim == other else WHOLE for dim, other in zip(mapping, held))
            if shared != mapping:
                pieces = self._slice(name, shared, mapping)
            elif held != mapping:
                pieces = self._concat(name, held, mapping)
            else:
                pieces = {self._mesh.devices(())[0]: name}
            self._pieces[name, mapping] = pieces
        return self._pieces[name, mapping]

    def _slice(self, name: str, source: DimsMapping, mapping: DimsMapping) -> Pieces:
        """Slices where the source is, so that only the block is copied."""
        larger, pieces = self._fetch(name, source), {}
        for device in self._mesh.devices(mapping):
            holder = self._mesh.holder(device, source)
            piece = larger[holder]
            for axis, span in enumerate(self._mesh.block(self._graph.types[name].shape, mapping, device)):
                if mapping[axis] != source[axis]:
                    piece = self._on(holder).slice(piece, axis, span.start, span.stop)
            pieces[device] = piece
        return pieces

    def _concat(self, name: str, held: DimsMapping, mapping: DimsMapping) -> Pieces:
        axis = next(axis for axis, dim in enumerate(held) if dim != mapping[axis])
        smaller = self._fetch(name, (*mapping[:axis], held[axis], *mapping[axis + 1 :]))
        return self._combine("Concat", name, mapping, smaller, axis=axis)

    def _sum(self, name: str, spec: TensorSpec, pieces: Pieces) -> Pieces:
        return self._combine("Sum", name, tuple(spec.dims_mapping), pieces) if spec.partial else pieces

    def _combine(self, op: str, name: str, mapping: DimsMapping, pieces: Pieces, **attrs: int) -> Pieces:
        """Apply `op` to the pieces that make up each block of `name` under `mapping`."""
        groups: dict[Device, list[str]] = defaultdict(list)
        for device, piece in pieces.items():
            groups[self._mesh.holder(device, mapping)].append(piece)
        outputs = [name] if len(groups) == 1 else 1
        return {
            device: self._on(device).multi_op(op, group, outputs, **attrs)[0]  # type: ignore[arg-type]
            for device, group in groups.items()
        }

    def _run(self, split: Split, pieces: list[Pieces], device: Device) -> list[str]:
        """The current operator on one device's blocks."""
        node, mesh, emitter = self._node, self._mesh, self._on(device)
        inputs = [held[mesh.holder(device, spec.dims_mapping)] for held, spec in zip(pieces, split.inputs)]
        source, result = split.inputs[0], split.outputs[0]
        if node.op in (*RESHAPES, "Expand"):
            shape = block_shape(mesh.block(result.shape, result.dims_mapping, device))
            return [(emitter.expand if node.op == "Expand" else emitter.reshape)(inputs[0], shape)]
        if node.op == "Gather" and result.partial:
            rows = mesh.block(source.shape, source.dims_mapping, device)[0]
            return [_gather_rows(emitter, node, inputs[0], inputs[1], rows, source.shape[0])]
        if node.op in BIAS_INPUT and any(device[dim] for dim in result.partial):
            inputs = inputs[: BIAS_INPUT[node.op]]
        outputs = emitter.multi_op(node.op, inputs, len(node.outputs), domain=node.domain, **node.attrs)
        if node.op == "ReduceMean" and result.partial:
            count = emitter.type(inputs[0]).size / emitter.type(outputs[0]).size
            share = count / (math.prod(source.shape) / math.prod(result.shape))
            return [emitter.op("Scale", outputs, domain=GRAPHCORE_DOMAIN, scale=share)]
        return outputs


def _gather_rows(emitter: Emitter, node: Node, block: str, ids: str, rows: slice, total: int) -> str:
    """Look `ids` up in a block of a table's rows, with zeros for those that belong to other blocks.

    The end blocks are open outwards, so an id outside the table is as wrong as it is without blocks.
    """
    ids = emitter.cast(ids, "int32")
    tests = []
    if rows.start > 0:
        tests.append(emitter.op("Greater", [ids, emitter.constant(rows.start - 1)]))
    if rows.stop < total:
        tests.append(emitter.op("Less", [ids, emitter.constant(rows.stop)]))
    held = emitter.op("And", tests) if len(tests) > 1 else tests[0]
    local = emitter.op("Sub", [ids, emitter.constant(rows.start)]) if rows.start else ids
    local = emitter.op("Mul", [local, emitter.cast(held, "int32")])
    found = emitter.op("Gather", [block, local], **node.attrs)
    mask = emitter.reshape(emitter.cast(held, emitter.type(block).dtype), [*emitter.type(ids).shape, 1])
    return emitter.op("Mul", [found, mask])
