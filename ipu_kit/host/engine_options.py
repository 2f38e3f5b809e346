"""Poplar's engine options: the strategy's, those for a profile, and the user's environment variables."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from ipu_kit.errors import ConfigError, warn

VARIABLE = "POPLAR_ENGINE_OPTIONS"
TARGET_VARIABLE = "POPLAR_TARGET_OPTIONS"
_PROFILE_SWITCHES = ("autoReport.all", "autoReport.outputGraphProfile", "autoReport.outputExecutionProfile")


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
    options.update(from_environment)
    if any(options.get(key, "false").lower() != "false" for key in _PROFILE_SWITCHES):
        return options
    # PopART takes one of these for a promise of a profile even when it is false, and fails after the compile.
    return {key: value for key, value in options.items() if key not in _PROFILE_SWITCHES}


def target_options() -> dict[str, str]:
    return environment_options(TARGET_VARIABLE)


def environment_options(variable: str = VARIABLE) -> dict[str, str]:
    text = os.environ.get(variable, "").strip() or "{}"
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ConfigError(f'{variable} must be a JSON object such as {{"name": "true"}}, not {text!r}.')
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in options.items()}
