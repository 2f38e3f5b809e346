"""`export --format popef`: the job's forward pass without its loss, compiled, with the trained weights."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ipu_kit.errors import CheckpointError, ConfigError
from ipu_kit.files import has_user_files
from ipu_kit.job import settings
from ipu_kit.job.deployment import Deployment
from ipu_kit.job.schema import Job
from ipu_kit.prepare.request import Request
from ipu_kit.runtime import popef
from ipu_kit.session.checkpoint import read_checkpoint


def export_popef(
    job: Job, directory: Path, *, checkpoint: Path | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Returns what `ipu-kit export --format popef --json` prints."""
    popef.offline_target(settings.evaluation_strategy(job, settings.training_strategy(job)))
    if (directory / popef.EXECUTABLE).is_file():
        if not overwrite:
            raise ConfigError(f"{directory} already holds an executable. Replace it with --overwrite.")
    elif has_user_files(directory):
        raise ConfigError(
            f"{directory} holds files and is no export of this kind. Name a new or empty folder."
        )
    deployment = Deployment(job, checkpoint, forward=True)
    build, checkpoint = deployment.inference(), deployment.checkpoint
    weights = read_checkpoint(checkpoint, mapped=True).weights if checkpoint else None
    try:
        interface = popef.export_popef(build.strategy, Request(**build.arguments), directory, weights)
    except OSError as error:
        raise CheckpointError(f"Cannot write {directory}: {error}") from error
    return {
        "folder": str(directory),
        "executable": str(directory / popef.EXECUTABLE),
        "config": str(directory / popef.CONFIG),
        "checkpoint": checkpoint and str(checkpoint),
        **interface,
    }
