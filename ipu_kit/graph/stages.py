"""Pipeline stages: numbers them, places what reads only weights, and checks PopART's rules for both."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace

from ipu_kit.errors import Problem
from ipu_kit.graph import ops
from ipu_kit.graph.ir import Graph, Node, Placement
from ipu_kit.graph.updates import first_readers, updates

# Cheap enough to repeat in each stage that reads them, which spares sending a whole weight down the pipeline.
_WEIGHT_VIEWS = frozenset({"Cast", "Detach", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


def number_stages(graph: Graph, *, pipelined: bool) -> Graph:
    """Give every node an IPU and a stage. Without pipelining the stages only describe the order of work."""
    result = graph.copy()
    data_nodes = list(graph.data_nodes())
    placements = dict(zip(data_nodes, _numbered([node.placement for node in data_nodes], result.problems)))
    for update, reader in first_readers(graph, data_nodes).items():
        placements[update] = placements[reader]
    placements.update(_beside_weights(graph, placements))
    result.nodes = _place_all(result, placements, pipelined)
    _make_shared_buffers_constant(result)
    if pipelined:
        _end_with_loss(result)
        result.problems += [*_split_stages(result), *_backward_edges(result), *_weights_on_two_ipus(result)]
    return result


def ipus_used(graph: Graph) -> int:
    return 1 + max((node.placement.ipu for node in graph.nodes), default=0)


def stage_ipus(graph: Graph) -> list[int]:
    """The IPU of each stage as PopART runs them: it merges neighbouring stages that share an IPU."""
    stages = sorted({(node.placement.stage or 0, node.placement.ipu) for node in graph.nodes})
    return [ipu for ipu, _ in itertools.groupby(ipu for _, ipu in stages)]


def stage_positions(graph: Graph) -> dict[Node, int]:
    """Each node's stage, as an index into `stage_ipus`."""
    places = {node: (_stage(node.placement), node.placement.ipu) for node in graph.nodes}
    runs = itertools.groupby(sorted(set(places.values())), key=lambda place: place[1])
    numbers = {place: number for number, (_, run) in enumerate(runs) for place in run}
    return {node: numbers[place] for node, place in places.items()}


def start_on_ipu_0(graph: Graph) -> Graph:
    """The first stage's IPU and IPU 0 trade numbers. PopART puts its random seed in stage 0 and on IPU 0."""
    first = next(iter(stage_ipus(graph)), 0)
    traded = {0: first, first: 0}
    result = graph.copy()
    result.nodes = [
        replace(
            node, placement=replace(node.placement, ipu=traded.get(node.placement.ipu, node.placement.ipu))
        )
        for node in graph.nodes
    ]
    return result


def _numbered(placements: list[Placement], problems: list[Problem]) -> list[Placement]:
    keys: list[tuple[int, ...]] = []
    if any(placement.chunk_id is not None for placement in placements):
        if any(placement.stage is not None for placement in placements):
            fix = "Drop `stage`: with chunks, the stages are the (chunk_id, ipu) pairs in order."
            problems.append(Problem("config", "Both `stage` and `chunk_id` are given.", fix))
        placements = [replace(placement, chunk_id=placement.chunk_id or 0) for placement in placements]
        keys = [(placement.chunk_id or 0, placement.ipu) for placement in placements]
    else:
        stage = 0
        for previous, placement in zip([*placements[:1], *placements], placements):
            stage = stage + (placement.ipu != previous.ipu) if placement.stage is None else placement.stage
            keys.append((stage,))
    numbers = {key: number for number, key in enumerate(sorted(set(keys)))}
    return [replace(placement, stage=numbers[key]) for placement, key in zip(placements, keys)]


def _beside_weights(graph: Graph, placements: dict[Node, Placement]) -> dict[Node, Placement]:
    """A value guard that reads no input is checked where the weights that it reads are first used."""
    guards = {port.tensor for port in graph.outputs if port.name in graph.guards}
    found = {}
    for node in graph.nodes:
        if node not in placements and not guards.isdisjoint(node.outputs):
            from_weights = graph.downstream(graph.upstream(node.outputs) & graph.weights.keys())
            users = (placements[user] for user in placements if not from_weights.isdisjoint(user.inputs))
            if place := next(users, None):
                found[node] = place
    return found


def _place_all(graph: Graph, placements: dict[Node, Placement], pipelined: bool) -> list[Node]:
    """Walk backwards, so that a node that reads only weights or constants can follow its consumers."""
    last = max(placements.values(), key=_stage, default=Placement(stage=0))
    outputs = {port.tensor for port in graph.outputs}
    made_once = [name for node in graph.nodes if _runs_once(node) for name in node.outputs if name]
    unrepeatable = graph.downstream([*updates(graph), *made_once])
    from_weights = graph.downstream(graph.weights)
    nodes: list[Node] = []
    readers: dict[str, list[int]] = defaultdict(list)

    def add(node: Node) -> None:
        for name in set(node.inputs):
            readers[name].append(len(nodes))
        nodes.append(node)

    def is_repeated(node: Node, home: Placement, other: Placement) -> bool:
        """Rather than copied or stashed."""
        results = set(filter(None, node.outputs))
        if not graph.types.keys() >= results or results & outputs or results & unrepeatable:
            return False
        return node.op in _WEIGHT_VIEWS or not results & from_weights or (pipelined and other.ipu == home.ipu)

    def repeat(node: Node, placement: Placement) -> None:
        twins = {name: f"{name}@stage{placement.stage}ipu{placement.ipu}" for name in node.outputs if name}
        for name, twin in twins.items():
            graph.types[twin] = graph.types[name]
            for index in readers[name]:
                if nodes[index].placement == placement:
                    inputs = tuple(twins.get(each, each) for each in nodes[index].inputs)
                    nodes[index] = replace(nodes[index], inputs=inputs)
        add(replace(node, outputs=tuple(twins.get(name, "") for name in node.outputs), placement=placement))

    for node in reversed(graph.nodes):
        if node in placements:
            add(replace(node, placement=placements[node]))
            continue
        wanted = {nodes[index].placement for name in node.outputs if name for index in readers[name]}
        first, *others = sorted(wanted, key=lambda place: (_stage(place), place.ipu)) or [last]
        for placement in others:
            if is_repeated(node, first, placement):
                repeat(node, placement)
        add(replace(node, placement=first))
    return nodes[::-1]


def _runs_once(node: Node) -> bool:
    """A custom operator may be random or have a side effect, for all that we know."""
    is_known = node.op in ops.CLASSIFIED and node.op != "PrintTensor"
    return not is_known or node.op in ops.RANDOM | ops.SIDE_EFFECTS or _updates_statistics(node)


def _updates_statistics(node: Node) -> bool:
    return node.op == "BatchNormalization" and len(node.outputs) > 1


def _stage(placement: Placement) -> int:
    return placement.stage or 0


def _make_shared_buffers_constant(graph: Graph) -> None:
    """PopART keeps a variable on one IPU, but every IPU can have a constant."""
    consumers, written = graph.consumers(), updates(graph)
    for name, entry in graph.state.items():
        readers = consumers[name]
        if (
            entry.is_parameter
            or name not in graph.weights
            or len({node.placement.ipu for node in readers}) < 2
        ):
            continue
        value = graph.weights[name].value
        updated = name in written or any(map(_updates_statistics, readers))
        if value is not None and not updated:
            del graph.weights[name]
            graph.constants[name] = value.astype(graph.types[name].dtype)
            graph.state[name] = replace(entry, baked=True)


def _end_with_loss(graph: Graph) -> None:
    producer = graph.producers().get(graph.loss or "")
    if producer is None or graph.loss not in graph.types:
        return
    last = max((node.placement for node in graph.nodes), key=_stage)
    if _stage(producer.placement) == _stage(last):
        return
    loss, moved = graph.loss, f"{graph.loss}@last_stage"
    graph.nodes.append(Node("Identity", (loss,), (moved,), scope=producer.scope, placement=last))
    graph.types[moved] = graph.types[loss]
    graph.outputs = [replace(port, tensor=moved) if port.tensor == loss else port for port in graph.outputs]
    graph.loss = moved


def _split_stages(graph: Graph) -> list[Problem]:
    first_on: dict[int, dict[int, Node]] = defaultdict(dict)
    for node in graph.nodes:
        first_on[_stage(node.placement)].setdefault(node.placement.ipu, node)
    return [
        list(nodes.values())[1].problem(
            "placement",
            f"Stage {stage} is on IPUs {_listed(sorted(nodes))}, but a stage cannot span IPUs.",
            "Give each IPU a stage of its own, or leave `stage` out and have the stages numbered for you.",
        )
        for stage, nodes in first_on.items()
        if len(nodes) > 1
    ]


def _backward_edges(graph: Graph) -> list[Problem]:
    producers = graph.producers()
    problems: dict[tuple[int, int], Problem] = {}
    for node in graph.nodes:
        for producer in (producers[name] for name in node.inputs if name in producers):
            source, sink = _stage(producer.placement), _stage(node.placement)
            if source > sink and (source, sink) not in problems:
                problems[source, sink] = node.problem(
                    "placement",
                    f"This is in stage {sink} but reads a result of {_where(producer)} in stage {source}, "
                    "and a pipeline only passes data forwards.",
                    "Make `stage`, or the (chunk_id, ipu) pairs, rise in the order in which the model runs.",
                )
    return list(problems.values())


def _weights_on_two_ipus(graph: Graph) -> list[Problem]:
    consumers = graph.consumers()
    names = {tensor: name for name, entry in graph.state.items() for tensor in entry.layout.tensors}
    problems, written = [], updates(graph)  # `settle_updates` gives each of these one home
    for tensor in (tensor for tensor in graph.weights if tensor not in written):
        first_on: dict[int, Node] = {}
        for node in consumers[tensor]:
            first_on.setdefault(node.placement.ipu, node)
        if len(first_on) > 1:
            home, visitor, *_ = first_on.values()
            uses = _listed([f"{_where(node)} on IPU {ipu}" for ipu, node in first_on.items()])
            problems.append(
                visitor.problem(
                    "placement",
                    f"The weight {names.get(tensor, tensor)!r} is used by {uses}, "
                    "but under pipelining a tied weight must stay on one IPU.",
                    f"Set `ipu: {home.placement.ipu}` on {_where(visitor)}; several stages may share an IPU.",
                )
            )
    return problems


def _where(node: Node) -> str:
    return repr(str(node.scope)) if node.scope.path else "the model's top level"


def _listed(items: list) -> str:
    return f"{', '.join(map(str, items[:-1]))} and {items[-1]}"
