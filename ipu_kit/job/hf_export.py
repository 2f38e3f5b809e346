"""`export --format hf`: a `from_pretrained` folder with the trained weights, the tokenizer and the labels' names."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ipu_kit.errors import CheckpointError, ConfigError, IpuKitError
from ipu_kit.files import finish_commit, has_user_files, replacing_files
from ipu_kit.job import hugging_face
from ipu_kit.job.exporting import load_weights
from ipu_kit.job.inference import choose_checkpoint
from ipu_kit.job.inputs import refuse_overwriting
from ipu_kit.job.lora import merge_adapters
from ipu_kit.job.run_state import trained_job
from ipu_kit.job.schema import Job
from ipu_kit.job.workload import Workload

# Lists the export's files. It marks a folder as ours to replace, and says what a later export must not leave behind.
_INDEX = "ipu_kit_export.json"


def export_hf(
    job: Job, directory: Path, *, checkpoint: Path | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Returns what `ipu-kit export --format hf --json` prints."""
    old_files = _files_to_replace(directory, overwrite)
    checkpoint = choose_checkpoint(job, checkpoint)
    workload = Workload(job, trained_job(checkpoint), generating=not job.has_rows)
    model, section = workload.model, workload.job.model
    if not hasattr(model, "save_pretrained"):
        raise ConfigError(
            "--format hf needs a transformers model, from model.hf or a factory. Export a bundle."
        )
    refuse_overwriting(job, "--output", old_files, also=[checkpoint])
    if checkpoint is not None:
        load_weights(model, checkpoint)
    if section.lora:
        merge_adapters(model)
    classes = workload.job.data.class_names
    if classes and len(classes) == model.config.num_labels:
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {name: number for number, name in enumerate(classes)}
    if section.hf and getattr(hugging_face.saved_config(section), "use_cache", False):
        model.config.use_cache = True
    preprocessor = _preprocessor(workload)
    try:
        with replacing_files(directory) as staging:
            for part in filter(lambda part: part is not None, (model, preprocessor)):
                part.save_pretrained(staging)
            names = sorted(path.name for path in staging.iterdir())
            (staging / _INDEX).write_text(json.dumps({"files": names}) + "\n", encoding="utf-8")
            for path in staging.glob("*.safetensors"):
                shutil.copymode(staging / _INDEX, path)  # safetensors may ignore the umask.
        for path in old_files:
            if path.name not in names:
                path.unlink()
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot write {directory}: {error}") from error
    return {"folder": str(directory), "checkpoint": checkpoint and str(checkpoint), "files": names}


def _files_to_replace(directory: Path, overwrite: bool) -> list[Path]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        finish_commit(directory)
        names = json.loads((directory / _INDEX).read_bytes())["files"]
        if not overwrite:
            raise ConfigError(f"{directory} already holds an export. Replace it with --overwrite.")
        return [path for path in directory.iterdir() if path.name in names and path.is_file()]
    if has_user_files(directory):
        raise ConfigError(
            f"{directory} holds files and is no export of this kind. Name a new or empty folder."
        )
    return []


def _preprocessor(workload: Workload) -> Any:
    job = workload.job
    if job.data.text or job.data.tokenizer:
        tokenizer = workload.data.encoder.tokenizer
        if job.data.max_length and not job.data.pack and not workload.model.can_generate():
            tokenizer.model_max_length = job.data.max_length  # `truncation=True` then cuts as the job did.
        return tokenizer
    if not job.model.hf:
        return None
    with suppress(
        IpuKitError
    ):  # The job brought its own arrays, and the model may have been saved with neither.
        if workload.model.main_input_name != "pixel_values":
            return hugging_face.load_tokenizer("data.tokenizer", job.model.hf, job.model)
        if not job.data.image_size:
            return hugging_face.load_image_processor(job.model)
    return None
