"""Value guards that depend on the position alone, proved for every position and then dropped.

Many models branch on the position, say to grow a table, and take the same way at all that a generator reaches.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu_kit.generation.token_model import POSITION
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph, Port
from ipu_kit.graph.prune import prune
from ipu_kit.graph.vectorize import Lanes

_AT_ONCE = 4096  # positions, few enough for the emitter to fold
_ON_POSITION = (
    "It goes another way at other positions. If that is from some length on, keep max_length below it."
)
_ON_TEXT = "It depends on the text, and a generator is one graph for every token. Use torch.where or a mask."


def settle_guards(graph: Graph, length: int) -> Graph:
    """A guard that cannot be proved becomes a problem."""
    guards = [] if graph.problems else [port for port in graph.outputs if port.name in graph.guards]
    fixes = {port.name: _fix_for(graph, port, length) for port in guards}
    problems = [
        *graph.problems,
        *(replace(graph.guards[name], fix=fix) for name, fix in fixes.items() if fix),
    ]
    outputs = [port for port in graph.outputs if not port.is_internal]
    return prune(replace(graph, outputs=outputs, guards={}, problems=problems))


def _fix_for(graph: Graph, guard: Port, length: int) -> str | None:
    """None if it holds at every position."""
    needed = prune(replace(graph, outputs=[guard]))
    position = next(port.tensor for port in graph.inputs if port.name == POSITION)
    for start in range(0, length, _AT_ONCE):
        emit, positions = Emitter(needed), np.arange(start, min(start + _AT_ONCE, length), dtype=np.int32)
        lanes = Lanes(emit, needed.types, len(positions))
        lanes.bind(position, emit.constant(positions))
        for node in needed.nodes:
            lanes.add(node)
        failures = emit.value(lanes.tensor(guard.tensor))
        if failures is None or failures.any():
            return _ON_TEXT if failures is None else _ON_POSITION
    return None
