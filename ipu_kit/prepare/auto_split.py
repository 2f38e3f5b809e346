"""Automatic partitioning: proposes cuts from one survey of the model, and checks them with the real passes."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph, Placement
from ipu_kit.graph.stages import ipus_used
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.plan.estimate import estimate_memory
from ipu_kit.plan.result import LIKELY_FITS, TIGHT, TOO_LARGE, IpuMemory, verdict_of
from ipu_kit.plan.setup import Setup
from ipu_kit.plan.split.search import Splitter
from ipu_kit.plan.split.stage_chain import Shape
from ipu_kit.plan.split.units import find_units, measure_units
from ipu_kit.plan.survey import survey
from ipu_kit.prepare.frontend import Lowered
from ipu_kit.prepare.passes import (
    annotate,
    effective_scopes,
    place,
    run_passes,
    transform,
)

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

_MOST_IPUS = 64  # in one replica
# The splitter's figures are approximate at the cuts, so a proposal that misses is tried again with a margin.
_MEMORY_MARGINS = (0.0, 0.08, 0.2)


def resolve_auto_split(strategy: IpuStrategy, lowered: Lowered) -> tuple[IpuStrategy, list[Problem]]:
    """The strategy with cuts in place of `auto_split`. If the model cannot be split, it comes back as it was."""
    if not strategy.auto_split or lowered.session_graph.problems:
        return strategy, []
    splitter = AutoSplit(
        strategy, lowered.session_graph, lowered.optimizer.spec if lowered.optimizer else None
    )
    if splitter.problems:
        return strategy, splitter.problems
    counts = _counts_allowed(strategy, splitter)
    for aim in (LIKELY_FITS, TIGHT, TOO_LARGE):
        for count in counts:
            if split := splitter.propose(count, aim):
                return split, []
    return strategy, splitter.why_not(counts[0])


def _counts_allowed(strategy: IpuStrategy, splitter: AutoSplit) -> list[int]:
    if strategy.num_ipus is not None:
        return [max(strategy.num_ipus // strategy.replicated_graph_count, 1)]
    if isinstance(strategy.available_memory_proportion, list):
        return [len(strategy.available_memory_proportion)]
    needs_several = strategy.enable_pipelining or strategy.chunks_per_ipu > 1
    return splitter.counts(at_least=2 if needs_several else 1)


def without_values(graph: Graph) -> Graph:
    """For trial runs of the passes, which need not copy or quantise any parameter."""
    parameters = {name for name, entry in graph.state.items() if entry.is_parameter}
    weights = {
        name: replace(weight, value=None) for name, weight in graph.weights.items() if name in parameters
    }
    return replace(graph, weights={**graph.weights, **weights})


def trial_passes(strategy: IpuStrategy, lowered: Graph, optimizer: OptimizerSpec | None) -> Graph:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The real run gives them.
        return run_passes(strategy, without_values(lowered), optimizer)


class AutoSplit:
    def __init__(self, strategy: IpuStrategy, lowered: Graph, optimizer: OptimizerSpec | None) -> None:
        self._strategy, self._lowered, self._setup = strategy, lowered, Setup(strategy, optimizer)
        self._memory: dict[str, list[IpuMemory]] = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._units, uncut = find_units(
                place(strategy, without_values(lowered)), effective_scopes(strategy)
            )
            graph = transform(strategy, uncut, optimizer, pipelined=False)
        self._width = ipus_used(graph)
        graph.nodes = [
            replace(node, placement=Placement(0, 0, node.placement.chunk_id)) for node in graph.nodes
        ]
        measure_units(self._units, survey(annotate(strategy, graph), self._setup))
        self.problems = self._pin_problems()

    def counts(self, at_least: int = 1) -> list[int]:
        """The sizes that a replica can have, rising. `at_least` counts an IPU and its shards' IPUs as one."""
        least = max(at_least * self._width, self._highest_pin + self._width)
        sizes = [1 << power for power in range(_MOST_IPUS.bit_length())]
        return [size for size in sizes if size >= least] or [least]

    def propose(self, ipus: int, aim: str) -> IpuStrategy | None:
        """The strategy with the fastest cuts over `ipus` that were found to have no worse a verdict than `aim`."""
        shape = self._shape(ipus)
        if not 0 < shape.stages <= max(len(self._units), 1) or self._highest_pin + self._width > ipus:
            return None
        splitter = Splitter(self._units, shape, self._setup)
        for margin in _MEMORY_MARGINS:
            scopes = (
                splitter.split(self._strategy.scopes, aim, 1 - margin)
                if self._units
                else self._strategy.scopes
            )
            if scopes is None:
                break
            strategy = self._strategy.copy(scopes=scopes, auto_split=False, chunks_per_ipu=1)
            if aim == TOO_LARGE or verdict_of(self.memory(strategy), self._setup.target.capacity) in (
                LIKELY_FITS,
                aim,
            ):
                return strategy
        return None

    def memory(self, strategy: IpuStrategy) -> list[IpuMemory]:
        key = repr(strategy.scopes)
        if key not in self._memory:
            graph = trial_passes(strategy, self._lowered, self._setup.optimizer)
            self._memory[key] = estimate_memory(graph, replace(self._setup, strategy=strategy))
        return self._memory[key]

    def why_not(self, ipus: int) -> list[Problem]:
        replicas, needed = self._strategy.replicated_graph_count, self._highest_pin + self._width
        if needed > ipus:
            message = (
                f"auto_split has {ipus} IPU(s) for each replica, but pinned or sharded scopes need {needed}."
            )
            return [
                Problem("config", message, f"Set num_ipus to {self.counts()[0] * replicas}, or leave it out.")
            ]
        return [
            Problem(
                "config",
                f"auto_split cannot fill {self._shape(ipus).stages} stages: the model has {len(self._units)} "
                "part(s) between possible cuts, of which pinned and tied ones cannot move. A cut needs a scope "
                "that is entered once.",
                "Lower num_ipus or chunks_per_ipu, or name more parts of the model with NameScopeHelper.",
            )
        ]

    @property
    def _highest_pin(self) -> int:
        return max((unit.pin.get("ipu", 0) for unit in self._units), default=0)

    def _shape(self, ipus: int) -> Shape:
        groups = ipus // self._width
        return Shape(groups, self._strategy.chunks_per_ipu if groups > 1 else 1, self._width)

    def _pin_problems(self) -> list[Problem]:
        message = "This scope sets `stage`, but auto_split numbers the stages itself."
        staged = [unit for unit in self._units if "stage" in unit.pin]
        return [
            Problem("config", message, "Pin it with `ipu` alone.", unit.pattern or "") for unit in staged[:1]
        ]
