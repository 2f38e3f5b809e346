"""The pass pipeline: every graph pass, in its order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ipu_kit.graph import ops
from ipu_kit.graph.gradients import guard_gradients
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.legalize import legalize
from ipu_kit.graph.memory_proportion import set_memory_proportions
from ipu_kit.graph.placement import assign_ipus
from ipu_kit.graph.precision import LARGEST_HALF, read_own_precision, set_precision, with_fp32_objective
from ipu_kit.graph.recompute import (
    automatic_mode,
    mark_recomputation,
    recompute_for_loss_scaling,
    restore_problems,
)
from ipu_kit.graph.scope_settings import LOSS_SCOPE, resolve_settings
from ipu_kit.graph.stages import number_stages, start_on_ipu_0
from ipu_kit.graph.streams import oversized_streams
from ipu_kit.graph.transfers import constants_per_ipu, relay_through_stages
from ipu_kit.graph.updates import keep_totals_in_fp32, settle_updates
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.parallel.partition import partition
from ipu_kit.parallel.serialize import serialize_ops
from ipu_kit.prepare.tied_gradients import accumulate_tied_tables, uses_tied_patterns
from ipu_kit.quant.graph_pass import compile_in_quantized, quantize_weights
from ipu_kit.strategy.session_options import requested_values

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


def run_passes(strategy: IpuStrategy, lowered: Graph, optimizer: OptimizerSpec | None) -> Graph:
    """Place the graph and fit it to the strategy's `scopes`. It is `prepare` that resolves `auto_split`."""
    graph = transform(
        strategy,
        place(strategy, lowered),
        optimizer,
        pipelined=strategy.enable_pipelining,
        typed=not lowered.problems,
    )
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


def transform(
    strategy: IpuStrategy,
    graph: Graph,
    optimizer: OptimizerSpec | None,
    *,
    pipelined: bool,
    typed: bool = True,
) -> Graph:
    """Passes that need every type wait for a faultless lowering."""
    if typed:
        graph = partition(graph, strategy.mesh or [], pipelined=pipelined)
        graph = serialize_ops(graph, whole_tied_tables=uses_tied_patterns(strategy, graph, optimizer))
        graph = quantize_weights(graph, recompute=strategy.auto_recomputation is None)
    graph = number_stages(graph, pipelined=pipelined)
    if typed:
        if graph.training:
            graph = with_fp32_objective(graph, has_fp32_scale=_has_fp32_scale(strategy))
        graph = set_precision(keep_totals_in_fp32(graph), default_precision(strategy, graph))
        graph = settle_updates(legalize(graph), pipelined=pipelined)
        graph = guard_gradients(graph) if graph.training else graph
        graph = accumulate_tied_tables(strategy, graph, optimizer)
    return graph


def annotate(strategy: IpuStrategy, graph: Graph) -> Graph:
    graph = mark_recomputation(
        graph, strategy.scopes, strategy.auto_recomputation, pipelined=strategy.enable_pipelining
    )
    return set_memory_proportions(graph, strategy.available_memory_proportion)


def _has_fp32_scale(strategy: IpuStrategy) -> bool:
    return strategy.loss_scaling == "auto" or bool(
        requested_values(strategy).get("ensureFp32LossScaleTensor")
    )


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
