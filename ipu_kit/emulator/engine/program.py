"""A compiled graph, and running it over a group of micro-batches."""

from __future__ import annotations

from functools import lru_cache
from typing import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_kit.emulator.engine.backward import WeightGradients, gradients_of
from ipu_kit.emulator.engine.codegen import Function
from ipu_kit.emulator.engine.definition import call_of
from ipu_kit.emulator.engine.device import check_node, check_tensors
from ipu_kit.emulator.engine.fusions import fuse
from ipu_kit.emulator.engine.grouping import largest_group, varying_tensors
from ipu_kit.emulator.engine.hoisting import Hoisted
from ipu_kit.emulator.engine.inference import define
from ipu_kit.emulator.engine.model import GRADIENT_PREFIX, GradientObserver, Graph, GroupResult, Progress
from ipu_kit.emulator.engine.steps import Context, StepMaker
from ipu_kit.emulator.engine.storage_types import borrow, to_numpy, without_autocast
from ipu_kit.emulator.engine.updated import store


def compile_graph(
    graph: Graph,
    progress: Progress | None = None,
    observed: Collection[str] = (),
    value_observer: GradientObserver | None = None,
) -> Program:
    """Turn a graph into Python over torch.

    The gradients of the `observed` tensors go to a run's observer, and their values to `value_observer`.
    """
    report, count = progress or (lambda done, total: None), len(graph.nodes)
    total = 2 * count + 1
    check_tensors(graph)
    for done, node in enumerate(graph.nodes, 1):
        check_node(graph, node, define(call_of(graph, node)))
        report(done, total)
    program = Program(
        graph, frozenset(observed), value_observer, lambda share: report(count + int(share * count), total)
    )
    report(total, total)
    return program


class Program:
    def __init__(
        self,
        graph: Graph,
        observed: frozenset[str],
        value_observer: GradientObserver | None,
        report: Callable[[float], None],
    ) -> None:
        self.graph, self._observed, self._value_observer = graph, observed, value_observer
        self._watched = [
            name[len(GRADIENT_PREFIX) :] for name in graph.anchors if name.startswith(GRADIENT_PREFIX)
        ]
        anchors = [name for name in graph.anchors if not name.startswith(GRADIENT_PREFIX)]
        results = [*anchors, *self._watched, *graph.statistics.values(), graph.loss]
        self._results = list(dict.fromkeys(name for name in results if name is not None))
        self._untrained = (
            sorted(set(graph.variables) - set(graph.trained)) if graph.training else graph.updated
        )
        self._weight_gradients = WeightGradients(graph)

        self._fused = fuse(graph, keep={*self._results, *observed})
        varying = varying_tensors(self._fused)
        self._largest_group = largest_group(self._fused, varying, {*self._watched, *observed})
        self._hoisted = Hoisted(self._fused, varying, self._results)
        self._functions = {1: self._generate(1, report)}

    def _generate(self, count: int, report: Callable[[float], None] = lambda share: None) -> Function:
        """The forward pass over `count` stacked micro-batches."""
        maker = StepMaker(self._fused, count, self._watched, self._observed, self._value_observer)
        nodes = self._hoisted.remaining
        tensors = [*self._hoisted.names, *self._untrained, *self.graph.trained, *self.graph.streams]
        steps = [step for name in tensors for step in maker.taps(name)]
        for done, node in enumerate(nodes, 1):
            steps.extend(maker.steps(node))
            report(done / len(nodes))
        return Function(steps, [*tensors, Context.SEEDS, Context.OBSERVER], self._results)

    def run(
        self,
        variables: Mapping[str, Tensor],
        streams: Mapping[str, np.ndarray],
        seeds: Sequence[int],
        loss_scale: float = 1.0,
        observer: GradientObserver | None = None,
    ) -> GroupResult:
        """Run `len(seeds)` micro-batches, in order, with the same weights.

        `variables` come from `to_torch`; those in `graph.statistics` are updated in place. Write to them only
        with torch's own in-place operations, which is how a change is noticed. Each stream has the shape
        [micro-batches, *tensor] and the tensor's dtype, and is only read.
        """
        graph, total, result = self.graph, len(seeds), GroupResult({}, {})
        with torch.inference_mode(graph.loss is None), without_autocast():
            leaves = [variables[name].detach().requires_grad_() for name in graph.trained]
            shared = [
                *self._hoisted.values(variables),
                *[variables[name] for name in self._untrained],
                *leaves,
            ]
            pending = list(reversed(_groups(total, self._largest_group)))
            while pending:
                rows = pending.pop()
                count = rows.stop - rows.start
                if count not in self._functions:
                    self._functions[count] = self._generate(count)
                fed = [
                    borrow(streams[name][rows if count > 1 else rows.start, ...]) for name in graph.streams
                ]
                values = dict(
                    zip(self._results, self._functions[count]([*shared, *fed, seeds[rows], observer]))
                )
                if graph.loss is not None:
                    gradients = self._backward(values[graph.loss], values, leaves, loss_scale)
                    if count > 1 and observer is None and self._weight_gradients.may_hide_overflow(gradients):
                        pending += [slice(row, row + 1) for row in reversed(range(rows.start, rows.stop))]
                        continue
                    self._weight_gradients.add(result.gradients, gradients, seeds[rows.start], count)
                    del gradients  # or they would sit beside the next group's
                self._collect(values, rows, total, result.anchors)
                new = {name: values[source].detach() for name, source in graph.statistics.items()}
                store(variables, {name: value[-1] for name, value in new.items()} if count > 1 else new)
        return result

    def _backward(
        self, loss: Tensor, values: dict[str, Tensor], leaves: list[Tensor], scale: float
    ) -> list[Tensor]:
        """The gradients of `leaves`. Those that are anchored go into `values`."""
        gradients = gradients_of(loss, [*leaves, *[values[name] for name in self._watched]], scale)
        for name, gradient in zip(self._watched, gradients[len(leaves) :]):
            values[GRADIENT_PREFIX + name] = gradient.to_dense().clone()
        return gradients[: len(leaves)]

    def _collect(
        self, values: Mapping[str, Tensor], rows: slice, total: int, anchors: dict[str, np.ndarray]
    ) -> None:
        # A statistic is about to be overwritten, and an anchor may be a view of one.
        may_share = rows.stop - rows.start == total and not self.graph.statistics
        for name in self.graph.anchors:
            found = self.graph.types[name]
            array, shape = to_numpy(values[name], found.dtype), (total, *found.shape)
            if may_share and (total == 1 or array.shape == shape):
                anchors[name] = array.reshape(shape)
                continue
            if rows.start == 0:
                anchors[name] = np.empty(shape, found.dtype)
            anchors[name][rows] = array


@lru_cache(maxsize=64)
def _groups(total: int, largest: int) -> tuple[slice, ...]:
    """As few groups as possible, of nearly equal size."""
    count = -(-total // largest)
    return tuple(slice(total * index // count, total * (index + 1) // count) for index in range(count))
