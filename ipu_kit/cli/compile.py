"""`ipu-kit compile`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from ipu_kit.cli._options import job_command
from ipu_kit.cli._output import Report

if TYPE_CHECKING:
    from ipu_kit.job import Job


@click.command("compile")
@job_command("compile")
def command(job: Job) -> Report:
    """Compile a job into strategy.cache_path, with no IPU."""
    from ipu_kit.job.commands import compile_job

    result = compile_job(job)
    lines = [
        f"{name}: already in the cache" if status["hit"] else f"{name}: compiled; {status['reason']}"
        for name, status in result["sessions"].items()
    ]
    return Report(result, "\n".join([*lines, f"Cache: {result['cache_path']}"]))
