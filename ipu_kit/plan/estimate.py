"""Memory and cost estimation: from a finished graph to its `Plan`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.stages import ipus_used
from ipu_kit.plan.loads import combined
from ipu_kit.plan.memory import ipu_memory, scope_memory, stash_depth
from ipu_kit.plan.result import IpuMemory, Plan, Stage
from ipu_kit.plan.schedule import Schedule, Step
from ipu_kit.plan.setup import Setup
from ipu_kit.plan.survey import Survey, survey
from ipu_kit.plan.traffic import copies
from ipu_kit.quant.report import quantization_report
from ipu_kit.strategy.rules import ipus_per_replica


def estimate_memory(graph: Graph, setup: Setup) -> list[IpuMemory]:
    return ipu_memory(survey(graph, setup), setup, ipus_used(graph))


def estimate(graph: Graph, setup: Setup) -> Plan:
    found = survey(graph, setup)
    places: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        places[_place(node)].append(node)
    places = dict(sorted(places.items()))
    return Plan(
        target=setup.target,
        training=setup.training,
        ipus=ipu_memory(found, setup, ipus_per_replica(setup.strategy, ipus_used(graph))),
        stages=list(_stages(found, setup, places)),
        scopes=scope_memory(found, setup),
        copies=copies(found, setup),
        schedule=Schedule(list(_steps(found, setup, places)), setup.micro_batches, setup.pipelined),
        quantized=quantization_report(graph),
        sharded=any(node.settings.get("shard") or _is_expert(node) for node in graph.nodes),
    )


def _is_expert(node: Node) -> bool:
    return any(link.settings.get("ipu_offset") for link in node.scope.chain())


def _place(node: Node) -> tuple[int, int]:
    """Without pipelining, shards and experts can put one stage on several IPUs."""
    return node.placement.stage or 0, node.placement.ipu


def _stages(found: Survey, setup: Setup, places: Mapping[tuple[int, int], list[Node]]) -> Iterator[Stage]:
    count, names = 1 + max(found.positions.values(), default=0), _scope_names(found.graph)
    for (stage, ipu), nodes in places.items():
        flops = sum(found.loads[node].flops for node in nodes)
        depth = stash_depth(found.positions[nodes[0]], count, setup)
        yield Stage(stage, ipu, nodes[0].placement.chunk_id, tuple(names[stage, ipu]), flops, depth)


def _scope_names(graph: Graph) -> dict[tuple[int, int], list[str]]:
    """The outermost scopes that lie wholly in each place, or failing any, those that lie there in part."""
    visits = dict.fromkeys((node.scope.path, _place(node)) for node in graph.data_nodes())
    spread = defaultdict(set)
    for path, place in visits:
        for depth in range(1, len(path) + 1):
            spread[path[:depth]].add(place)
    whole: dict[tuple[int, int], dict[str, None]] = defaultdict(dict)
    partial: dict[tuple[int, int], dict[str, None]] = defaultdict(dict)
    for path, place in visits:
        outermost = next((depth for depth in range(1, len(path) + 1) if len(spread[path[:depth]]) == 1), None)
        if path:
            (partial if outermost is None else whole)[place][".".join(path[:outermost])] = None
    return defaultdict(list, {place: list(whole[place] or partial[place]) for _, place in visits})


def _steps(found: Survey, setup: Setup, places: Mapping[tuple[int, int], list[Node]]) -> Iterator[Step]:
    orders = {
        place: found.positions[nodes[0]] if setup.pipelined else place[0] for place, nodes in places.items()
    }
    last, rate = max(orders.values(), default=0), setup.target.half_flops
    for (stage, ipu), nodes in places.items():
        load, order = combined(found.loads[node] for node in nodes), orders[stage, ipu]
        yield Step(stage, ipu, load.forward_cost / rate, False, order)
        if setup.training:
            yield Step(stage, ipu, (load.cost - load.forward_cost) / rate, True, 2 * last - order)
