"""Applying one rule to every node of a graph."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any, Callable, Collection, Optional, Sequence

from ipu_kit.emulator.engine.definition import FUSED_DOMAIN, call_of
from ipu_kit.emulator.engine.grouping import varying_tensors
from ipu_kit.emulator.engine.inference import define, output_types
from ipu_kit.emulator.engine.model import Graph, Node, ancestors
from ipu_kit.spec import operator

Rule = Callable[["Rewriter", Node], Optional[Sequence[Node]]]
"""Gives the nodes that replace a node, or None. Nodes that nothing reads any more are dropped afterwards."""


class Rewriter:
    def __init__(self, graph: Graph, keep: Collection[str]) -> None:
        self.graph, self.keep = graph, keep
        self.producers: dict[str, Node] = {}
        self._readers = Counter(name for node in graph.nodes for name in node.reads)

    @cached_property
    def varying(self) -> set[str]:
        return varying_tensors(self.graph)

    @cached_property
    def has_state(self) -> bool:
        return bool(self.graph.updated)

    def producer(self, name: str, *ops: str) -> Node | None:
        """The node that makes a tensor, if it is one of `ops` and may be bypassed."""
        node = self.producers.get(name)
        return node if node and node.op in ops and _is_builtin(node) and name not in self.keep else None

    def private_producer(self, name: str, *ops: str) -> Node | None:
        """As `producer`, if one node alone reads the tensor."""
        return self.producer(name, *ops) if self._readers[name] == 1 else None

    def is_float32(self, name: str) -> bool:
        return self.graph.types[name].dtype.name == "float32"

    def apply(self, rule: Rule) -> Graph:
        graph = self.graph = replace(self.graph, types=dict(self.graph.types))
        nodes: list[Node] = []
        for old in graph.nodes:
            for node in (rule(self, old) if _is_builtin(old) else None) or [old]:
                if node is not old:
                    self._add_types(node, old)
                self.producers.update(dict.fromkeys(node.writes, node))
                nodes.append(node)
        return replace(graph, nodes=ancestors(nodes, self.keep))

    def _add_types(self, node: Node, old: Node) -> None:
        graph = self.graph
        graph.types.update(output_types(node, define(call_of(graph, node))))
        if old.outputs[0] in graph.differentiated and not graph.differentiated.issuperset(node.writes):
            graph.differentiated = graph.differentiated.union(node.writes)


def _is_builtin(node: Node) -> bool:
    """A custom operator may share its name with one of ours."""
    return node.domain == FUSED_DOMAIN or operator(node.op, node.domain) is not None


def fused(op: str, like: Node, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any) -> Node:
    return Node(op, FUSED_DOMAIN, 1, like.name, tuple(inputs), tuple(outputs) or like.outputs, attributes)


def private_name(node: Node, role: str) -> str:
    """A name for a new tensor. The NUL keeps it apart from the model's own."""
    return f"{node.outputs[0]}\0{role}"
