"""`ipu-kit check`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from ipu_kit.cli._options import job_command
from ipu_kit.cli._output import BAD_USAGE, FAILED, Report

if TYPE_CHECKING:
    from ipu_kit.errors import Problem
    from ipu_kit.job import Job


@click.command("check")
@job_command("check")
@click.option(
    "--verify",
    is_flag=True,
    help="Also compare outputs and gradients with eager PyTorch, and fp16 with fp32.",
)
def command(job: Job, verify: bool) -> Report:
    """List every problem of a job, with no IPU and no compile."""
    from ipu_kit.job.commands import check

    return problems_report(check(job, verify=verify))


def problems_report(problems: Sequence[Problem]) -> Report:
    data = {"problems": [problem.to_dict() for problem in problems]}
    if not problems:
        return Report(data, "No problems found.")
    lines = [f"{len(problems)} problem{'s' * (len(problems) > 1)}:"]
    lines += [f"- [{problem.kind}] {problem}" for problem in problems]
    only_config = all(problem.kind == "config" for problem in problems)
    return Report(data, "\n".join(lines), BAD_USAGE if only_config else FAILED)
