"""The strategies under which a buffer that forward writes would not hold what it holds in torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.relayout import state_name
from ipu_kit.graph.updates import updates
from ipu_kit.optim.state import listing
from ipu_kit.strategy.session_options import session_option_values

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


def state_problems(strategy: IpuStrategy, graph: Graph, processes: int) -> list[Problem]:
    """`strategy` has the `auto_recomputation` that the graph will be compiled with."""
    written = updates(graph)
    if not written:
        return []
    pipelined, reasons = strategy.enable_pipelining, []
    if strategy.replicated_graph_count > 1 or (processes > 1 and graph.training):
        reason = "Each replica would write its own copy, from only its share of the micro-batches."
        reasons.append(
            (reason, "Use one replica in one process, and accumulation_factor for a larger batch.")
        )
    if pipelined and graph.training and strategy.auto_recomputation not in (None, "NoRecompute"):
        reason = "A pipeline recomputes a stage after later micro-batches have written again."
        reasons.append((reason, "Turn recomputation off, or enable_pipelining."))
    options = session_option_values(
        strategy, training=graph.training, ipus_per_replica=1, pipelined=pipelined
    )
    if options.get("delayVarUpdates") is False or options.get("explicitRecomputation"):
        reason = "Without delayed updates PopART may write before the old value has been read."
        reasons.append((reason, "Leave delayVarUpdates and explicitRecomputation at their defaults."))
    if strategy.runtime == "poptorch":
        reasons.append(("Only the PopART runtime keeps such state.", "Set runtime='popart'."))
    names = listing(dict.fromkeys(repr(state_name(graph, tensor)) for tensor in written))
    first = next(iter(written.values()))
    return [first.problem("config", f"forward writes to {names}. {reason}", fix) for reason, fix in reasons]
