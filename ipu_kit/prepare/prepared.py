"""Takes a model through every pass, in order, and gathers every problem on the way. It needs no device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import ConfigError, Problem
from ipu_kit.graph.ir import Graph, TensorType
from ipu_kit.graph.recompute import automatic_mode
from ipu_kit.graph.stages import ipus_used, stage_ipus
from ipu_kit.graph.tied_tables import PATTERNS as TIED_PATTERNS
from ipu_kit.graph.tied_tables import SPARSE
from ipu_kit.optim.binding import BoundOptimizer
from ipu_kit.optim.conversions import popart_dtype, popart_slots
from ipu_kit.optim.popart_optimizer import describe_for_popart
from ipu_kit.optim.settings import StateSettings
from ipu_kit.prepare.auto_split import resolve_auto_split
from ipu_kit.prepare.frontend import Lowered, step_shape
from ipu_kit.prepare.layer_numbers import number_layers
from ipu_kit.prepare.observe import ObservedGradients, observe_gradients
from ipu_kit.prepare.passes import run_passes
from ipu_kit.prepare.state_rules import state_problems
from ipu_kit.strategy.rules import config_problems, ipus_per_replica
from ipu_kit.strategy.step import StepShape

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


@dataclass(frozen=True)
class Prepared:
    """All that a backend needs. It can be compiled if `graph.problems` is empty."""

    strategy: (
        IpuStrategy  # with auto_split's cuts as scopes, and the recomputation and patterns that it needs
    )
    graph: Graph
    step: StepShape
    optimizer: BoundOptimizer | None
    state_settings: StateSettings
    # What it was made from, for trying other options.
    given: IpuStrategy
    lowered: Graph
    observed: ObservedGradients = field(default_factory=ObservedGradients)

    @property
    def current_settings(self) -> StateSettings:
        """With the loss scale that the session was last given."""
        scale = self.optimizer and self.optimizer.loss_scale
        return replace(self.state_settings, loss_scaling=scale) if scale else self.state_settings

    @property
    def ipus_per_replica(self) -> int:
        return ipus_per_replica(self.strategy, ipus_used(self.graph))

    @property
    def num_ipus(self) -> int:
        return self.ipus_per_replica * self.step.replicas

    def describe_optimizer(self) -> dict[str, Any] | None:
        """PopART's optimizer as JSON, with the hyper-parameters as they were last read."""
        if self.optimizer is None:
            return None
        tensors = {name: self.graph.state[name].layout.tensors for name in self.optimizer.trained}
        return describe_for_popart(self.optimizer.spec, tensors, self.current_settings)

    def optimizer_problems(self) -> list[Problem]:
        try:
            self.describe_optimizer()
        except ConfigError as error:
            return [Problem("config", str(error))]
        return []


def prepare(strategy: IpuStrategy, lowered: Lowered, processes: int = 1) -> Prepared:
    strategy, layer_problems = number_layers(strategy, lowered.graph)
    resolved, split_problems = resolve_auto_split(strategy, lowered)
    graph = run_passes(resolved, lowered.session_graph, lowered.optimizer.spec if lowered.optimizer else None)
    graph.problems += layer_problems + split_problems
    mode = automatic_mode(graph, strategy.auto_recomputation, pipelined=strategy.enable_pipelining)
    if mode is not None:
        resolved = resolved.copy(auto_recomputation=mode)
    graph.problems += state_problems(resolved, graph, processes)
    if any(SPARSE in node.settings for node in graph.nodes):
        resolved = resolved.copy(patterns={**resolved.patterns, **dict.fromkeys(TIED_PATTERNS, True)})
    settings = StateSettings.from_strategy(strategy, processes)
    prepared = Prepared(
        resolved,
        graph,
        step_shape(strategy, graph),
        lowered.optimizer,
        settings,
        strategy,
        lowered.session_graph,
    )

    if lowered.optimizer is not None and not graph.problems:
        lowered.optimizer.restrict(_names_with_gradients(graph))
        graph.problems += prepared.optimizer_problems()
    if not graph.problems:
        prepared = observe_gradients(prepared, lowered.request.observed_gradients)
    # With a mistyped pattern or a failed split the placement is not the one meant, and would only mislead.
    placed = not (resolved.auto_split or any(problem.kind == "config" for problem in graph.problems))
    stages, ipus = (len(stage_ipus(graph)), ipus_used(graph)) if placed and graph.nodes else (None, None)
    has_fp16 = None if graph.problems else any(type_.dtype == "float16" for type_ in graph.types.values())
    graph.problems[:0] = config_problems(
        strategy, training=graph.training, stages=stages, ipus_used=ipus, has_fp16=has_fp16
    )
    graph.problems = list(dict.fromkeys(graph.problems))
    return prepared


def _names_with_gradients(graph: Graph) -> list[str]:
    trained = {tensor for tensor, weight in graph.weights.items() if weight.trainable}
    return [name for name, entry in graph.state.items() if not trained.isdisjoint(entry.layout.tensors)]


def state_variables(prepared: Prepared) -> dict[str, TensorType]:
    """The tensors that PopART adds to the graph's weights for its optimizer."""
    graph, variables = prepared.graph, {}
    for name, prefix, is_scalar in state_slots(prepared):
        assert prepared.optimizer is not None
        dtype = popart_dtype(prepared.optimizer.spec, prefix, prepared.state_settings)
        for tensor in graph.state[name].layout.tensors:
            variables[prefix + tensor] = TensorType(dtype, () if is_scalar else graph.types[tensor].shape)
    return variables


def state_slots(prepared: Prepared) -> Iterator[tuple[str, str, bool]]:
    bound = prepared.optimizer
    if bound is not None:
        for name in bound.trained:
            for prefix, is_scalar in popart_slots(bound.spec, name, prepared.state_settings).items():
                yield name, prefix, is_scalar
