"""From nodes to steps: each kernel, with the stacking, rounding, checks and gradient stops that it needs."""

from __future__ import annotations

import enum
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Collection, Hashable, Iterator

import numpy as np
import torch

from ipu_kit.emulator.engine.checks import with_backward_check, with_forward_check
from ipu_kit.emulator.engine.codegen import Step
from ipu_kit.emulator.engine.definition import Kernel, call_of
from ipu_kit.emulator.engine.gradients import gradient_positions
from ipu_kit.emulator.engine.half import round_to_half
from ipu_kit.emulator.engine.inference import define
from ipu_kit.emulator.engine.model import GradientObserver, Graph, Node, TensorType
from ipu_kit.emulator.engine.randomness import derive_seed
from ipu_kit.emulator.engine.rounding import with_rounding
from ipu_kit.emulator.engine.stacking import Run, stacked_run


class Context(enum.Enum):
    """Values that a step may take besides tensors."""

    SEEDS = enum.auto()
    OBSERVER = enum.auto()


@dataclass
class StepMaker:
    """Makes the steps of one function, which runs `count` micro-batches at once."""

    graph: Graph
    count: int = 1
    watched: Collection[str] = ()  # tensors whose gradients are anchored
    observed: Collection[str] = ()
    value_observer: GradientObserver | None = None
    stacked: set[str] = field(init=False)  # tensors that have the leading axis

    def __post_init__(self) -> None:
        self.stacked = set(self.graph.streams if self.count > 1 else ())
        self._masks = {name for name, value in self.graph.constants.items() if self._is_mask(value)}
        self._read = {name for node in self.graph.nodes for name in node.reads}
        self._read.update(self.graph.anchors, self.graph.statistics.values(), self.observed)
        self._salts: Counter[str] = Counter()

    def _is_mask(self, value: np.ndarray) -> bool:
        return self.graph.options.floating_point_checks and value.dtype.kind == "f" and np.isinf(value).any()

    def steps(self, node: Node) -> Iterator[Step]:
        run, kernel = self._kernel(node)
        inputs: list[Hashable] = list(node.inputs)
        while inputs and inputs[-1] == "":
            inputs.pop()
        if kernel.random:
            run = _with_own_seeds(run, self._salt("random"))
            inputs.insert(0, Context.SEEDS)
        run = self._with_gradient_rules(run, node, kernel)
        if not kernel.exact:
            stochastic = self.graph.options.stochastic_rounding and any(each.is_half for each in kernel.types)
            pairs = zip_longest(kernel.types, node.outputs[: len(kernel.types)])
            types = [each if name in self._read or name == node.outputs[0] else None for each, name in pairs]
            run = with_rounding(run, types, self._salt("rounding") if stochastic else None)
            inputs += [Context.SEEDS] if stochastic else []
        if node.op == "Pad" and any(map(self._is_mask, node.static_inputs.values())):
            self._masks.update(node.writes)
        elif self.graph.options.floating_point_checks:
            masks = [index for index, name in enumerate(inputs) if name in self._masks]
            self._masks.update(node.writes if masks else ())
            run = with_forward_check(run, node, masks)
        outputs = (*node.outputs, *[""] * len(kernel.types))[: len(kernel.types)]
        yield Step(run, inputs, outputs, node)
        for name in node.writes:
            yield from self.taps(name)

    def taps(self, name: str) -> Iterator[Step]:
        """Steps that give access to a tensor's gradient."""
        if name in self.watched:
            yield Step(_watch, [name], [name])
        if name in self.observed:
            observe = _observing(name, self.graph.types[name], self.value_observer)
            yield Step(observe, [name, Context.OBSERVER], [name])

    def _salt(self, kind: str) -> int:
        # Counting by kind keeps an operator's random numbers when others, such as casts, are added.
        self._salts[kind] += 1
        return derive_seed(self._salts[kind], *kind.encode())

    def _kernel(self, node: Node) -> tuple[Run, Kernel]:
        call = call_of(self.graph, node)
        kernel = define(call)
        stacked = frozenset(index for index, name in enumerate(node.inputs) if name in self.stacked)
        if not stacked and not (kernel.random and self.count > 1):
            return kernel.run, kernel
        self.stacked.update(node.writes)
        call = replace(call, lead=(self.count,), stacked=stacked)
        return stacked_run(call, define(call), kernel), kernel

    def _with_gradient_rules(self, run: Run, node: Node, kernel: Kernel) -> Run:
        graph = self.graph
        live = not graph.differentiated.isdisjoint(node.writes)
        passed = gradient_positions(node, kernel, graph.types) if live else []
        stopped = [
            i for i, name in enumerate(node.inputs) if i not in passed and name in graph.differentiated
        ]
        if graph.options.floating_point_checks and passed:
            run = with_backward_check(
                run, node, {i + kernel.random: graph.types[node.inputs[i]] for i in passed}
            )
        if not stopped:
            return run
        positions = {index + kernel.random for index in stopped}
        return lambda *inputs: run(*(x.detach() if i in positions else x for i, x in enumerate(inputs)))


def _with_own_seeds(run: Run, salt: int) -> Run:
    return lambda seeds, *inputs: run([derive_seed(seed, salt) for seed in seeds], *inputs)


def _watch(tensor: torch.Tensor) -> torch.Tensor:
    # The view separates this tensor's gradient from its input's, where a kernel returns the input itself.
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def _observing(name: str, found: TensorType, value_observer: GradientObserver | None) -> Run:
    def observe(tensor: torch.Tensor, observer: GradientObserver | None) -> torch.Tensor:
        if value_observer is not None:
            value_observer(name, tensor.detach())
        if observer is not None and tensor.requires_grad:
            tensor = tensor.view_as(tensor)
            tensor.register_hook(lambda g: observer(name, round_to_half(g) if found.is_half else g))
        return tensor

    return observe
