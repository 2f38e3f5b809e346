"""`ipu-kit plan`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from ipu_kit.cli._options import job_command
from ipu_kit.cli._output import Report

if TYPE_CHECKING:
    from ipu_kit.job import Job


@click.command("plan")
@job_command("plan")
@click.option(
    "--html", metavar="FILE", type=click.Path(path_type=Path), help="Also write the plan as a web page."
)
def command(job: Job, html: Path | None) -> Report:
    """Estimate memory and work on each IPU, with no IPU and no compile."""
    from ipu_kit.job.commands import plan_job
    from ipu_kit.job.inputs import refuse_overwriting
    from ipu_kit.plan.report.terminal import show

    refuse_overwriting(job, "--html", [html] if html else [])
    plan = plan_job(job)
    if html is not None:
        plan.to_html(html)
    return Report(plan.to_dict(), lambda: show(plan))
