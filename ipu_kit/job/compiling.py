"""Compiles a job's sessions into the executable cache, with no IPU."""

from __future__ import annotations

from typing import Any

from ipu_kit.job.schema import Job
from ipu_kit.job.workload import Workload, cache_report


def compile_job(job: Job) -> dict[str, Any]:
    """Returns what `ipu-kit compile --json` prints."""
    sessions = {}
    for name, build in Workload(job).builds().items():
        with build.strategy.copy(device="offline").build(**build.arguments) as session:
            sessions[name] = cache_report(session)
    return {"device": session.device.kind, "cache_path": job.strategy.cache_path, "sessions": sessions}
