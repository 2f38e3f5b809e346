"""Writes a job as a bundle: a folder that trains and infers without the code of its model or its data."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ipu_kit.capture.bundle import INDEX, Bundle
from ipu_kit.config.yaml import dump_yaml
from ipu_kit.errors import CheckpointError, ConfigError, IpuKitError
from ipu_kit.job import settings
from ipu_kit.job.data.sources import write_arrays
from ipu_kit.job.data.splits import Batch, Rows, Split
from ipu_kit.job.folder import RunFolder, find_checkpoint
from ipu_kit.job.schema import Job
from ipu_kit.job.workload import Build, Workload
from ipu_kit.prepare.export import export_bundle
from ipu_kit.session.checkpoint import read_checkpoint

_log = logging.getLogger(__name__)
_ROWS_PER_READ = 256
_ROWS_COMPARED = 16


def export(
    job: Job, directory: Path, *, checkpoint: Path | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Returns what `ipu-kit export --json` prints."""
    _check_folder(directory, overwrite)
    workload = Workload(job)
    if checkpoint is not None:
        checkpoint = find_checkpoint(checkpoint)
        _load_weights(workload.model, checkpoint)
    elif RunFolder(job.output_dir).checkpoints():
        _log.warning(
            "exporting the initial weights; for the trained ones add --checkpoint %s", job.output_dir
        )
    builds = workload.builds()
    main = builds.get("train") or builds["eval"]
    inference = workload.inference()
    if main.arguments["loss"] is not None and inference.arguments["loss"] is None:
        inference = workload.inference(main.split)  # The graph is to take labels, and data.eval has none.
    export_bundle(
        main.strategy,
        directory=directory,
        eval_strategy=inference.strategy,
        eval_inputs=inference.arguments["inputs"],
        **main.arguments,
    )
    try:
        keys = _write_data(builds, directory) if job.data.may_have("train") or job.data.eval else {}
        text = dump_yaml(_bundled_job(workload, keys, directory))
        (directory / "job.yaml").write_text(text, encoding="utf-8")
    except OSError as error:
        raise IpuKitError(f"Cannot write the bundle {directory}: {error}.") from error
    return {
        "bundle": str(directory),
        "job": str(directory / "job.yaml"),
        "checkpoint": checkpoint and str(checkpoint),
    }


def _check_folder(directory: Path, overwrite: bool) -> None:
    if (directory / INDEX).is_file():
        if not overwrite:
            raise ConfigError(f"{directory} already holds a bundle. Replace it with --overwrite.")
    elif directory.is_dir() and any(directory.iterdir()):
        raise ConfigError(f"{directory} holds files and is no bundle. Name a new or empty folder.")


def _load_weights(model: Any, checkpoint: Path) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(
            "--checkpoint needs a torch model. Give the checkpoint to the bundle's `infer` instead."
        )
    try:
        model.load_state_dict(read_checkpoint(checkpoint).weights)
    except RuntimeError as error:
        raise CheckpointError(f"The checkpoint {checkpoint} does not fit the model. {error}") from None


def _write_data(builds: Mapping[str, Build], directory: Path) -> dict[str, Any]:
    """Save each split under the names of the bundle's inputs. Returns the job's keys that say so."""
    inputs = Bundle(directory).input_names
    keys: dict[str, Any] = {"data": {}}
    for name, build in builds.items():
        binding = build.binding
        new_names = {} if binding.by_name else dict(zip(binding.fed, inputs))
        if binding.labels is not None:
            own_name = binding.labels if binding.by_name else "labels"
            new_names[binding.labels] = keys.setdefault("target", new_names.get(binding.labels, own_name))
        arrays = {new_names.get(old, old): array for old, array in _all_rows(build.split).items()}
        write_arrays(directory / f"{name}.npz", arrays)
        keys["data"][name] = f"{name}.npz"
    return keys


def _all_rows(split: Split) -> Batch:
    some = Rows.between(0, min(split.rows, _ROWS_COMPARED))
    first, second = split.take(some), split.take(Rows(some.indices, some.epochs + 1))
    if any(first[name].tobytes() != second[name].tobytes() for name in first):
        _log.warning("%s draws random samples, and the bundle holds just one draw of each", split.key)
    starts = range(0, split.rows, _ROWS_PER_READ)
    parts = list(
        split.batches(Rows.between(start, min(start + _ROWS_PER_READ, split.rows)) for start in starts)
    )
    return {name: np.concatenate([part[name] for part in parts]) for name in first}


def _bundled_job(workload: Workload, keys: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    job = workload.job
    sections = {**settings.resolved(job, workload.strategy), **keys, "model": {"bundle": "."}}
    sections["data"] = {**keys.get("data", {}), "shuffle": job.data.shuffle}
    sections["train"].pop("output_dir")
    if "accumulation_factor" not in job.strategy.model_fields_set:
        sections["strategy"].pop("accumulation_factor", None)  # It is derived again, for any replica count.
    if callable(workload.loss):
        del sections["loss"]  # It is part of the graphs now.
    for options in (sections["strategy"], sections.get("eval_strategy", {})):
        _localise_paths(options, directory)
    return {name: sections[name] for name in Job.model_fields if name in sections}


def _localise_paths(options: dict[str, Any], directory: Path) -> None:
    for key, folder in (("cache_path", "cache"), ("profile_dir", "profile"), ("dump_dir", "dump")):
        if options.get(key):
            options[key] = folder
    for op in options.get("custom_ops", {}).values():
        if os.path.isfile(op["library"] or ""):
            op["library"] = os.path.basename(shutil.copy(op["library"], directory))
