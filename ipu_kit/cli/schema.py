"""`ipu-kit schema`."""

from __future__ import annotations

import click


@click.command("schema")
@click.option("--json", is_flag=True, expose_value=False, help="Changes nothing: a schema is JSON.")
def command() -> None:
    """Print the JSON Schema of job files, for editors."""
    from ipu_kit.job.loading import json_schema

    click.echo(json_schema(), nl=False)
