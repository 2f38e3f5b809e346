"""A compiled graph, and running it over a group of micro-batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Collection, Hashable, Mapping, Sequence

import numpy as np
import torch

from ipu_kit.emulator.engine.carriers import borrow, to_numpy, to_torch, without_autocast
from ipu_kit.emulator.engine.codegen import Function, Step
from ipu_kit.emulator.engine.definition import call_of
from ipu_kit.emulator.engine.device import check_for_device
from ipu_kit.emulator.engine.fusions import fuse
from ipu_kit.emulator.engine.grouping import largest_group
from ipu_kit.emulator.engine.half import round_to_half_
from ipu_kit.emulator.engine.inference import define
from ipu_kit.emulator.engine.model import GRADIENT_PREFIX, GradientObserver, Graph, GroupResult, Progress
from ipu_kit.emulator.engine.randomness import derive_seed
from ipu_kit.emulator.engine.steps import Context, StepMaker
from ipu_kit.emulator.exceptions import popart_runtime_error


def compile_graph(graph: Graph, progress: Progress | None = None, observed: Collection[str] = ()) -> Program:
    """Turn a graph into Python over torch. The gradients of the `observed` tensors go to a run's observer."""
    return Program(graph, progress or (lambda done, total: None), frozenset(observed))


@dataclass
class _Variant:
    """The forward pass for one number of stacked micro-batches."""

    function: Function
    stacked: set[str]


class Program:
    def __init__(self, graph: Graph, progress: Progress, observed: frozenset[str]) -> None:
        self.graph = graph
        total = 2 * len(graph.nodes) + 1
        kernels = {}
        for done, node in enumerate(graph.nodes, 1):
            kernels[node] = define(call_of(graph, node))
            progress(done, total)
        check_for_device(graph, kernels)

        gradients = [name for name in graph.anchors if name.startswith(GRADIENT_PREFIX)]
        self._watched = [name[len(GRADIENT_PREFIX) :] for name in gradients]
        self._observed = observed
        self._anchors = [name for name in graph.anchors if name not in gradients]
        results = [*self._anchors, *self._watched, *graph.statistics.values(), graph.loss]
        self._results = list(dict.fromkeys(name for name in results if name is not None))

        self._fused = fuse(graph, keep={*self._results, *observed})
        kernels = {
            node: kernels.get(node) or define(call_of(self._fused, node)) for node in self._fused.nodes
        }
        self._largest_group = largest_group(self._fused, kernels, self._watched)
        self._split_off_setup({node for node, kernel in kernels.items() if kernel.random})
        self._variants = {1: self._make_variant(1, lambda done: progress(len(graph.nodes) + done, total))}
        progress(total, total)

    def _split_off_setup(self, random: Collection[object]) -> None:
        """Move the nodes that give the same result in every run to a function that runs only when it must."""
        graph = self._fused
        self._settled = [] if graph.training else list(graph.variables)
        self._changing = list(graph.variables) if graph.training else []
        fixed = {*graph.constants, *self._settled} - graph.differentiated
        movable = not (graph.options.floating_point_checks or graph.options.stochastic_rounding)
        maker = StepMaker(graph)
        steps: list[Step] = []
        self._nodes = []
        for node in graph.nodes:
            constant = fixed.issuperset(node.reads) and graph.differentiated.isdisjoint(node.writes)
            if movable and constant and node not in random:
                fixed.update(node.writes)
                steps.extend(maker.steps(node))
            else:
                self._nodes.append(node)
        used = dict.fromkeys([*self._results, *(name for node in self._nodes for name in node.reads)])
        self._prepared_names = [name for name in used if name in fixed or name in graph.constants]
        self._setup = Function(steps, [*graph.constants, *self._settled], self._prepared_names)
        self._constants = [to_torch(value) for value in graph.constants.values()]
        self._prepared: list[torch.Tensor] = []
        self._prepared_from: list[tuple[torch.Tensor, int]] | None = None

    def _make_variant(self, count: int, report: Any = lambda done: None) -> _Variant:
        maker = StepMaker(self._fused, count, self._watched, self._observed)
        tensors = [*self._prepared_names, *self._changing, *self.graph.streams]
        steps: list[Step] = [step for name in tensors for step in maker.taps(name)]
        for done, node in enumerate(self._nodes, 1):
            steps.extend(maker.steps(node))
            report(done * len(self.graph.nodes) // len(self._nodes))
        inputs: list[Hashable] = [*tensors, Context.SEEDS, Context.OBSERVER]
        return _Variant(Function(steps, inputs, self._results), maker.stacked)

    def run(
        self,
        variables: Mapping[str, torch.Tensor],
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
        graph, total = self.graph, len(seeds)
        result = GroupResult()
        with torch.inference_mode(not graph.training), without_autocast():
            shared = [*self._prepare(variables), *(variables[name] for name in self._changing)]
            leaves = self._make_leaves(shared)
            fed = [borrow(streams[name]) for name in graph.streams]
            for rows in _groups(total, self._largest_group):
                count = rows.stop - rows.start
                variant = self._variants.get(count) or self._variants.setdefault(
                    count, self._make_variant(count)
                )
                inputs = [each[rows if count > 1 else rows.start] for each in fed]
                outputs = _call(variant.function, [*shared, *inputs, seeds[rows], observer])
                values = dict(zip(self._results, outputs))
                if graph.training:
                    self._backward(values, leaves, loss_scale, seeds[rows.start], result.gradients)
                self._collect(values, rows, total, result.anchors)
                for name, source in graph.statistics.items():
                    variables[name].copy_((values[source][-1] if count > 1 else values[source]).detach())
        return result

    def _prepare(self, variables: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        current = [variables[name] for name in self._settled]
        if self._prepared_from is None or any(
            tensor is not old or tensor._version != version
            for tensor, (old, version) in zip(current, self._prepared_from)
        ):
            self._prepared_from, self._prepared = None, []
            self._prepared = _call(self._setup, [*self._constants, *current])
            self._prepared_from = [(tensor, tensor._version) for tensor in current]
        return self._prepared

    def _make_leaves(self, shared: list[torch.Tensor]) -> list[torch.Tensor]:
        """Replace each trained variable in `shared` by an alias that autograd follows."""
        trained = set(self.graph.trained)
        leaves = []
        for index, name in enumerate(self._changing, len(self._prepared_names)):
            if name in trained:
                shared[index] = shared[index].detach().requires_grad_()
                leaves.append(shared[index])
        return leaves

    def _backward(
        self,
        values: dict[str, torch.Tensor],
        leaves: list[torch.Tensor],
        loss_scale: float,
        seed: int,
        sums: dict[str, torch.Tensor],
    ) -> None:
        """Add the anchored gradients to `values`, and the weights' gradients to `sums`."""
        graph = self.graph
        loss = values[str(graph.loss)]
        sources = [*leaves, *(values[name] for name in self._watched)]
        found: Sequence[torch.Tensor | None] = [None] * len(sources)
        if sources and loss.requires_grad:
            found = torch.autograd.grad(loss, sources, torch.full_like(loss, loss_scale), allow_unused=True)
        gradients = [torch.zeros_like(x) if each is None else each for each, x in zip(found, sources)]
        for name, gradient in zip(self._watched, gradients[len(leaves) :]):
            values[GRADIENT_PREFIX + name] = gradient.to_dense().clone()
        for index, (name, gradient) in enumerate(zip(graph.trained, _unshared(gradients[: len(leaves)]))):
            if graph.types[name].is_half:
                gradient = gradient.coalesce() if gradient.is_sparse else gradient
                rounding = derive_seed(seed, index) if graph.options.stochastic_rounding else None
                round_to_half_(gradient.values() if gradient.is_sparse else gradient, rounding)
            sums[name] = sums[name].add_(gradient) if name in sums else gradient.to_dense()

    def _collect(
        self, values: Mapping[str, torch.Tensor], rows: slice, total: int, anchors: dict[str, np.ndarray]
    ) -> None:
        for name in self.graph.anchors:
            found = self.graph.types[name]
            array = to_numpy(values[name], found.dtype)
            shape = (total, *found.shape)
            if rows == slice(0, total) and array.size == total * found.size and not self.graph.statistics:
                anchors[name] = array.reshape(shape)
                continue
            if rows.start == 0:
                anchors[name] = np.empty(shape, found.dtype)
            anchors[name][rows] = array


def _groups(total: int, largest: int) -> list[slice]:
    """As few groups as possible, of nearly equal size."""
    count = -(-total // largest)
    return [slice(total * index // count, total * (index + 1) // count) for index in range(count)]


def _call(function: Function, inputs: Sequence[Any]) -> list[torch.Tensor]:
    try:
        return function.call(inputs)
    except (IndexError, RuntimeError) as error:
        raise popart_runtime_error(f"{function.node_that_raised(error)} failed: {error}") from error


def _unshared(gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Autograd may hand out one buffer twice, or a strided view of one."""
    seen, owned = set(), []
    for gradient in gradients:
        if gradient.is_sparse:
            owned.append(gradient)
            continue
        gradient = gradient.contiguous()
        address = gradient.untyped_storage().data_ptr()
        owned.append(gradient.clone() if address in seen else gradient)
        seen.add(address)
    return owned
