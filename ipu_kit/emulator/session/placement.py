"""Which IPU each operator is on. Placement changes no result, but PopART refuses much of it."""

from __future__ import annotations

import itertools
from typing import Sequence

from ipu_kit.emulator.engine import Graph, Node
from ipu_kit.emulator.enums import VirtualGraphMode
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.emulator.settings import SessionOptions


def marks_of(graph: Graph, attribute: str) -> dict[Node, int]:
    """The value of a placement attribute on each node. Either all nodes have it, or none does."""
    marked = {node: node.attributes[attribute] for node in graph.nodes if attribute in node.attributes}
    if marked and len(marked) < len(graph.nodes):
        unmarked = ", ".join([str(node) for node in graph.nodes if node not in marked][:8])
        raise popart_exception(f"Set {attribute} on every operator or on none. These lack it: {unmarked}.")
    return marked


def assign_ipus(graph: Graph, options: SessionOptions, ipus: int) -> dict[Node, int]:
    mode = options.virtualGraphMode
    marked = {} if mode is VirtualGraphMode.Off else marks_of(graph, "__ipu_number")
    if mode is VirtualGraphMode.Manual and graph.nodes and not marked:
        raise popart_exception("VirtualGraphMode.Manual needs operators that have a virtual graph.")
    if mode is VirtualGraphMode.Auto and graph.nodes and ipus > 1:
        return _split(graph, _shares(options.virtualGraphSplitRatios, ipus))
    return marked if marked and mode is not VirtualGraphMode.Auto else dict.fromkeys(graph.nodes, 0)


def check_ipus_exist(placement: dict[Node, int], ipus: int) -> None:
    for node, ipu in placement.items():
        if ipu not in range(ipus):
            raise popart_exception(f"{node} is on virtual graph {ipu}, but a replica has only {ipus} IPUs.")


def check_shared_axes(graph: Graph, placement: dict[Node, int]) -> None:
    """A constant is on the IPU of its first reader. The others get a copy, whose value PopART does not know."""
    homes: dict[str, int] = {}
    axes = {node: node.static_names[1] for node in graph.nodes if node.op == "CumSum"}
    for node in sorted(
        graph.nodes, key=lambda each: (each.attributes.get("__pipeline_stage", 0), placement[each])
    ):
        for name in (*node.reads, axes.get(node, "")):
            homes.setdefault(name, placement[node])
        if node in axes and homes[axes[node]] != placement[node]:
            raise popart_exception(
                f"{node} on IPU {placement[node]} needs the value of its axis '{axes[node]}', which is a constant "
                f"only on IPU {homes[axes[node]]}. Give each IPU a constant of its own."
            )


def _shares(ratios: Sequence[float], ipus: int) -> Sequence[float]:
    if ratios and (len(ratios) != ipus or min(ratios) <= 0 or abs(sum(ratios) - 1) > 1e-6):
        raise popart_exception(f"virtualGraphSplitRatios needs {ipus} positive numbers that add up to 1.")
    return ratios or [1 / ipus] * ipus


def _split(graph: Graph, shares: Sequence[float]) -> dict[Node, int]:
    """Cut the program where each IPU's share of the weights and activations is most nearly met."""
    free = _cut_points(graph.nodes)
    if len(free) < len(shares) - 1:
        raise popart_exception(
            f"VirtualGraphMode.Auto found {len(free)} places to cut the graph, too few for {len(shares)} IPUs."
        )
    costs = list(itertools.accumulate(_cost(graph, node) for node in graph.nodes))
    cuts = []
    for share in itertools.accumulate(shares[:-1]):
        distances = {cut: abs(costs[cut] - share * costs[-1]) for cut in free if cut not in cuts}
        cuts.append(min(distances, key=distances.__getitem__))
    return {node: sum(cut < index for cut in cuts) for index, node in enumerate(graph.nodes)}


def _cost(graph: Graph, node: Node) -> int:
    stored = [name for name in node.reads if name in graph.variables or name in graph.constants]
    kept = node.writes if graph.training else []
    return sum(graph.types[name].size * graph.types[name].dtype.itemsize for name in (*stored, *kept))


def _cut_points(nodes: list[Node]) -> list[int]:
    """The nodes after which no result skips ahead, or after which an independent branch starts."""
    last_use = {name: index for index, node in enumerate(nodes) for name in node.reads}
    computed = {name for node in nodes for name in node.writes}
    points, reach = [], 0
    for index, node in enumerate(nodes[:-1]):
        if reach <= index or computed.isdisjoint(nodes[index + 1].reads):
            points.append(index)
        reach = max([reach, *(last_use.get(name, 0) for name in node.writes)])
    return points
