"""Reads a job file, and reports all that is wrong with it at once. Nothing here imports torch."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ipu_kit.config.validation import validation_problems
from ipu_kit.config.yaml import Document, read_yaml, select_config
from ipu_kit.errors import ConfigError, Problem, raise_problems
from ipu_kit.files import finish_commit
from ipu_kit.job import settings
from ipu_kit.job.overrides import KeyPath, apply_overrides
from ipu_kit.job.paths import anchor_paths
from ipu_kit.job.schema import Job
from ipu_kit.strategy import IpuStrategy
from ipu_kit.strategy.rules import config_problems

_COMMAND_LINE = "command line"
# Top-level keys that start like this only hold anchors.
_ANCHOR_PREFIX = "x-"
_INFERRING = ("infer", "generate", "serve", "bench")
# The sections whose files a purpose may never open, and so does not ask for.
_UNOPENED = {
    **dict.fromkeys([*_INFERRING, "export"], ("data",)),
    "read": ("model", "data", "loss"),
}


class _Overridden(Document):
    """A job's document with overrides applied. `typed` are the key paths that they set."""

    def __init__(self, document: Document, overrides: Sequence[str]) -> None:
        vars(self).update(vars(document))
        self._as_written = copy.deepcopy(self.data) if overrides else None
        self.typed, self.faults = apply_overrides(self.data, overrides)

    def source_of(self, key_path: Sequence[Any]) -> str:
        keys = tuple(key_path)
        is_typed = any(keys[: len(path)] == path for path in self.typed)
        # A key that an override brought in on its way has no line of its own.
        is_new = self.line_of(keys) == self.line_of(keys[:-1]) and any(
            p[: len(keys)] == keys for p in self.typed
        )
        return _COMMAND_LINE if is_typed or is_new else super().source_of(keys)

    def problems_in(self, error: ValidationError) -> list[Problem]:
        """A rule over a whole section, such as the optimizer's, names no key. So the file alone is tried too."""
        problems = validation_problems(error, Job, self)
        if self._as_written is None:
            return problems
        own = set()
        try:
            Job.model_validate(self._as_written)
        except ValidationError as earlier:
            own = {problem.message for problem in validation_problems(earlier, Job)}
        edited = {self.source_of(path[:depth]) for path in self.typed for depth in range(1, len(path))}
        return [
            replace(problem, source=_COMMAND_LINE)
            if problem.source in edited and problem.message not in own
            else problem
            for problem in problems
        ]


def load_job(
    path: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    config: str | None = None,
    purpose: str = "check",
) -> Job:
    """Read a job, with `dotted.key=value` overrides. `config` picks one from a file of named jobs.

    `purpose` is the command that will run it, or "read". It decides which keys and files must be there.
    """
    _finish_export(path)
    document = _Overridden(select_config(read_yaml(path), config, Job.model_fields), overrides)
    data = document.data
    for key in [key for key in data if str(key).startswith(_ANCHOR_PREFIX)]:
        del data[key]
    problems = [Problem("config", fault, source=_COMMAND_LINE) for fault in document.faults]

    folder = Path(os.path.abspath(path)).parent
    missing = anchor_paths(data, folder, document.typed)
    needed = {keys: fault for keys, fault in missing.items() if keys[0] not in _UNOPENED.get(purpose, ())}
    problems += _problems(document, {**needed, **dict(_unmet_needs(data, purpose))})
    try:
        job = Job.model_validate(data)
    except ValidationError as error:
        problems += document.problems_in(error) + _rules_of_strategy_alone(document)
    else:
        # `check` lists the broken rules beside the model's problems, if it gets that far.
        if problems or purpose not in ("check", "read"):
            rules = settings.broken_rules(
                job, training=job.optimizer is not None and purpose not in _INFERRING
            )
            problems += [replace(rule, source=document.source_of(rule.scope.split("."))) for rule in rules]
    raise_problems(sorted(problems, key=_line))

    if job.train.output_dir is None:
        job.train.output_dir = str(folder / "runs" / (config or Path(path).stem))
    job.note_file(Path(os.path.abspath(path)))
    return job


def _finish_export(path: object) -> None:
    """An export that was killed just after its commit leaves a bundle's new files beside its old ones."""
    if not isinstance(path, (str, os.PathLike)):
        return  # `read_yaml` says so.
    folder = Path(path).parent
    try:
        finish_commit(folder)
    except OSError as error:
        raise ConfigError(
            f"A write to {folder} was interrupted, and cannot be finished: {error.strerror}. Copy the folder, "
            "with its hidden entries, to a place that can be written."
        ) from None


def json_schema() -> str:
    """The JSON Schema of one job."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Job.model_json_schema()}
    return json.dumps({**schema, "patternProperties": {f"^{_ANCHOR_PREFIX}": {}}}, indent=2) + "\n"


def _unmet_needs(data: dict[str, Any], purpose: str) -> Iterator[tuple[KeyPath, str]]:
    if purpose == "train" and data.get("optimizer") is None:
        yield ("optimizer",), "training needs one, such as {name: adamw, lr: 1e-3}."
    strategy = data.get("strategy") or {}
    if purpose == "compile" and isinstance(strategy, dict) and not strategy.get("cache_path"):
        yield ("strategy", "cache_path"), "compile needs a folder to keep its result in. Set one."
    rows = data.get("data") or {}
    if (
        purpose == "train"
        and isinstance(rows, dict)
        and not any(map(rows.get, ("train", "builtin", "factory")))
    ):
        yield ("data",), "training needs rows. Give it train: FILE, a factory or a builtin."


def _problems(document: Document, faults: dict[KeyPath, str]) -> list[Problem]:
    return [
        Problem("config", f"{'.'.join(map(str, keys))}: {fault}", source=document.source_of(keys))
        for keys, fault in faults.items()
    ]


def _rules_of_strategy_alone(document: Document) -> list[Problem]:
    """The strategy's broken rules, when a fault elsewhere leaves no Job to ask."""
    try:
        strategy = IpuStrategy()
        strategy.set_options(document.data.get("strategy") or {})
    except ConfigError:
        return []
    source = document.source_of(["strategy"])
    return [replace(p, scope="strategy", source=source) for p in config_problems(strategy, training=None)]


def _line(problem: Problem) -> int:
    line = problem.source.rpartition(":")[2]
    return int(line) if line.isdecimal() else 0
