"""Communication volume: the tensors that are copied between IPUs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from ipu_kit.plan.result import Copy
from ipu_kit.plan.setup import Setup
from ipu_kit.plan.survey import Survey


def copies(found: Survey, setup: Setup) -> list[Copy]:
    """For one micro-batch. A gradient goes back the way that its tensor came."""
    totals: Counter[tuple[int, int]] = Counter()
    for name, source, destination in _hops(found, setup):
        totals[source, destination] += found.buffers.size(name)
        if name in found.with_gradient:
            totals[destination, source] += found.buffers.size(name)
    return [Copy(source, destination, size) for (source, destination), size in sorted(totals.items())]


def received_bytes(found: Survey, setup: Setup) -> Counter[int]:
    """The buffers on each IPU that copies arrive in. In a pipeline they are all in use at once."""
    received: Counter[int] = Counter()
    for copy in copies(found, setup) if setup.pipelined else ():
        received[copy.destination] += copy.bytes
    return received


def _hops(found: Survey, setup: Setup) -> Iterator[tuple[str, int, int]]:
    """(tensor, from IPU, to IPU). A pipeline hands a tensor through every stage up to its last reader."""
    graph, positions = found.graph, found.positions
    ipus = {position: node.placement.ipu for node, position in positions.items()}
    visits: dict[str, list[int]] = defaultdict(list)
    for node in graph.nodes:
        for name in (*node.inputs, *node.outputs):
            if name and name not in graph.constants:
                visits[name].append(positions[node])
    for name, stages in visits.items():
        if setup.pipelined and name not in graph.weights:
            yield from ((name, ipus[stage], ipus[stage + 1]) for stage in range(min(stages), max(stages)))
        else:
            home = ipus[stages[0]]
            yield from ((name, home, ipu) for ipu in {ipus[stage] for stage in stages} - {home})
