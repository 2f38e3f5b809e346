"""`ipu-kit export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from ipu_kit.cli._options import job_command
from ipu_kit.cli._output import Report

if TYPE_CHECKING:
    from ipu_kit.job import Job


@click.command("export")
@job_command("export")
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["bundle", "hf", "popef"]),
    default="bundle",
    help="A bundle (the default), a folder for transformers' from_pretrained, or an executable for Triton.",
)
@click.option(
    "--checkpoint",
    type=click.Path(exists=True, path_type=Path),
    help="A checkpoint, or a run's folder, to take the weights from. Default: the model's initial weights for a "
    "bundle, and the job's run for the others.",
)
@click.option("--overwrite", is_flag=True, help="Replace the export that is in DIR.")
def command(job: Job, output: Path, form: str, checkpoint: Path | None, overwrite: bool) -> Report:
    """Write a bundle that runs without the model's code, a Hugging Face folder, or a PopEF executable."""
    if form == "popef":
        from ipu_kit.job.inference import own_weights
        from ipu_kit.job.popef_export import export_popef

        result = export_popef(job, output, checkpoint=checkpoint, overwrite=overwrite)
        weights = result["checkpoint"] or own_weights(job)
        return Report(
            result, f"Wrote {result['executable']} from {weights}, and {result['config']} for Triton."
        )
    if form == "hf":
        from ipu_kit.job.hf_export import export_hf

        result = export_hf(job, output, checkpoint=checkpoint, overwrite=overwrite)
        weights = result["checkpoint"] or "the model's initial weights"
        return Report(result, f"Wrote {result['folder']} from {weights}. Load it with from_pretrained.")

    from ipu_kit.job.exporting import export

    result = export(job, output, checkpoint=checkpoint, overwrite=overwrite)
    verb = "train" if job.optimizer else "generate --prompt TEXT" if result["generates"] else "infer"
    return Report(result, f"Wrote {result['bundle']}. Run it with: ipu-kit {verb} {result['job']}")
