"""Poplar's engine options: the strategy's, those for a profile, and the user's environment variable."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from ipu_kit.errors import ConfigError, warn

VARIABLE = "POPLAR_ENGINE_OPTIONS"


def engine_options(own: Mapping[str, str], profile_dir: str | None) -> dict[str, str]:
    """All three merged. The variable wins, as it does inside Poplar, and is itself never changed."""
    options = dict(own)
    if profile_dir is not None:
        options.setdefault("autoReport.all", "true")
        options["autoReport.directory"] = str(Path(profile_dir).expanduser().absolute())
    from_environment = environment_options()
    for key in options.keys() & from_environment.keys():
        if options[key] != from_environment[key]:
            warn(f"{VARIABLE} sets {key} to {from_environment[key]!r}, which overrides {options[key]!r}.")
    return {**options, **from_environment}


def environment_options() -> dict[str, str]:
    text = os.environ.get(VARIABLE, "").strip() or "{}"
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ConfigError(
            f'{VARIABLE} must be a JSON object such as {{"autoReport.all": "true"}}, not {text!r}.'
        )
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in options.items()}
