"""Writes a job as a bundle: a folder that trains and infers without the code of its model or its data."""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ipu_kit.capture.bundle import INDEX, USUAL_FILES, write_bundle
from ipu_kit.config.yaml import dump_yaml
from ipu_kit.errors import CheckpointError, ConfigError, IpuKitError, raise_problems
from ipu_kit.files import current_file, has_user_files
from ipu_kit.generation.build import Design, design
from ipu_kit.job import settings
from ipu_kit.job.data.array_files import ArrayWriter
from ipu_kit.job.data.splits import Rows, Split
from ipu_kit.job.folder import RunFolder, find_checkpoint
from ipu_kit.job.generating import (
    GeneratorBuild,
    can_generate,
    generator_build,
    only_generates,
    with_generator,
)
from ipu_kit.job.inputs import refuse_overwriting
from ipu_kit.job.run_state import trained_job
from ipu_kit.job.schema import METRICS, Job
from ipu_kit.job.workload import Build, Workload
from ipu_kit.prepare.export import export_bundle
from ipu_kit.session.checkpoint import read_checkpoint

_log = logging.getLogger(__name__)
_ROWS_COMPARED = 16


def export(
    job: Job, directory: Path, *, checkpoint: Path | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Returns what `ipu-kit export --json` prints."""
    _check_folder(directory, overwrite)
    if job.data.pack:
        _log.warning("a bundle has the same inputs in training and in inference, so its rows are not packed")
        job = job.model_copy(update={"data": job.data.model_copy(update={"pack": False})})
    checkpoint = checkpoint and find_checkpoint(checkpoint)
    workload, asked = with_generator(job, trained_job(checkpoint))
    if checkpoint is not None:
        load_weights(workload.model, checkpoint)
    elif RunFolder(job.output_dir).checkpoints():
        weights = "the bundle's own" if job.model.bundle else "the initial"
        _log.warning(
            "exporting %s weights; for the trained ones add --checkpoint %s", weights, job.output_dir
        )
    generator = _generator(workload, asked)
    builds = {} if only_generates(job, asked) else workload.builds()
    names = [*USUAL_FILES, *map(os.path.basename, _libraries(workload.strategy.custom_ops))]
    refuse_overwriting(job, "--output", [directory / name for name in names], also=[checkpoint])

    def add_files(folder: Path, inputs: list[str]) -> None:
        keys = _write_data(builds, inputs, folder) if job.has_rows else {}
        (folder / "job.yaml").write_text(
            dump_yaml(_bundled_job(workload, builds, keys, folder)), encoding="utf-8"
        )
        if generator:
            generator.add_files(folder)

    generation = generator.model.graph if generator else None
    if builds:
        main, inference = builds.get("train") or builds["eval"], workload.inference()
        if main.arguments["loss"] is not None and inference.arguments["loss"] is None:
            inference = workload.inference(main.split)  # The graph is to take labels, and data.eval has none.
        export_bundle(
            main.strategy,
            directory=directory,
            eval_strategy=inference.strategy,
            eval_inputs=inference.arguments["inputs"],
            add_files=add_files,
            generation=generation,
            **{name: value for name, value in main.arguments.items() if name != "outputs"},
        )
    else:
        write_bundle(directory, [], lambda folder: add_files(folder, []), generation=generation)
    if RunFolder(old_run := directory / "runs" / "job").checkpoints():
        _log.warning(
            "%s is a run of the old bundle, and `infer` takes its weights until you move it", old_run
        )
    return {
        "bundle": str(directory),
        "job": str(directory / "job.yaml"),
        "checkpoint": checkpoint and str(checkpoint),
        "generates": generator is not None,
    }


def _generator(workload: Workload, asked: GeneratorBuild | None) -> Design | None:
    """A model that can generate takes its generator along. Unless the job asks for that, it may fail to."""
    if asked is None and not can_generate(workload.model):
        return None
    try:
        build = asked or generator_build(workload)
        made = design(build.strategy, **build.arguments)
        raise_problems(made.prepared().graph.problems)
    except IpuKitError as error:
        if asked:
            raise
        _log.warning("the bundle will not generate text: %s", error)
        return None
    return made


def _check_folder(directory: Path, overwrite: bool) -> None:
    if current_file(directory, INDEX).is_file():
        if not overwrite:
            raise ConfigError(f"{directory} already holds a bundle. Replace it with --overwrite.")
    elif has_user_files(directory):
        raise ConfigError(f"{directory} holds files and is no bundle. Name a new or empty folder.")


def load_weights(model: Any, checkpoint: Path) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(
            "--checkpoint needs a torch model. Give the checkpoint to the bundle's `infer` instead."
        )
    try:
        model.load_state_dict(read_checkpoint(checkpoint, mapped=True).weights)
    except RuntimeError as error:
        raise CheckpointError(f"The checkpoint {checkpoint} does not fit the model. {error}") from None


def _write_data(builds: Mapping[str, Build], inputs: list[str], directory: Path) -> dict[str, Any]:
    """Save each split under the names of the bundle's inputs. Returns the job's keys that say so."""
    keys: dict[str, Any] = {"data": {}}
    for name, build in builds.items():
        binding = build.binding
        new_names = {} if binding.by_name else dict(zip(binding.fed, inputs))
        if binding.labels is not None:
            own_name = binding.input_name(binding.labels) if binding.by_name else "labels"
            new_names[binding.labels] = keys.setdefault("target", new_names.get(binding.labels, own_name))
        _write_rows(build.split, directory / f"{name}.npz", new_names)
        keys["data"][name] = f"{name}.npz"
    return keys


def _write_rows(split: Split, path: Path, new_names: Mapping[str, str]) -> None:
    split.require_end()
    some = Rows.between(0, min(split.rows, _ROWS_COMPARED))
    first, second = split.take(some), split.take(Rows(some.indices, some.epochs + 1))
    if any(first[name].tobytes() != second[name].tobytes() for name in first):
        _log.warning("%s draws random samples, and the bundle holds just one draw of each", split.key)
    with ArrayWriter(split.rows, path.parent) as writer, closing(split.batches(split.blocks())) as batches:
        for batch in batches:
            writer.append(batch, len(next(iter(batch.values()))))
        writer.save(path, {name: new_names.get(name, name) for name in first})


def _libraries(custom_ops: Mapping[str, Any]) -> list[str]:
    return [op["library"] for op in custom_ops.values() if op["library"]]


def _bundled_job(
    workload: Workload, builds: Mapping[str, Build], keys: Mapping[str, Any], directory: Path
) -> dict[str, Any]:
    job = workload.job
    strategy = builds["train"].strategy if "train" in builds else workload.strategy
    sections = {**settings.resolved(job, strategy), **keys, "model": {"bundle": "."}}
    sections["data"] = {**keys.get("data", {}), "shuffle": job.data.shuffle}
    _keep_portable_keys(sections["train"])
    if "accumulation_factor" not in job.strategy.model_fields_set:
        sections["strategy"].pop("accumulation_factor", None)  # It is derived again, for any replica count.
    sections.get("generate", {}).pop("tokenizer", None)  # The bundle has it.
    if not job.has_rows and job.strategy.micro_batch_size is None and can_generate(workload.model):
        del sections["strategy"]["micro_batch_size"]  # It would become the generator's batch_size.
    if callable(workload.loss):
        del sections["loss"]  # It is part of the graphs now.
    for options in (sections["strategy"], sections.get("eval_strategy", {})):
        _localise_paths(options, directory)
    return {name: sections[name] for name in Job.model_fields if name in sections}


def _keep_portable_keys(train: dict[str, Any]) -> None:
    train.pop("output_dir")
    train.pop("init_from", None)
    metrics = train.pop("metrics", [])
    if named := [metric for metric in metrics if "name" in metric]:
        train["metrics"] = named
    if len(named) < len(metrics):
        _log.warning("the bundle has no code, so it leaves out the metrics that factories make")
        if train.get("best", {}).get("metric") not in (None, "loss", *METRICS):
            del train["best"]


def _localise_paths(options: dict[str, Any], directory: Path) -> None:
    for key, folder in (("cache_path", "cache"), ("profile_dir", "profile"), ("dump_dir", "dump")):
        if options.get(key):
            options[key] = folder
    for op in options.get("custom_ops", {}).values():
        if os.path.isfile(op["library"] or ""):
            op["library"] = os.path.basename(shutil.copy(op["library"], directory))
