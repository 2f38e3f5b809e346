"""What `ipu-kit check`, `plan` and `compile` do with a job. None needs an IPU."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ipu_kit.errors import ConfigError, IpuKitError, MachineFault, Problem
from ipu_kit.host.memory import naming_host_memory
from ipu_kit.job import settings
from ipu_kit.job.generating import GeneratorBuild, only_generates, with_generator
from ipu_kit.job.run_state import plan_run
from ipu_kit.job.schema import Job
from ipu_kit.job.workload import Build, Workload, cache_report
from ipu_kit.plan import Plan


def check(job: Job, *, verify: bool = False) -> list[Problem]:
    """The problems of training, then those that only evaluation has."""
    try:
        with naming_host_memory():
            workload, generator = with_generator(job)
            builds = _builds(workload, generator)
    except MachineFault:
        raise
    except IpuKitError as error:
        rules = settings.broken_rules(job, training=job.optimizer is not None)
        return list(dict.fromkeys([*rules, *_problems_of(error)]))
    found = {name: build.strategy.check(**build.arguments, verify=verify) for name, build in builds.items()}
    in_generation = generator.strategy.check_generator(**generator.arguments) if generator else []
    if "train" not in builds:
        return list(dict.fromkeys([*found.get("eval", ()), *in_generation]))
    seen = {(problem.scope, problem.message) for problem in found["train"]}
    in_evaluation = [
        replace(problem, message=f"In evaluation: {problem.message}")
        for problem in found.get("eval", ())
        if (problem.scope, problem.message) not in seen
    ]
    seen.update((problem.scope, problem.message) for problem in found.get("eval", ()))
    in_generation = [
        replace(problem, message=f"In generation: {problem.message}")
        for problem in in_generation
        if (problem.scope, problem.message) not in seen
    ]
    return [*_run_problems(job, builds["train"]), *found["train"], *in_evaluation, *in_generation]


def _builds(workload: Workload, generator: GeneratorBuild | None) -> dict[str, Build]:
    return {} if only_generates(workload.job, generator) else workload.builds()


def plan_job(job: Job) -> Plan:
    """For training if the job has an optimizer, else for its generator, else for inference."""
    workload, generator = with_generator(job)
    if generator and job.optimizer is None:
        return generator.strategy.plan_generator(**generator.arguments)
    build = workload.training() if job.optimizer else workload.inference()
    return build.strategy.plan(**build.arguments)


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
    sessions, (workload, generator) = {}, with_generator(job)
    for name, build in _builds(workload, generator).items():
        with build.strategy.copy(device="offline").build(**build.arguments) as session:
            sessions[name] = cache_report(session)
    if generator:
        with generator.strategy.copy(device="offline").build_generator(**generator.arguments) as built:
            session = built.session
            sessions["generate"] = cache_report(session)
    return {"device": session.device.kind, "cache_path": job.strategy.cache_path, "sessions": sessions}
