"""The `ipu-kit` command. Each public module here is one subcommand, which it exposes as `command`.

Commands import torch, onnx, numpy and rich inside their functions, so that help and config errors are quick.
"""

from __future__ import annotations

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

import click

from ipu_kit import __version__
from ipu_kit.cli._output import fail


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_")

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return importlib.import_module(f"{__name__}.{cmd_name}").command

    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        if "--json" not in words:
            return super().main(words, *rest, **options)
        try:
            sys.exit(super().main(words, *rest, **{**options, "standalone_mode": False}))
        except click.ClickException as error:
            fail(error, as_json=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ipu-kit")
def main() -> None:
    """Check, train and run models on Graphcore IPUs, or on an emulator of them.

    Exit codes: 0 success; 1 the model or the run failed; 2 bad usage or config; 75 a machine fault or a
    stop signal, worth requeueing.
    """
