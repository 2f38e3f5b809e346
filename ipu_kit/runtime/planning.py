"""What `IpuStrategy.plan` does, and the memory verdict that `check` includes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import Problem, raise_problems
from ipu_kit.graph.stages import ipus_used, stage_ipus
from ipu_kit.plan.estimate import estimate, estimate_memory
from ipu_kit.plan.levers import levers
from ipu_kit.plan.result import DISCLAIMER, LIKELY_FITS, TOO_LARGE, Change, IpuMemory, Plan, verdict_of
from ipu_kit.plan.setup import Setup
from ipu_kit.plan.wording import megabytes
from ipu_kit.runtime.auto_split import MOST_IPUS, AutoSplit, trial_passes
from ipu_kit.runtime.intake import Intake
from ipu_kit.runtime.prepare import Prepared, prepare
from ipu_kit.strategy.rules import config_problems
from ipu_kit.strategy.scope_settings import CUT_SETTINGS

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

_CHANGES_IN_A_PROBLEM = 4


def make_plan(strategy: IpuStrategy, intake: Intake) -> Plan:
    prepared = prepare(strategy, intake)
    tolerated = _tolerated_problems(prepared)
    if len(tolerated) < len(prepared.graph.problems):
        raise_problems(prepared.graph.problems)
    setup = _setup(prepared)
    plan = estimate(prepared.graph, setup)
    free = strategy if strategy.auto_split else _without_cuts(strategy)
    below = len(plan.ipus) if plan.verdict == LIKELY_FITS else None
    fewest = _fewest_ipus(free.copy(accumulation_factor=setup.strategy.accumulation_factor), prepared, below)
    return replace(
        plan,
        changes=[] if plan.verdict == LIKELY_FITS else _changes(prepared, plan.ipus, fewest),
        fewest_ipus=fewest[0] if fewest else below,
        split=prepared.strategy.scopes if strategy.auto_split else None,
        problems=tolerated,
    )


def memory_problems(prepared: Prepared) -> list[Problem]:
    """One problem if even the lower bound does not fit. None if other problems leave the placement in doubt."""
    tolerated = _tolerated_problems(prepared)
    doubts = [
        problem
        for problem in prepared.graph.problems
        if problem.kind == "config" and problem not in tolerated
    ]
    if prepared.lowered.problems or doubts:
        return []
    setup = _setup(prepared)
    ipus, target = estimate_memory(prepared.graph, setup), setup.target
    if verdict_of(ipus, target.capacity) != TOO_LARGE:
        return []
    needs = ", ".join(
        f"IPU {ipu.ipu} at least {megabytes(ipu.low)}" for ipu in ipus if ipu.low > target.capacity
    )
    changes = _changes(prepared, ipus, _fewest_ipus(_without_cuts(setup.strategy), prepared))
    fixes = [
        f"{change.description} (saves {megabytes(change.saves)})."
        for change in changes[:_CHANGES_IN_A_PROBLEM]
    ]
    message = (
        f"The model is too large. A {target.name} has {megabytes(target.capacity)}, and it needs on {needs}."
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
    strategy = prepared.strategy
    if strategy.enable_pipelining and prepared.graph.training:
        least = 2 * len(stage_ipus(prepared.graph)) - 1
        strategy = strategy.copy(accumulation_factor=max(strategy.accumulation_factor, least))
    return Setup(strategy, prepared.optimizer.spec if prepared.optimizer else None)


def _without_cuts(strategy: IpuStrategy) -> IpuStrategy:
    scopes = {
        pattern: {key: value for key, value in settings.items() if key not in CUT_SETTINGS}
        for pattern, settings in strategy.scopes.items()
    }
    return strategy.copy(scopes={pattern: settings for pattern, settings in scopes.items() if settings})


def _fewest_ipus(
    strategy: IpuStrategy, prepared: Prepared, below: int | None = None
) -> tuple[int, dict[str, Any], list[IpuMemory]] | None:
    """The fewest IPUs on which auto_split likely fits the model, with the options for it and the memory then."""
    if below == 1:
        return None
    splitter = AutoSplit(strategy, prepared.lowered, prepared.optimizer.spec if prepared.optimizer else None)
    for count in () if splitter.problems else splitter.counts():
        if count < (below or MOST_IPUS + 1) and (split := splitter.propose(count, LIKELY_FITS)):
            total = count * strategy.replicated_graph_count
            return (
                count,
                {"auto_split": True, "num_ipus": total, "scopes": strategy.scopes},
                splitter.memory(split),
            )
    return None


def _changes(
    prepared: Prepared, ipus: Sequence[IpuMemory], fewest: tuple[int, dict[str, Any], list[IpuMemory]] | None
) -> list[Change]:
    capacity = _setup(prepared).target.capacity
    bound = "low" if verdict_of(ipus, capacity) == TOO_LARGE else "high"
    fullest = max(ipus, key=lambda ipu: getattr(ipu, bound))
    outcomes = list(_outcomes(prepared, fullest.ipu))
    if fewest is not None:
        _, options, memory = fewest
        outcomes.append(
            (
                f"Split the model automatically: `auto_split: true`, `num_ipus: {options['num_ipus']}`",
                options,
                memory,
            )
        )
    changes = [
        Change(
            text,
            options,
            getattr(fullest, bound) - max(getattr(ipu, bound) for ipu in after),
            verdict_of(after, capacity),
        )
        for text, options, after in outcomes
    ]
    return sorted((change for change in changes if change.saves > 0), key=lambda change: -change.saves)


def _outcomes(prepared: Prepared, ipu: int) -> Iterator[tuple[str, dict[str, Any], list[IpuMemory]]]:
    setup = _setup(prepared)
    for lever in levers(prepared.graph, setup, prepared.step.micro_batch_size, ipu):
        strategy = setup.strategy.copy(**lever.options)
        graph = trial_passes(strategy, prepared.lowered) if lever.changes_graph else prepared.graph
        if set(graph.problems) <= set(prepared.graph.problems):
            yield (
                lever.description,
                lever.options,
                estimate_memory(graph, Setup(strategy, setup.optimizer, lever.row_share)),
            )
