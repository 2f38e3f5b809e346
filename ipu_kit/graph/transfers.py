"""Inter-IPU copies. PopART inserts them itself; these passes give it only the kinds that it handles well."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ipu_kit.graph.gradients import tensors_with_gradients
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.stages import stage_ipus, stage_positions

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
    """Send tensors on from their stages by Identity nodes, where PopART's own way would fail. See `_stops`."""
    positions = stage_positions(graph)
    hosts = {position: node for node, position in reversed(positions.items())}
    result, producers = graph.copy(), graph.producers()
    relays: dict[int, list[Node]] = defaultdict(list)
    arrivals: dict[tuple[str, int], str] = {}
    for name, stops in _stops(graph, positions, recomputed).items():
        carried = name
        for position in sorted(stops):
            relayed = f"{name}@relay{position}"
            arrivals.update({(name, later): relayed for later in range(position + 1, len(hosts))})
            result.types[relayed] = graph.types[name]
            if name in producers and positions[producers[name]] == position:
                host = producers[name]
            else:
                host = replace(hosts[position], settings={})
            relays[position].append(
                replace(
                    host, op="Identity", domain="", inputs=(carried,), outputs=(relayed,), attrs=KEEP_IDENTITY
                )
            )
            carried = relayed
    if not arrivals:
        return graph
    stages: dict[int, list[Node]] = defaultdict(list)
    for node, position in positions.items():
        inputs = tuple(arrivals.get((name, position), name) for name in node.inputs)
        stages[position].append(replace(node, inputs=inputs))
    result.nodes = [node for position in sorted(stages) for node in (*stages[position], *relays[position])]
    return result


def _stops(graph: Graph, positions: dict[Node, int], recomputed: bool) -> dict[str, set[int]]:
    """For each tensor that several stages use, those in which it needs an Identity."""
    ipus = stage_ipus(graph)
    with_gradient = tensors_with_gradients(graph) if graph.training else set()
    trained = with_gradient.intersection(graph.weights)
    # Any other stage's backward pass may be empty, or consist of operators that PopART drops.
    training = {position for node, position in positions.items() if not trained.isdisjoint(node.inputs)}
    reads: dict[str, set[int]] = defaultdict(set)
    visits: dict[str, set[int]] = defaultdict(set)
    for node, position in positions.items():
        for name in filter(None, (*node.inputs, *node.outputs)):
            if name not in graph.weights and name not in graph.constants:
                visits[name].add(position)
                reads[name].update([position] * (name in node.inputs))
    stops: dict[str, set[int]] = defaultdict(set)
    for name, stages in visits.items():
        first, last = min(stages), max(stages)
        if first == last:
            continue
        if name in with_gradient:
            # A gradient cannot be copied through a stage that has no backward pass.
            stops[name].update(set(range(first, last)) - training)
        if not recomputed:
            continue
        # What two stages of one IPU use, PopART stashes, and it cannot recompute from such a tensor in both.
        if len({ipus[stage] for stage in stages}) < len(stages):
            stops[name].update(range(first + 1, last))
        # So too with a gradient that goes back to an IPU's earlier stage by way of sums alone.
        if name in with_gradient and any(ipus[stage] in ipus[:first] for stage in stages - {first}):
            stops[name].add(first)
        # A tensor that is recomputed from and also copied needs a clone for the copy. PopART makes one only under
        # Pipeline recomputation, and may then merge it with an Identity of the backward pass.
        stops[name].update(reads[name] - {last})
    return stops
