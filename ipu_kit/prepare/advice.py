"""Memory planning: what `IpuStrategy.plan` does, and the verdict that `check` includes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import Problem, raise_problems
from ipu_kit.graph.stages import ipus_used, stage_ipus
from ipu_kit.plan.estimate import estimate, estimate_memory
from ipu_kit.plan.memory_options import memory_options
from ipu_kit.plan.report.wording import megabytes
from ipu_kit.plan.result import (
    DISCLAIMER,
    LIKELY_FITS,
    STREAMING_NOTE,
    TOO_LARGE,
    Change,
    IpuMemory,
    Plan,
    verdict_of,
    weights_exceed,
)
from ipu_kit.plan.setup import Setup
from ipu_kit.prepare.auto_split import AutoSplit, trial_passes
from ipu_kit.prepare.frontend import Lowered
from ipu_kit.prepare.prepared import Prepared, prepare
from ipu_kit.strategy.rules import config_problems
from ipu_kit.strategy.scope_settings import CUT_SETTINGS
from ipu_kit.strategy.step import StepShape

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

_CHANGES_IN_A_PROBLEM = 4


@dataclass(frozen=True)
class _Outcome:
    """The memory that the model would need with other options."""

    description: str
    options: dict[str, Any]
    ipus: list[IpuMemory]


def make_plan(strategy: IpuStrategy, lowered: Lowered) -> Plan:
    prepared = prepare(strategy, lowered)
    tolerated = _tolerated_problems(prepared)
    if len(tolerated) < len(prepared.graph.problems):
        raise_problems(prepared.graph.problems)
    setup = _setup(prepared)
    plan = estimate(prepared.graph, setup)
    enough = len(plan.ipus) if plan.verdict == LIKELY_FITS else None
    fewest = _on_fewest_ipus(prepared, setup, below=enough)
    return replace(
        plan,
        changes=[] if enough else _changes(prepared, setup, plan.ipus, fewest),
        fewest_ipus=fewest.options["num_ipus"] // strategy.replicated_graph_count if fewest else enough,
        split=prepared.strategy.scopes if strategy.auto_split else None,
        problems=tolerated,
    )


def memory_problems(prepared: Prepared) -> list[Problem]:
    """One problem if even the lower bound does not fit. None if other problems leave the placement in doubt."""
    doubts = {problem for problem in prepared.graph.problems if problem.kind == "config"}
    if prepared.lowered.problems or doubts - set(_tolerated_problems(prepared)):
        return []
    setup = _setup(prepared)
    ipus, target = estimate_memory(prepared.graph, setup), setup.target
    needs = [
        f"IPU {ipu.ipu} needs at least {megabytes(ipu.low)}" for ipu in ipus if ipu.low > target.capacity
    ]
    if not needs:
        return []
    changes = _changes(prepared, setup, ipus, _on_fewest_ipus(prepared, setup))[:_CHANGES_IN_A_PROBLEM]
    fixes = [f"{change.description} (saves {megabytes(change.saves)})." for change in changes]
    fixes += [STREAMING_NOTE] * weights_exceed(ipus, target.capacity)
    message = (
        f"The model is too large: {', '.join(needs)}, and a {target.name} has {megabytes(target.capacity)}."
    )
    return [
        Problem(
            "memory", f"{message} {DISCLAIMER}", " ".join([*fixes, "`plan` shows what takes the memory."])
        )
    ]


def _tolerated_problems(prepared: Prepared) -> list[Problem]:
    """Those that leave the graph as it is meant: of the pipeline's depth, a stream's size or the optimizer."""
    graph, strategy = prepared.graph, prepared.strategy
    known: dict[str, Any] = {"training": graph.training, "ipus_used": ipus_used(graph)}
    of_depth = set(config_problems(strategy, stages=len(stage_ipus(graph)), **known))
    of_depth -= set(config_problems(strategy, **known))
    harmless = {*of_depth, *prepared.optimizer_problems()}
    return [problem for problem in graph.problems if problem in harmless or problem.kind == "stream"]


def _setup(prepared: Prepared) -> Setup:
    """A pipeline that is too shallow to train is planned with the least accumulation that would do."""
    strategy = prepared.strategy.copy(
        auto_recomputation=prepared.given.auto_recomputation, patterns=prepared.given.patterns
    )
    if strategy.enable_pipelining and prepared.graph.training:
        least = StepShape.least_accumulation(len(stage_ipus(prepared.graph)))
        strategy.accumulation_factor = max(strategy.accumulation_factor, least)
    return Setup(strategy, prepared.optimizer.spec if prepared.optimizer else None)


def _on_fewest_ipus(prepared: Prepared, setup: Setup, below: int | None = None) -> _Outcome | None:
    """With auto_split, on the fewest IPUs that likely do. Cuts made by hand in `scopes` give way to it."""
    if below == 1:
        return None
    given = prepared.given
    scopes = given.scopes if given.auto_split else _without_cuts(given.scopes)
    strategy = setup.strategy.copy(scopes=scopes, chunks_per_ipu=given.chunks_per_ipu)
    splitter = AutoSplit(strategy, prepared.lowered, setup.optimizer)
    for count in () if splitter.problems else splitter.counts():
        if (below is None or count < below) and (split := splitter.propose(count, LIKELY_FITS)):
            total = count * strategy.replicated_graph_count
            description = f"Split the model automatically: `auto_split: true`, `num_ipus: {total}`"
            options = {"auto_split": True, "num_ipus": total, "scopes": scopes}
            return _Outcome(description, options, splitter.memory(split))
    return None


def _without_cuts(scopes: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    rest = {
        pattern: {key: value for key, value in settings.items() if key not in CUT_SETTINGS}
        for pattern, settings in scopes.items()
    }
    return {pattern: settings for pattern, settings in rest.items() if settings}


def _changes(
    prepared: Prepared, setup: Setup, ipus: Sequence[IpuMemory], split: _Outcome | None
) -> list[Change]:
    capacity = setup.target.capacity
    bound = attrgetter("low" if verdict_of(ipus, capacity) == TOO_LARGE else "high")
    fullest = max(ipus, key=bound)
    changes = [
        Change(each.description, each.options, saves, verdict_of(each.ipus, capacity))
        for each in filter(None, [*_with_each_option(prepared, setup, fullest.ipu), split])
        if (saves := bound(fullest) - max(map(bound, each.ipus))) > 0
    ]
    return sorted(changes, key=lambda change: -change.saves)


def _with_each_option(prepared: Prepared, setup: Setup, ipu: int) -> Iterator[_Outcome]:
    for option in memory_options(prepared.graph, setup, prepared.step.micro_batch_size, ipu):
        strategy = setup.strategy.copy(**option.options)
        graph = (
            trial_passes(strategy, prepared.lowered, setup.optimizer)
            if option.changes_graph
            else prepared.graph
        )
        if set(graph.problems) <= set(prepared.graph.problems):
            memory = estimate_memory(graph, Setup(strategy, setup.optimizer, option.row_share))
            yield _Outcome(option.description, option.options, memory)
