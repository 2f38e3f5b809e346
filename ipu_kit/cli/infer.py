"""`ipu-kit infer`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from ipu_kit.cli._options import job_command
from ipu_kit.cli._output import Report

if TYPE_CHECKING:
    from ipu_kit.job import Job

_EXISTING = click.Path(exists=True, path_type=Path)


@click.command("infer")
@job_command("infer")
@click.option("--checkpoint", type=_EXISTING, help="A checkpoint, or a run's folder. Default: the job's run.")
@click.option(
    "-i",
    "--input",
    "rows",
    type=_EXISTING,
    help="A table, arrays or an image folder. Default: the job's data.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The .npz file to write. Default: predictions.npz in the job's output folder.",
)
def command(job: Job, checkpoint: Path | None, rows: Path | None, output: Path | None) -> Report:
    """Run the model over rows of data and save its outputs."""
    from ipu_kit.job.inference import infer, own_weights
    from ipu_kit.job.metrics import describe_metrics

    result = infer(job, checkpoint=checkpoint, rows=rows, output=output)
    weights = result["checkpoint"] or own_weights(job)
    lines = [f"Ran {result['rows']:,} rows on {result['device']} with {weights}"]
    if "eval" in result:
        lines.append(f"Evaluation: {describe_metrics(result['eval'])}")
    shapes = ", ".join(f"{name} {shape}" for name, shape in result["outputs"].items())
    return Report(result, "\n".join([*lines, f"Wrote {result['output']}: {shapes}"]))
