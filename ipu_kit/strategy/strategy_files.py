"""A strategy's options to and from YAML."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ipu_kit.config.validation import reported, shown
from ipu_kit.config.yaml import dump_yaml, read_yaml, select_config
from ipu_kit.errors import ConfigError, warn
from ipu_kit.strategy.options import StrategyOptions, with_paths_under

FORMAT_VERSION = 1
_JOB_KEYS = ("model", "strategy")


def read_options(path: str | os.PathLike[str], config: str | None) -> dict[str, Any]:
    document = select_config(read_yaml(path), config, [*StrategyOptions.model_fields, *_JOB_KEYS])
    version = document.data.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"{document.source_of(['format_version'])}: format_version is {shown(version)}, but this release "
            f"reads {FORMAT_VERSION}. Upgrade ipu_kit."
        )
    is_job = any(key in document.data for key in _JOB_KEYS)
    if is_job:
        strays = [key for key in document.data if key in StrategyOptions.model_fields]
        if strays:
            raise ConfigError(f"{document.source_of(strays[:1])}: indent {strays[0]} under 'strategy:'.")
        document = document.section("strategy")
    with reported(StrategyOptions, document):
        options = StrategyOptions.model_validate({} if document.data is None else document.data).explicit()
    return with_paths_under(Path(path).absolute().parent, options) if is_job else options


def write_options(options: Mapping[str, Any], path: str | os.PathLike[str] | None) -> str:
    text = dump_yaml({"format_version": FORMAT_VERSION, **_without_functions(options)})
    if path is not None:
        try:
            Path(path).write_text(text, encoding="utf-8")
        except (OSError, TypeError, ValueError) as error:
            raise ConfigError(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from None
    return text


def _without_functions(options: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in options.items():
        if callable(value):
            warn(f"YAML cannot hold a function, so {name!r} is left out. Set it again after from_yaml.")
        elif value is not None:
            kept[name] = _without_functions(value) if isinstance(value, dict) else value
    return kept
