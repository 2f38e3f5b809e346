"""Inter-IPU copies. PopART inserts them itself; these passes give it only the kinds that it handles well."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ipu_kit.graph.gradients import tensors_with_gradients
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.stages import stage_positions

# Without these PopART removes an Identity, and its placement and marks with it.
KEEP_IDENTITY = {"__exclude_patterns": ["PreUniRepl", "PostNRepl"]}


def constants_per_ipu(graph: Graph) -> Graph:
    """A constant that PopART copies to a second IPU is an activation there, whose value no operator can read."""
    result = graph.copy()
    homes: dict[str, int] = {}

    def local(name: str, ipu: int) -> str:
        if name not in graph.constants or homes.setdefault(name, ipu) == ipu:
            return name
        twin = f"{name}@ipu{ipu}"
        result.constants[twin], result.types[twin] = graph.constants[name], graph.types[name]
        return twin

    result.nodes = [
        replace(node, inputs=tuple(local(name, node.placement.ipu) for name in node.inputs))
        for node in graph.nodes
    ]
    return result


def relay_through_stages(graph: Graph, *, recomputed: bool) -> Graph:
    """Hand a tensor from stage to stage by Identity nodes, where PopART's own way would fail.

    What a later stage of the same IPU reads, PopART stashes instead, and it cannot recompute from such a tensor in
    both stages. Nor can it copy a gradient through a stage that has no backward pass of its own.
    """
    positions = stage_positions(graph)
    hosts = {position: node for node, position in reversed(positions.items())}
    result = graph.copy()
    relays: dict[int, list[Node]] = defaultdict(list)
    arrivals: dict[tuple[str, int], str] = {}
    for name, (first, last) in _spans_to_relay(graph, positions, recomputed).items():
        carried = name
        for position in range(first + 1, last):
            relayed = arrivals[name, position + 1] = f"{name}@relay{position}"
            result.types[relayed] = graph.types[name]
            host = hosts[position]
            relay = Node("Identity", (carried,), (relayed,), KEEP_IDENTITY)
            relays[position].append(replace(relay, scope=host.scope, placement=host.placement))
            carried = relayed
    if not arrivals:
        return graph
    stages: dict[int, list[Node]] = defaultdict(list)
    for node, position in positions.items():
        inputs = tuple(arrivals.get((name, position), name) for name in node.inputs)
        stages[position].append(replace(node, inputs=inputs))
    result.nodes = [node for position in sorted(stages) for node in (*stages[position], *relays[position])]
    return result


def _spans_to_relay(graph: Graph, positions: dict[Node, int], recomputed: bool) -> dict[str, tuple[int, int]]:
    """The first and the last stage of each tensor that needs relays."""
    ipus = {position: node.placement.ipu for node, position in positions.items()}
    with_gradient = tensors_with_gradients(graph) if graph.training else set()
    differentiated = {positions[node] for node in graph.nodes if not with_gradient.isdisjoint(node.outputs)}
    visits: dict[str, set[int]] = defaultdict(set)
    for node, position in positions.items():
        for name in filter(None, (*node.inputs, *node.outputs)):
            if name not in graph.weights and name not in graph.constants:
                visits[name].add(position)
    return {
        name: (min(stages), max(stages))
        for name, stages in visits.items()
        if (recomputed and len({ipus[stage] for stage in stages}) < len(stages))
        or (name in with_gradient and not differentiated.issuperset(range(min(stages) + 1, max(stages))))
    }
