"""`ipu-kit cache list` and `ipu-kit cache prune`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ipu_kit.cli._options import reporting
from ipu_kit.cli._output import Report
from ipu_kit.errors import ConfigError

if TYPE_CHECKING:
    from ipu_kit.host.cache import CacheEntry

_SIZE = re.compile(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", re.IGNORECASE)

_place = click.argument("place", metavar="DIR|JOB", type=click.Path(path_type=Path))
_config = click.option("--config", metavar="NAME", help="The job to take from a file of named jobs.")


@click.group("cache")
def command() -> None:
    """List or prune compiled executables."""


@command.command("list")
@_place
@_config
@reporting
def list_command(place: Path, config: str | None) -> Report:
    """List the entries of a cache folder, or of a job's cache."""
    from ipu_kit.host.cache import list_entries

    folder = _cache_folder(place, config)
    return _report(folder, "entries", list_entries(folder), "In")


@command.command("prune")
@_place
@_config
@click.option("--older-than", metavar="DAYS", type=click.FloatRange(min=0), help="Remove what lay unused.")
@click.option("--max-size", metavar="SIZE", help="Remove the least recently used, down to a size like 20GB.")
@click.option("--all", "everything", is_flag=True, help="Remove every entry.")
@reporting
def prune_command(
    place: Path, config: str | None, older_than: float | None, max_size: str | None, everything: bool
) -> Report:
    """Remove entries from a cache folder, or from a job's cache."""
    if everything == (older_than is not None or max_size is not None):
        raise ConfigError("Say what to remove: --older-than DAYS, --max-size SIZE, both, or --all alone.")
    max_bytes = 0 if everything else None if max_size is None else _to_bytes(max_size)
    folder = _cache_folder(place, config)

    from ipu_kit.host.cache import prune

    removed = prune(folder, older_than_days=older_than, max_bytes=max_bytes)
    return _report(folder, "removed", removed, "Removed from")


def _cache_folder(place: Path, config: str | None) -> Path:
    if place.is_dir():
        return place
    if not place.exists():
        raise ConfigError(f"There is no {place}. Name a cache folder or a job file.")

    from ipu_kit.job.loading import load_job

    folder = load_job(place, config=config, purpose="read").strategy.cache_path
    if folder is None:
        raise ConfigError(f"{place} sets no strategy.cache_path. Name the cache folder itself.")
    return Path(folder)


def _to_bytes(size: str) -> int:
    match = _SIZE.fullmatch(size)
    if match is None:
        raise ConfigError(f"--max-size {size!r} is not a size. Write it like 500MB, 20GB or 1GiB.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))


def _report(folder: Path, key: str, entries: Sequence[CacheEntry], heading: str) -> Report:
    total = sum(entry.nbytes for entry in entries)
    data: dict[str, Any] = {"cache_path": str(folder), key: list(map(dataclasses.asdict, entries))}
    lines = [
        f"{entry.digest[:16]}  {entry.nbytes / 1e6:10,.1f} MB  "
        f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}  {entry.summary}"
        for entry in entries
    ]
    count = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}"
    lines.append(f"{heading} {folder}: {count}, {total / 1e6:,.1f} MB")
    return Report({**data, "bytes": total}, "\n".join(lines))
