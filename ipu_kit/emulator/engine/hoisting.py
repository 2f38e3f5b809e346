"""Nodes that give the same result in every run, moved to a function that runs only when it must."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

from torch import Tensor

from ipu_kit.emulator.engine.codegen import Function
from ipu_kit.emulator.engine.model import Graph, Node
from ipu_kit.emulator.engine.steps import StepMaker
from ipu_kit.emulator.engine.storage_types import to_torch


class Hoisted:
    """Computes from constants and, in inference, from variables, which change only when the host writes them."""

    def __init__(self, graph: Graph, varying: Collection[str], results: Sequence[str]) -> None:
        self._variables = [] if graph.training else [name for name in graph.variables if name not in varying]
        fixed = {*graph.constants, *self._variables}
        moved: list[Node] = []
        self.remaining: list[Node] = []
        for node in graph.nodes:
            if fixed.issuperset(node.reads) and node.writes[0] not in varying and _is_movable(graph, node):
                fixed.update(node.writes)
                moved.append(node)
            else:
                self.remaining.append(node)
        used = dict.fromkeys([*results, *(name for node in self.remaining for name in node.reads)])
        self.names = [name for name in used if name in fixed]
        maker = StepMaker(graph)
        steps = [step for node in moved for step in maker.steps(node)]
        self._function = Function(steps, [*graph.constants, *self._variables], self.names)
        self._constants = [to_torch(value) for value in graph.constants.values()]
        self._values: list[Tensor] = []
        self._sources: list[Tensor] = []  # held, so that no other tensor can take one's id
        self._stamp: list[tuple[int, int]] | None = None

    def values(self, variables: Mapping[str, Tensor]) -> list[Tensor]:
        sources = [variables[name] for name in self._variables]
        stamp = [(id(each), each._version) for each in sources]
        if stamp != self._stamp:
            self._stamp, self._values = None, []
            self._values = self._function([*self._constants, *sources])
            self._stamp, self._sources = stamp, sources
        return self._values


def _is_movable(graph: Graph, node: Node) -> bool:
    options = graph.options
    rounds_by_seed = options.stochastic_rounding and any(graph.types[name].is_half for name in node.writes)
    has_gradient = not graph.differentiated.isdisjoint([*node.reads, *node.writes])
    return not (options.floating_point_checks or rounds_by_seed or has_gradient)
