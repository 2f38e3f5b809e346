"""Runs a job's model over rows of data, with the weights of a checkpoint."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Union

import numpy as np

from ipu_kit.errors import ConfigError, IpuKitError
from ipu_kit.host.launch import current_launch
from ipu_kit.host.progress import terminal_bar
from ipu_kit.job import settings
from ipu_kit.job.data.sources import read_arrays, write_arrays
from ipu_kit.job.data.splits import ArraySplit, Batch
from ipu_kit.job.evaluation import finite_metrics, predictions
from ipu_kit.job.folder import PREDICTIONS, RunFolder, find_checkpoint
from ipu_kit.job.metrics import Tally
from ipu_kit.job.run_state import saved_job
from ipu_kit.job.schema import Job, require_job
from ipu_kit.job.workload import Workload, cache_report

PathLike = Union[str, "os.PathLike[str]"]

_log = logging.getLogger(__name__)


def infer(
    job: Job,
    *,
    checkpoint: PathLike | None = None,
    rows: PathLike | None = None,
    output: PathLike | None = None,
) -> dict[str, Any]:
    """Write the model's outputs to an .npz file, and return what `ipu-kit infer --json` prints."""
    require_job(job)
    checkpoint, rows, output = _path("checkpoint", checkpoint), _path("rows", rows), _path("output", output)
    if current_launch().world_size > 1:
        raise ConfigError("infer runs in one process. Start it without a launcher, with more replicas.")
    output = output or job.output_dir / PREDICTIONS
    _check_output(job, rows, output)
    if rows is None and not (job.data.may_have("eval") or job.data.may_have("train")):
        raise ConfigError("The job has no rows to run. Set data.eval, or give --input FILE.")
    split = None if rows is None else ArraySplit("--input", read_arrays("--input", rows))
    checkpoint = _choose_checkpoint(job, checkpoint)
    build = Workload(job).inference(split)

    tally, count = Tally(), build.split.rows
    with build.open() as session:
        if checkpoint is not None:
            _warn_of_another_model(job, session.load(checkpoint))
        with closing(predictions(session, build, tally, 0, count)) as stream:
            calls = -(-count // session.samples_per_step)
            parts = list(terminal_bar(iterable=stream, total=calls, unit="call", leave=False))
        report = {"device": session.device.kind, "cache": cache_report(session)}

    outputs = {
        name: _join(parts, name, axis, session.samples_per_step, count)
        for name, axis in session.batch_axes.items()
    }
    outputs.update({name: np.asarray(mean, outputs[name].dtype) for name, mean in tally.means().items()})
    _save(output, outputs)
    for name, values in outputs.items():
        if np.isnan(values).any():
            _log.warning("the output %r holds %d NaN values", name, np.isnan(values).sum())
    metrics = finite_metrics(tally, build)
    return {
        **report,
        "rows": count,
        "checkpoint": checkpoint and str(checkpoint),
        "output": str(output),
        "outputs": {name: list(values.shape) for name, values in outputs.items()},
        **({"eval": metrics} if metrics else {}),
    }


def _path(name: str, value: PathLike | None) -> Path | None:
    if not isinstance(value, (str, os.PathLike, type(None))):
        raise ConfigError(f"`{name}` must be a path, not {type(value).__name__}.")
    return None if value is None else Path(value)


def _join(parts: list[Batch], name: str, axis: int | None, per_part: int, rows: int) -> np.ndarray:
    """One output over all rows. As in `Session.predict`, one with no batch axis is the mean over them."""
    values = [part[name] for part in parts]
    if axis is not None:
        return np.concatenate(values, axis)
    counts = [min(per_part, rows - start) for start in range(0, rows, per_part)]
    return np.asarray(np.average(values, axis=0, weights=counts), values[0].dtype)


def _choose_checkpoint(job: Job, named: Path | None) -> Path | None:
    if named is not None:
        return find_checkpoint(named)
    newest = RunFolder(job.output_dir).newest_whole_checkpoint()
    if newest is None:
        level = logging.WARNING if job.optimizer else logging.INFO
        _log.log(level, "%s has no checkpoint: using the model's initial weights", job.output_dir)
    return newest.path if newest else None


def _warn_of_another_model(job: Job, extra: Mapping[str, Any]) -> None:
    """Weights of the right shapes also load into a model with, say, another activation."""
    trained = saved_job(extra).get("model", {})
    if "factory" in trained and job.model.factory:
        changes = settings.changes_between(trained.get("args", {}), job.model.args)
        if changes:
            _log.warning("model.args has changed since the checkpoint: %s", "; ".join(changes))


def _check_output(job: Job, rows: Path | None, output: Path) -> None:
    files = [rows, *(source.file for source in (job.data.train, job.data.eval) if source), job.model.onnx]
    if any(file and Path(file).resolve() == output.resolve() for file in files):
        raise ConfigError(f"--output {output} is one of the job's inputs. Name another file.")
    with _writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)


def _save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with _writing(path) as draft:
        write_arrays(draft, arrays)
        draft.replace(path)


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.part")
    try:
        yield draft
    except OSError as error:
        raise IpuKitError(f"Cannot write {path}: {error.strerror or error}. Give another --output.") from None
    finally:
        with suppress(OSError):
            draft.unlink()
