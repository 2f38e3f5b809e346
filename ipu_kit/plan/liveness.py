"""Liveness analysis: which activations exist while each node of the forward pass runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.ops import PRODUCTS
from ipu_kit.plan.buffers import Buffers


def live_bytes(graph: Graph, buffers: Buffers) -> dict[Node, int]:
    """In program order, on the node's own IPU. An operator overwrites an input that ends with it, if it can."""
    ending = _last_uses(graph, buffers)
    held: dict[int, set[str]] = defaultdict(set)
    totals: dict[int, int] = defaultdict(int)
    live = {}
    for node in graph.nodes:
        ipu = node.placement.ipu
        arriving = [name for name in buffers.of((*node.inputs, *node.outputs)) if name not in held[ipu]]
        held[ipu].update(arriving)
        totals[ipu] += sum(map(buffers.size, arriving))
        live[node] = totals[ipu] - _overwritten(node, ending[node], buffers)
        totals[ipu] -= sum(map(buffers.size, ending[node]))
    return live


def live_sets(graph: Graph, buffers: Buffers) -> Iterator[set[str]]:
    """The buffers that outlast each node. One set is yielded again and again, so copy what is to be kept."""
    ending, held = _last_uses(graph, buffers), set()
    for node in graph.nodes:
        held.update(buffers.made_by(node))
        held.difference_update(ending[node])
        yield held


def _last_uses(graph: Graph, buffers: Buffers) -> dict[Node, list[str]]:
    last = {
        (name, node.placement.ipu): node
        for node in graph.nodes
        for name in buffers.of((*node.inputs, *node.outputs))
    }
    ending: dict[Node, list[str]] = defaultdict(list)
    for (name, _), node in last.items():
        ending[node].append(name)
    return ending


def _overwritten(node: Node, ending: list[str], buffers: Buffers) -> int:
    made = buffers.made_by(node)
    if not made or node.op in PRODUCTS:
        return 0
    size = buffers.size(made[0])
    return size if any(name not in made and buffers.size(name) == size for name in ending) else 0
