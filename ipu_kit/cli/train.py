"""`ipu-kit train`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from ipu_kit.cli._options import job_command
from ipu_kit.cli._output import Report

if TYPE_CHECKING:
    from ipu_kit.job import Job


@click.command("train")
@job_command("train")
@click.option("--resume", is_flag=True, help="Continue from the newest whole checkpoint, if there is one.")
@click.option("--overwrite", is_flag=True, help="Delete the run in the output folder and start again.")
def command(job: Job, resume: bool, overwrite: bool) -> Report:
    """Train the model of a job file."""
    from ipu_kit.job.folder import RunFolder

    RunFolder(job.output_dir).check_usable(
        resume=resume, overwrite=overwrite
    )  # Before the seconds that torch takes.

    from ipu_kit.job.metrics import describe_metrics
    from ipu_kit.job.training import train

    result = train(job, resume=resume, overwrite=overwrite)
    loss = "" if result["loss"] is None else f": last loss {result['loss']:.4g}"
    lines = [f"Trained for {result['steps']:,} steps on {result['device']}{loss}"]
    if "eval" in result:
        lines.append(f"Evaluation: {describe_metrics(result['eval'])}")
    if "best" in result:
        best = {name: value for name, value in result["best"].items() if name not in ("step", "checkpoint")}
        lines[0] += " (stopped early)" * result["stopped_early"]
        lines.append(f"Best: {describe_metrics(best)}, in {result['best']['checkpoint']}")
    return Report(result, "\n".join([*lines, f"Checkpoint: {result['checkpoint']}"]))
