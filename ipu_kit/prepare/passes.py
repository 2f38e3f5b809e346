"""The pass pipeline: every graph pass, in its order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ipu_kit.graph import ops
from ipu_kit.graph.gradients import guard_gradients
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.legalize import legalize
from ipu_kit.graph.memory_proportion import set_memory_proportions
from ipu_kit.graph.placement import assign_ipus
from ipu_kit.graph.precision import LARGEST_HALF, read_own_precision, set_precision
from ipu_kit.graph.recompute import (
    automatic_mode,
    mark_recomputation,
    may_recompute_unasked,
    recompute_for_loss_scaling,
    restore_problems,
)
from ipu_kit.graph.scope_settings import LOSS_SCOPE, resolve_settings
from ipu_kit.graph.stages import number_stages, start_on_ipu_0
from ipu_kit.graph.streams import oversized_streams
from ipu_kit.graph.tied_tables import PATTERNS as TIED_PATTERNS
from ipu_kit.graph.tied_tables import offer_lookups, tied_lookups
from ipu_kit.graph.transfers import constants_per_ipu, relay_through_stages
from ipu_kit.graph.updates import keep_totals_in_fp32, settle_updates
from ipu_kit.optim.settings import StateSettings
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.parallel.partition import partition
from ipu_kit.parallel.serialize import serialize_ops
from ipu_kit.quant.graph_pass import compile_in_quantized, quantize_weights
from ipu_kit.strategy.session_options import session_option_values

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

_HIDE_ACCUMULATORS = (
    *("accumulatorTensorLocationSettings", "weightTensorLocationSettings", "tensorLocationSettingsOverride"),
    *("meanAccumulationAndReplicationReductionStrategy", "mergeVarUpdate", "batchSerializationSettings"),
    *("enableExplicitMainLoops", "explicitRecomputation"),
)


def run_passes(strategy: IpuStrategy, lowered: Graph, optimizer: OptimizerSpec | None) -> Graph:
    """Place the graph and fit it to the strategy's `scopes`. It is `prepare` that resolves `auto_split`."""
    graph = transform(
        strategy, place(strategy, lowered), strategy.enable_pipelining, typed=not lowered.problems
    )
    graph = accumulate_tied_tables(strategy, graph, optimizer)
    if strategy.enable_pipelining and not graph.problems:
        if strategy.loss_scaling == "auto":
            graph = recompute_for_loss_scaling(graph, strategy.auto_recomputation)
        mode = automatic_mode(graph, strategy.auto_recomputation, pipelined=True)
        graph = relay_through_stages(graph, recomputed=mode is not None)
        if mode == "Pipeline":
            graph.problems += restore_problems(graph, scales_loss=strategy.loss_scaling == "auto")
    graph = constants_per_ipu(compile_in_quantized(annotate(strategy, graph)))
    if strategy.enable_pipelining and _needs_seed(strategy, graph):
        graph = start_on_ipu_0(graph)
    graph.problems += oversized_streams(graph)
    return graph


def place(strategy: IpuStrategy, lowered: Graph) -> Graph:
    scopes = effective_scopes(strategy)
    return assign_ipus(read_own_precision(resolve_settings(lowered, scopes)), scopes)


def transform(strategy: IpuStrategy, graph: Graph, pipelined: bool, *, typed: bool = True) -> Graph:
    """Passes that need every type wait for a faultless lowering."""
    if typed:
        graph = partition(graph, strategy.mesh or [], pipelined=pipelined)
        graph = quantize_weights(serialize_ops(graph), recompute=strategy.auto_recomputation is None)
    graph = number_stages(graph, pipelined=pipelined)
    if typed:
        graph = set_precision(keep_totals_in_fp32(graph), default_precision(strategy, graph))
        graph = settle_updates(legalize(graph), pipelined=pipelined)
        graph = guard_gradients(graph) if graph.training else graph
    return graph


def accumulate_tied_tables(strategy: IpuStrategy, graph: Graph, optimizer: OptimizerSpec | None) -> Graph:
    """By default only in a pipeline that may recompute: one that does not would stash the table itself."""
    if optimizer is None or not graph.training or graph.problems:
        return graph
    asked = strategy.patterns.get(TIED_PATTERNS[0])
    if not (asked or strategy.enable_pipelining):
        return graph
    mode = strategy.auto_recomputation
    may_recompute = may_recompute_unasked(graph, mode) or automatic_mode(graph, mode, pipelined=True)
    if asked is False or not (asked or may_recompute):
        return graph
    settings = StateSettings.from_strategy(strategy).merged_with(optimizer)
    accumulator = np.dtype("float16" if settings.accum_type == "FLOAT16" else "float32")
    is_possible = _finds_accumulators(strategy, optimizer)
    lookups = (
        tied_lookups(graph, accumulator, across_stages=not asked, only_whole=strategy.loss_scaling == "auto")
        if is_possible
        else []
    )
    return offer_lookups(graph, lookups, accumulator) if lookups or asked else graph


def _finds_accumulators(strategy: IpuStrategy, optimizer: OptimizerSpec) -> bool:
    """Whether TiedGatherAccumulate can follow the update back to a plain sum of gradients on the chip."""
    if optimizer.algorithm == "sgd":
        is_traceable = not any(group.values["nesterov"] for group in optimizer.groups)
    else:
        is_traceable = optimizer.rule.popart_class == "Adam" and optimizer.rule.decoupled_decay
    options = session_option_values(
        strategy, training=True, ipus_per_replica=1, pipelined=strategy.enable_pipelining
    )
    return (
        is_traceable
        and strategy.accumulation_factor > 1
        and strategy.patterns.get(TIED_PATTERNS[1], True)
        and not any(value and path.startswith(_HIDE_ACCUMULATORS) for path, value in options.items())
    )


def annotate(strategy: IpuStrategy, graph: Graph) -> Graph:
    graph = mark_recomputation(
        graph, strategy.scopes, strategy.auto_recomputation, pipelined=strategy.enable_pipelining
    )
    return set_memory_proportions(graph, strategy.available_memory_proportion)


def _needs_seed(strategy: IpuStrategy, graph: Graph) -> bool:
    return strategy.enable_stochastic_rounding or any(node.op in ops.RANDOM for node in graph.nodes)


def effective_scopes(strategy: IpuStrategy) -> dict[str, Any]:
    if strategy.loss_scaling == "auto" or strategy.loss_scaling <= LARGEST_HALF:
        return strategy.scopes
    # The scale is the loss's own gradient, so in fp16 the backward pass would start from infinity.
    return {**strategy.scopes, LOSS_SCOPE: {"precision": "fp32", **strategy.scopes.get(LOSS_SCOPE, {})}}


def default_precision(strategy: IpuStrategy, graph: Graph) -> str | None:
    """A model after `half()` is captured in fp32, and goes back to fp16 unless `enable_fp16` is set to false."""
    if strategy.enable_fp16:
        return "fp16"
    dtypes = {entry.host_dtype for entry in graph.state.values() if entry.is_parameter}
    if "enable_fp16" not in strategy.to_dict():
        return "fp16" if dtypes == {"float16"} else None
    is_onnx_half = any(graph.types[name].dtype == "float16" for name in graph.weights)
    return "fp32" if "float16" in dtypes and not is_onnx_half else None
