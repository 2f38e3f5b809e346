"""Finds the problems of a job's sessions and data, without a device or a compile."""

from __future__ import annotations

from dataclasses import replace

from ipu_kit.errors import ConfigError, IpuKitError, Problem
from ipu_kit.job.order import Position
from ipu_kit.job.schema import Job
from ipu_kit.job.training import row_order, total_steps
from ipu_kit.job.workload import Build, Workload


def check(job: Job, *, verify: bool = False) -> list[Problem]:
    """The problems of training, then those that only evaluation has."""
    try:
        builds = Workload(job).builds()
    except IpuKitError as error:
        return _problems_of(error)
    found = {name: build.strategy.check(**build.arguments, verify=verify) for name, build in builds.items()}
    if "train" not in builds:
        return found["eval"]
    seen = {(problem.scope, problem.message) for problem in found["train"]}
    in_evaluation = [
        replace(problem, message=f"In evaluation: {problem.message}")
        for problem in found.get("eval", ())
        if (problem.scope, problem.message) not in seen
    ]
    return [*_length_problems(job, builds["train"]), *found["train"], *in_evaluation]


def _length_problems(job: Job, build: Build) -> list[Problem]:
    try:
        total_steps(job, row_order(job, build), Position(), 0, build.strategy.batches_per_step)
    except ConfigError as error:
        return _problems_of(error)
    return []


def _problems_of(error: IpuKitError) -> list[Problem]:
    return error.problems or [Problem("config" if isinstance(error, ConfigError) else "capture", str(error))]
