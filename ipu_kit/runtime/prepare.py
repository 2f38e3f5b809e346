"""Takes a model through every pass, in order, and gathers every problem on the way. It needs no device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import ConfigError, Problem
from ipu_kit.graph.gradients import guard_gradients
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.memory_proportion import set_memory_proportions
from ipu_kit.graph.placement import assign_ipus
from ipu_kit.graph.precision import LARGEST_HALF, set_precision
from ipu_kit.graph.scope_settings import LOSS_SCOPE, resolve_settings
from ipu_kit.graph.stages import ipus_used, number_stages, stage_ipus
from ipu_kit.graph.streams import oversized_streams
from ipu_kit.optim.binding import BoundOptimizer
from ipu_kit.optim.popart_optimizer import describe_for_popart
from ipu_kit.optim.settings import StateSettings
from ipu_kit.parallel.partition import partition
from ipu_kit.parallel.serialize import serialize_ops
from ipu_kit.quant.graph_pass import quantize_weights
from ipu_kit.runtime.batching import StepShape
from ipu_kit.runtime.intake import Intake, step_shape
from ipu_kit.strategy.rules import config_problems, ipus_per_replica

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


@dataclass(frozen=True)
class Prepared:
    """All that a backend needs. It can be compiled if `graph.problems` is empty."""

    strategy: IpuStrategy
    graph: Graph
    step: StepShape
    optimizer: BoundOptimizer | None
    state_settings: StateSettings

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
        return describe_for_popart(self.optimizer.spec, tensors, self.state_settings)


def prepare(strategy: IpuStrategy, intake: Intake, processes: int = 1) -> Prepared:
    graph = run_passes(strategy, intake.graph)
    settings = StateSettings.from_strategy(strategy)
    if settings.summed_gradients > 1 or processes > 1:
        settings = replace(settings, summed_gradients=settings.summed_gradients * processes)
    prepared = Prepared(strategy, graph, step_shape(strategy, graph), intake.optimizer, settings)

    if intake.optimizer is not None and not graph.problems:
        intake.optimizer.restrict(_names_with_gradients(graph))
        try:
            prepared.describe_optimizer()
        except ConfigError as error:
            graph.problems.append(Problem("config", str(error)))
    # With a mistyped pattern the placement is not the one meant, and what follows from it would only mislead.
    placed = not any(problem.kind == "config" for problem in graph.problems)
    stages, ipus = (len(stage_ipus(graph)), ipus_used(graph)) if placed and graph.nodes else (None, None)
    graph.problems[:0] = config_problems(strategy, training=graph.training, stages=stages, ipus_used=ipus)
    graph.problems = list(dict.fromkeys(graph.problems))
    return prepared


def run_passes(strategy: IpuStrategy, lowered: Graph) -> Graph:
    """Place the graph and fit it to the strategy. Passes that need every type wait for a faultless lowering."""
    typed = not lowered.problems
    scopes = _scopes(strategy)
    graph = assign_ipus(resolve_settings(lowered, scopes), scopes)
    if typed:
        graph = partition(graph, strategy.mesh or [], pipelined=strategy.enable_pipelining)
        graph = quantize_weights(serialize_ops(graph))
    graph = number_stages(graph, pipelined=strategy.enable_pipelining)
    if typed:
        graph = set_precision(graph, _default_precision(strategy, graph))
        graph = guard_gradients(graph) if graph.training else graph
    graph = set_memory_proportions(graph, strategy.available_memory_proportion)
    graph.problems += oversized_streams(graph)
    return graph


def _scopes(strategy: IpuStrategy) -> dict[str, Any]:
    if strategy.loss_scaling == "auto" or strategy.loss_scaling <= LARGEST_HALF:
        return strategy.scopes
    # The scale is the loss's own gradient, so in fp16 the backward pass would start from infinity.
    return {**strategy.scopes, LOSS_SCOPE: {"precision": "fp32", **strategy.scopes.get(LOSS_SCOPE, {})}}


def _default_precision(strategy: IpuStrategy, graph: Graph) -> str | None:
    """A model after `half()` is traced in fp32, and goes back to fp16 unless the strategy says otherwise."""
    dtypes = {entry.host_dtype for entry in graph.state.values() if entry.is_parameter}
    is_half_model = dtypes == {"float16"} and "enable_fp16" not in strategy.to_dict()
    return "fp16" if strategy.enable_fp16 or is_half_model else None


def _names_with_gradients(graph: Graph) -> list[str]:
    trained = {tensor for tensor, weight in graph.weights.items() if weight.trainable}
    return [name for name, entry in graph.state.items() if not trained.isdisjoint(entry.layout.tensors)]
