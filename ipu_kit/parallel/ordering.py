"""Instruction scheduling for a split graph: it changes IPU seldom, since each change starts a pipeline stage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ipu_kit.graph.ir import Graph, Node, Placement
from ipu_kit.graph.prune import reads


def group_by_ipu(graph: Graph, enclosing: Mapping[Node, Placement]) -> list[Node]:
    """The graph's nodes, with each shard's in one run. `enclosing` is a node's placement before the split."""
    producers = graph.producers()
    ordered: dict[Node, None] = {}
    # Nodes that read only weights come just before their first reader, so their results are short-lived.
    for last in (*_runs(graph, enclosing), *graph.nodes):
        waiting = [last]
        while waiting:
            missing = [producers[name] for name in reads(waiting[-1]) if name in producers]
            missing = [node for node in missing if node not in ordered]
            if missing:
                waiting.extend(reversed(missing))
            else:
                ordered[waiting.pop()] = None
    return list(ordered)


def _runs(graph: Graph, enclosing: Mapping[Node, Placement]) -> Iterator[Node]:
    """Sweeps over the IPUs in rising order. A sweep ends at a cut, or when a result has to travel back."""
    sweep: dict[int, list[Node]] = defaultdict(list)
    made_on: dict[str, int] = {}
    home = None
    for node in graph.data_nodes():
        ipu = node.placement.ipu
        if enclosing[node] != home or any(made_on.get(name, ipu) > ipu for name in reads(node)):
            yield from _in_ipu_order(sweep)
            sweep, made_on, home = defaultdict(list), {}, enclosing[node]
        sweep[ipu].append(node)
        made_on.update(dict.fromkeys(node.outputs, ipu))
    yield from _in_ipu_order(sweep)


def _in_ipu_order(sweep: Mapping[int, list[Node]]) -> list[Node]:
    return [node for ipu in sorted(sweep) for node in sweep[ipu]]
