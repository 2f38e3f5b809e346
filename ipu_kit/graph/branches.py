"""Conditional execution: the nodes that only a marked Where needs move into an If, as the graph is exported.

So the passes and the plan see one flat graph. PopART copies what a branch reads into it, weights included, which
is why there are many small Ifs and not one large one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnx import GraphProto, TensorProto

from ipu_kit import spec
from ipu_kit.graph.dtypes import to_code
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph, Node, Port, TensorType
from ipu_kit.graph.onnx_export import to_onnx
from ipu_kit.graph.ops import SIDE_EFFECTS, VIEWS

_MARK = "__only_if"
_MOST_COPIED_BYTES = 16 * 2**20  # into one If, unless a single node reads more
_LEAST_NEW_BYTES = 2**20  # so that a large weight stays with the small operands of its product


def only_if(emit: Emitter, condition: str, value: str) -> str:
    """`value` if the one element of `condition` is true, and else zeros, without computing it."""
    zero = emit.constant(0, emit.type(value).dtype)
    return emit.op("Where", [condition, value, zero], **{_MARK: 1})  # type: ignore[arg-type]


def wrap_branches(graph: Graph, *, virtual_graphs: bool) -> Graph:
    if not any(_MARK in node.attrs for node in graph.nodes):
        return graph
    conditions, wrapper = _conditions(graph), _Wrapper(graph, virtual_graphs)
    for node in graph.nodes:
        wrapper.add(node, conditions.get(node))
    return wrapper.finish()


def _conditions(graph: Graph) -> dict[Node, str]:
    """For each node that matters only if a condition holds, that condition."""
    wanted: dict[str, set[str | None]] = defaultdict(set, {port.tensor: {None} for port in graph.outputs})
    conditions = {}
    for node in reversed(graph.nodes):
        needs = {need for name in node.outputs for need in wanted[name]}
        condition = needs.pop() if len(needs) == 1 and node.op not in SIDE_EFFECTS else None
        if _MARK in node.attrs:
            condition = node.inputs[0]
            wanted[condition].add(None)
        for name in filter(None, node.inputs):
            wanted[name].add(condition)
        if condition:
            conditions[node] = condition
    return conditions


class _Wrapper:
    def __init__(self, graph: Graph, virtual_graphs: bool) -> None:
        self._source, self._virtual_graphs, self._consumers = graph, virtual_graphs, graph.consumers()
        self._nodes: list[Node] = []
        self._made = {port.tensor for port in graph.inputs}
        self._waiting: dict[str, list[Node]] = {}  # for each condition, the nodes of its next If

    def add(self, node: Node, condition: str | None) -> None:
        if condition not in self._made or self._picks_from_a_table(node):
            condition = None
        for other, nodes in list(self._waiting.items()):
            if other == condition:
                before, after = self._copied_bytes(nodes), self._copied_bytes([*nodes, node])
                is_full = after > max(_MOST_COPIED_BYTES, before + _LEAST_NEW_BYTES)
                closes = is_full or node.placement != nodes[0].placement
            else:
                closes = any(name in node.inputs for each in nodes for name in each.outputs)
            if closes:
                self._close(other)
        if condition is None:
            self._nodes.append(node)
            self._made.update(node.outputs)
        else:
            self._waiting.setdefault(condition, []).append(node)

    def finish(self) -> Graph:
        read = {name for node in self._nodes for name in node.inputs}
        constants = {name: value for name, value in self._source.constants.items() if name in read}
        return replace(self._source.copy(), nodes=self._nodes, constants=constants)

    def _picks_from_a_table(self, node: Node) -> bool:
        """It is cheaper to look a few rows up in every run than to copy their table."""
        types, table = self._source.types, node.inputs[0] if node.inputs else ""
        if node.op != "Gather" or types[node.outputs[0]].size >= types[table].size:
            return False
        return table in self._source.weights or table in self._made

    def _copied_bytes(self, nodes: list[Node]) -> int:
        inside = {name for node in nodes for name in node.outputs}
        read = {name for node in nodes for name in node.inputs if name and name not in inside}
        return sum(self._source.types[name].nbytes for name in read)

    def _close(self, condition: str) -> None:
        nodes, source = self._waiting.pop(condition), self._source
        made = [name for node in nodes for name in node.outputs if name]
        if all(node.op in VIEWS for node in nodes):  # They cost less than an If.
            self._nodes += nodes
            self._made.update(made)
            return
        nodes = [
            replace(node, op="Identity", inputs=node.inputs[1:2], attrs={}) if _MARK in node.attrs else node
            for node in nodes
        ]
        inside = set(made)
        results = [
            name
            for name in made
            if any(inside.isdisjoint(reader.outputs) for reader in self._consumers[name])
        ]
        own = [*made, *(name for node in nodes for name in node.inputs if name in source.constants)]
        zeros = [
            Node(
                "Init",
                (),
                (name,),
                _zeros(source.types[name]),
                spec.GRAPHCORE_DOMAIN,
                placement=nodes[0].placement,
            )
            for name in results
        ]
        number = len(self._nodes)
        attrs = {
            "then_branch": self._branch(f"then_branch_{number}", f"@if{number}", nodes, own, results),
            "else_branch": self._branch(f"else_branch_{number}", f"@else{number}", zeros, results, results),
        }
        self._nodes.append(
            replace(nodes[0], op="If", domain="", inputs=(condition,), outputs=tuple(results), attrs=attrs)
        )
        self._made.update(results)

    def _branch(
        self, title: str, suffix: str, nodes: list[Node], own: list[str], results: list[str]
    ) -> GraphProto:
        """ONNX lets no name inside a branch repeat one outside it, and PopART lets none contain its title."""
        source, names = self._source, {name: name + suffix for name in own}
        graph = Graph(
            nodes=[_renamed(node, names) for node in nodes],
            outputs=[Port(name, names[name], "") for name in results],
            types={new: source.types[old] for old, new in names.items()},
            constants={new: source.constants[old] for old, new in names.items() if old in source.constants},
        )
        branch = to_onnx(graph, virtual_graphs=self._virtual_graphs).graph
        branch.name = title
        return branch


def _renamed(node: Node, names: Mapping[str, str]) -> Node:
    inputs, outputs = (tuple(names.get(name, name) for name in side) for side in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs)


def _zeros(type_: TensorType) -> dict[str, Any]:
    """The attributes of an Init. A constant of this size would take tile memory all the time."""
    data_type = spec.popart_api()["enums"]["DataType"][TensorProto.DataType.Name(to_code(type_.dtype))]
    return {"shape": list(type_.shape), "data_type": data_type, "init_type": 1, "tensor_type": 0}
