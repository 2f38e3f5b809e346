"""The files that a job reads, so that no command writes over one."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx

from ipu_kit.capture import bundle
from ipu_kit.errors import ConfigError
from ipu_kit.job.folder import RunFolder
from ipu_kit.job.schema import Job

_RESULT_SUFFIXES = (".npz", ".html", ".jsonl")  # of what earlier commands may have left in a model's folder


def refuse_overwriting(
    job: Job, option: str, outputs: Iterable[Path], also: Iterable[Path | None] = ()
) -> None:
    """`also` are the command's own inputs. Call this once the factories have run, and imported their neighbours."""
    existing = [path for path in outputs if os.path.isfile(path)]
    for source in _input_files(job, also) if existing else ():
        for output in existing:
            if os.path.samefile(source, output):
                raise ConfigError(f"{option}: {output} is one of the job's inputs. Write somewhere else.")


def _input_files(job: Job, also: Iterable[Path | None]) -> Iterator[Path]:
    folders = [Path.cwd(), *([job.file.parent] if job.file else [])]
    # Any text may be a path: a key that a later version adds, or an argument of a factory.
    sections = job.model_dump(include={"model", "data", "loss", "train", "strategy", "eval_strategy"})
    paths = [folder / os.path.expanduser(text) for text in _texts(sections) for folder in folders]
    paths += [Path(file) for module in list(sys.modules.values()) if (file := _module_file(module))]
    paths += filter(None, [job.file, *also])
    if job.model.onnx:
        paths += _external_data(Path(job.model.onnx))
    if job.model.bundle:
        paths += [Path(job.model.bundle, name) for name in bundle.file_names(Path(job.model.bundle))]
    for folder in [job.model.hf, *also, *RunFolder(job.output_dir).checkpoints().values()]:
        if folder and os.path.isdir(folder):
            paths += [path for path in Path(folder).iterdir() if path.suffix not in _RESULT_SUFFIXES]
    return filter(os.path.isfile, paths)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, value.rpartition(":")[0])  # the file of a factory
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _module_file(module: Any) -> str | None:
    return getattr(module, "__dict__", {}).get("__file__")  # A lazy module answers any attribute by loading.


def _external_data(path: Path) -> set[Path]:
    tensors = onnx.load(str(path), load_external_data=False).graph.initializer
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {path.resolve().parent / entry.value for entry in entries if entry.key == "location"}
