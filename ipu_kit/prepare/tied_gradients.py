"""Sparse gradient accumulation for a tied table: whether a build's options and optimizer allow PopART's patterns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ipu_kit.graph.ir import Graph
from ipu_kit.graph.recompute import automatic_mode, may_recompute_unasked
from ipu_kit.graph.tied_tables import PATTERNS, offer_lookups, tied_lookups
from ipu_kit.optim.settings import StateSettings
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.strategy.session_options import session_option_values

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

_HIDE_ACCUMULATORS = (
    *("accumulatorTensorLocationSettings", "weightTensorLocationSettings", "tensorLocationSettingsOverride"),
    *("meanAccumulationAndReplicationReductionStrategy", "mergeVarUpdate", "batchSerializationSettings"),
    *("enableExplicitMainLoops", "explicitRecomputation"),
)


def uses_tied_patterns(strategy: IpuStrategy, graph: Graph, optimizer: OptimizerSpec | None) -> bool:
    """By default only in a pipeline that may recompute: one that does not would stash the table itself."""
    if optimizer is None or not graph.training:
        return False
    wanted, mode = strategy.patterns.get(PATTERNS[0]), strategy.auto_recomputation
    if wanted is None and strategy.enable_pipelining:
        wanted = may_recompute_unasked(graph, mode) or automatic_mode(graph, mode, pipelined=True) is not None
    return bool(wanted) and _finds_accumulators(strategy, optimizer)


def accumulate_tied_tables(strategy: IpuStrategy, graph: Graph, optimizer: OptimizerSpec | None) -> Graph:
    if optimizer is None or not graph.training or graph.problems:
        return graph
    asked, lookups = strategy.patterns.get(PATTERNS[0]), []
    settings = StateSettings.from_strategy(strategy).merged_with(optimizer)
    accumulator = np.dtype("float16" if settings.accum_type == "FLOAT16" else "float32")
    if uses_tied_patterns(strategy, graph, optimizer):
        scales_loss = strategy.loss_scaling == "auto"
        lookups = tied_lookups(graph, accumulator, across_stages=not asked, only_whole=scales_loss)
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
        and strategy.patterns.get(PATTERNS[1], True)
        and not any(value and path.startswith(_HIDE_ACCUMULATORS) for path, value in options.items())
    )
