"""`ipu-kit init`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

import ipu_kit.job
from ipu_kit.cli._options import reporting
from ipu_kit.cli._output import Report
from ipu_kit.errors import ConfigError

_TEMPLATES = Path(ipu_kit.job.__file__).parent / "templates"


@click.command("init")
@click.argument("directory", metavar="DIR", default=".", type=click.Path(file_okay=False, path_type=Path))
@reporting
def command(directory: Path) -> Report:
    """Write a small job to start from: job.yaml and model.py."""
    from ipu_kit.job.loading import json_schema

    files = {name: (_TEMPLATES / name).read_text(encoding="utf-8") for name in ("job.yaml", "model.py")}
    files["job.schema.json"] = json_schema()
    taken = [name for name in files if (directory / name).exists()]
    if taken:
        raise ConfigError(f"{directory} already has {' and '.join(taken)}. Choose another folder.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (directory / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write to {directory}: {error.strerror}. Choose another folder.") from None
    job = str(directory / "job.yaml")
    data = {"job": job, "files": [str(directory / name) for name in files]}
    return Report(data, f"Wrote {', '.join(files)} in {directory}. Next: ipu-kit train {shlex.quote(job)}")
