"""What `ipu-kit check` and `ipu-kit compile` do with a job. Neither needs an IPU."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ipu_kit.errors import ConfigError, IpuKitError, MachineFault, Problem
from ipu_kit.host.memory import naming_host_memory
from ipu_kit.job import settings
from ipu_kit.job.run_state import plan_run
from ipu_kit.job.schema import Job
from ipu_kit.job.workload import Build, Workload, cache_report


def check(job: Job, *, verify: bool = False) -> list[Problem]:
    """The problems of training, then those that only evaluation has."""
    try:
        with naming_host_memory():
            builds = Workload(job).builds()
    except MachineFault:
        raise
    except IpuKitError as error:
        rules = settings.broken_rules(job, training=job.optimizer is not None)
        return list(dict.fromkeys([*rules, *_problems_of(error)]))
    found = {name: build.strategy.check(**build.arguments, verify=verify) for name, build in builds.items()}
    if "train" not in builds:
        return found["eval"]
    seen = {(problem.scope, problem.message) for problem in found["train"]}
    in_evaluation = [
        replace(problem, message=f"In evaluation: {problem.message}")
        for problem in found.get("eval", ())
        if (problem.scope, problem.message) not in seen
    ]
    return [*_run_problems(job, builds["train"]), *found["train"], *in_evaluation]


def _run_problems(job: Job, build: Build) -> list[Problem]:
    try:
        plan_run(job, build, {})
    except ConfigError as error:
        return _problems_of(error)
    return []


def _problems_of(error: IpuKitError) -> list[Problem]:
    return error.problems or [Problem("config" if isinstance(error, ConfigError) else "capture", str(error))]


def compile_job(job: Job) -> dict[str, Any]:
    """Returns what `ipu-kit compile --json` prints."""
    sessions = {}
    for name, build in Workload(job).builds().items():
        with build.strategy.copy(device="offline").build(**build.arguments) as session:
            sessions[name] = cache_report(session)
    return {"device": session.device.kind, "cache_path": job.strategy.cache_path, "sessions": sessions}
