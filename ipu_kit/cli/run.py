"""`ipu-kit run`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import click

from ipu_kit import sdk
from ipu_kit.cli._options import reporting
from ipu_kit.cli._output import Report
from ipu_kit.cli.check import problems_report
from ipu_kit.errors import ModelError, Problem
from ipu_kit.runtime.first_compile import REPORT_VARIABLE


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--check", is_flag=True, help="Stop at the first compile, and list every problem.")
@click.option("--plan", is_flag=True, help="Stop at the first compile, and estimate memory and work.")
@click.option("--emulate", is_flag=True, help="Emulate even if the Poplar SDK is there.")
@click.option(
    "--json", "as_json", is_flag=True, help="With --check or --plan, print one JSON object on stdout."
)
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as for `python -m`.")
@click.argument("program")
@click.argument("arguments", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def command(
    check: bool,
    plan: bool,
    emulate: bool,
    as_json: bool,
    is_module: bool,
    program: str,
    arguments: tuple[str, ...],
) -> None:
    """Run a PopTorch or PopART program as it is, with no SDK and no IPU."""
    if check and plan:
        raise click.UsageError("Give --check or --plan, not both.")
    if as_json and not (check or plan):
        raise click.UsageError(
            "--json needs --check or --plan. The program's own options come after its name."
        )
    if not is_module and not os.path.exists(program):
        raise click.UsageError(f"There is no file {program!r}. For a module, use -m.")
    if names := sdk.emulate(always=emulate or check or plan):
        click.echo(f"ipu-kit: emulating {' and '.join(names)}, not the Poplar SDK's own.", err=True)
    words = [sys.executable, *(["-m"] if is_module else []), program, *arguments]
    if check or plan:
        _first_compile(
            as_json=as_json, show_traceback=False, words=words, wanted="check" if check else "plan"
        )
    os.execv(sys.executable, words)


@reporting
def _first_compile(words: list[str], wanted: str) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, wanted)
        with subprocess.Popen(words, env={**os.environ, REPORT_VARIABLE: str(file)}) as process:
            try:
                # It may be a child of the program that compiles.
                while process.poll() is None and not file.exists():
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(0.1)
            finally:
                process.kill()
        if not file.exists():
            raise ModelError(
                f"The program ended, with exit code {process.returncode}, before it compiled a model."
            )
        found = json.loads(file.read_text(encoding="utf-8"))
    if "plan" in found:
        return Report(found["plan"], found["text"])
    return problems_report([Problem(**problem) for problem in found["problems"]])
