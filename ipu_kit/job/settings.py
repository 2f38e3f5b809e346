"""What follows from a job's keys alone: its strategies, its batch arithmetic and its resolved form."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ipu_kit.errors import ConfigError, Problem, raise_problems
from ipu_kit.host.launch import current_launch
from ipu_kit.job.schema import Data, Job
from ipu_kit.strategy import IpuStrategy
from ipu_kit.strategy.rules import config_problems


def training_strategy(job: Job) -> IpuStrategy:
    strategy = IpuStrategy(**{**job.strategy.explicit(), "random_seed": job.seed})
    if job.train.global_batch_size is not None:
        _fit_batch(strategy, job.train.global_batch_size)
    return strategy


def evaluation_strategy(job: Job, strategy: IpuStrategy) -> IpuStrategy:
    """The job's `strategy` with the changes in its `eval_strategy`."""
    changes = job.eval_strategy.explicit() if job.eval_strategy else {}
    # Rounding at random would make the metrics depend on the evaluations before, and so on a resume.
    steady = (
        {"enable_stochastic_rounding": False} if job.optimizer and strategy.enable_stochastic_rounding else {}
    )
    return strategy.copy(**{"is_training": None, **steady, **changes})


def broken_rules(job: Job, *, training: bool) -> list[Problem]:
    """The rules between options that need no model. A problem's scope is the section that breaks it."""
    try:
        strategy = training_strategy(job)
    except ConfigError as error:
        return error.problems
    found = dict.fromkeys(config_problems(strategy, training=True) if training else (), "strategy")
    if not training or job.data.may_have("eval"):
        for problem in config_problems(evaluation_strategy(job, strategy), training=False):
            found.setdefault(problem, "eval_strategy" if job.eval_strategy else "strategy")
    return [replace(problem, scope=section) for problem, section in found.items()]


def batch_factors(strategy: IpuStrategy) -> dict[str, int]:
    """The numbers whose product is the rows of one update, over all processes."""
    launch = current_launch()
    return {
        "micro_batch_size": strategy.micro_batch_size or 1,
        "accumulation_factor": strategy.accumulation_factor,
        "replicated_graph_count": launch.local_replicas or strategy.replicated_graph_count,
        **({"processes": launch.world_size} if launch.world_size > 1 else {}),
    }


def describe_product(factors: Mapping[str, int]) -> str:
    return " x ".join(f"{name} {value}" for name, value in factors.items())


def _fit_batch(strategy: IpuStrategy, rows: int) -> None:
    """Derive the accumulation factor, or else the micro-batch size if that is the one left open."""
    free = "micro_batch_size" if strategy.micro_batch_size is None else "accumulation_factor"
    factors = batch_factors(strategy)
    if free in strategy.to_dict() and math.prod(factors.values()) != rows:
        made = f"{math.prod(factors.values())} ({describe_product(factors)})"
        _refuse_batch(
            f"it is {rows}, but the strategy makes {made}.", f"Leave {free} out, and it is derived."
        )
    del factors[free]
    unit = math.prod(factors.values())
    if rows % unit:
        nearest = " or ".join(str(count * unit) for count in (rows // unit, rows // unit + 1) if count)
        _refuse_batch(
            f"{rows} is no multiple of {unit} ({describe_product(factors)}).", f"Set it to {nearest}."
        )
    setattr(strategy, free, rows // unit)


def _refuse_batch(message: str, fix: str) -> None:
    raise_problems([Problem("config", message, fix, scope="train.global_batch_size")])


def resolved(job: Job, strategy: IpuStrategy) -> dict[str, Any]:
    """The job as plain data, with what `strategy` derived. It loads as the same job from any folder."""
    sections = job.model_dump(by_alias=True, exclude={"strategy", "eval_strategy"})
    for name in ("pack", "encoding", "decimal"):  # A checkpoint from before these keys has not changed.
        if sections["data"][name] == Data.model_fields[name].default:
            del sections["data"][name]
    sections = {name: _without_blanks(value) for name, value in sections.items() if value is not None}
    sections["strategy"] = strategy.to_dict()
    if job.eval_strategy is not None:
        sections["eval_strategy"] = job.eval_strategy.explicit()
    return {name: sections[name] for name in Job.model_fields if name in sections}


def _without_blanks(section: Any) -> Any:
    if isinstance(section, list):
        return [_without_blanks(item) for item in section]
    if not isinstance(section, dict):
        return section
    kept = {key: value for key, value in section.items() if value not in (None, {}, [])}
    return {key: value if key == "args" else _without_blanks(value) for key, value in kept.items()}


def changes_between(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The keys of two resolved jobs that differ, with both values."""
    old, new = dict(_leaves(before)), dict(_leaves(after))
    return [
        f"{key} {old.get(key, 'unset')} -> {new.get(key, 'unset')}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


def _leaves(section: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
