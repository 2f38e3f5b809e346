"""Runs a job's model over rows of data, with the weights of a checkpoint."""

from __future__ import annotations

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Union

import numpy as np

from ipu_kit.errors import ConfigError, IpuKitError
from ipu_kit.files import replace_file
from ipu_kit.host.launch import current_launch
from ipu_kit.host.progress import terminal_bar
from ipu_kit.job import settings
from ipu_kit.job.data.array_files import ArrayWriter
from ipu_kit.job.data.splits import Batch
from ipu_kit.job.evaluation import finite_metrics, predictions
from ipu_kit.job.folder import PREDICTIONS, RunFolder, find_checkpoint
from ipu_kit.job.inputs import refuse_overwriting
from ipu_kit.job.metrics import Tally
from ipu_kit.job.run_state import saved_job, trained_job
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
    _check_output(output)
    if rows is None and not (job.data.may_have("eval") or job.data.may_have("train")):
        raise ConfigError("The job has no rows to run. Set data.eval, or give --input FILE.")
    checkpoint = choose_checkpoint(job, checkpoint)
    workload = Workload(job, trained_job(checkpoint))
    build = workload.inference(workload.data.from_file("--input", rows) if rows else None)
    build.split.require_end()
    refuse_overwriting(job, "--output", [output], also=[rows, checkpoint])

    tally, count = Tally(), build.split.rows
    with build.open() as session:
        if checkpoint is not None:
            warn_of_another_model(job, session.load(checkpoint))
        with closing(predictions(session, build, tally, 0, count)) as stream:
            calls = -(-count // session.samples_per_step)
            parts = terminal_bar(iterable=stream, total=calls, unit="call", leave=False)
            shapes = _save(output, parts, session.batch_axes, tally, count)
        report = {"device": session.device.kind, "cache": cache_report(session)}
    metrics = finite_metrics(tally, build)
    return {
        **report,
        "rows": count,
        "checkpoint": checkpoint and str(checkpoint),
        "output": str(output),
        "outputs": shapes,
        **({"labels": workload.job.data.class_names} if workload.job.data.labels else {}),
        **({"data": build.split.summary} if build.split.summary else {}),
        **({"eval": metrics} if metrics else {}),
    }


def _path(name: str, value: PathLike | None) -> Path | None:
    if not isinstance(value, (str, os.PathLike, type(None))):
        raise ConfigError(f"`{name}` must be a path, not {type(value).__name__}.")
    return None if value is None else Path(value)


def _save(
    path: Path, parts: Iterable[Batch], axes: Mapping[str, int | None], tally: Tally, rows: int
) -> dict[str, list[int]]:
    """Write the outputs as they come, and return their shapes. `tally` follows `parts`.

    As in `Session.predict`, an output with no batch axis is the mean over the rows.
    """
    row_axes = {name: axis for name, axis in axes.items() if axis is not None}
    sums = {name: np.zeros(()) for name in axes if name not in row_axes}
    nans: Counter[str] = Counter()
    done = 0
    with _writing(path), ArrayWriter(rows, path.parent, row_axes) as writer:
        for part in parts:
            sums = {
                name: total for name, total in sums.items() if name in part
            }  # Without labels there is no loss.
            count, done = tally.rows - done, tally.rows
            writer.append({name: part[name] for name in row_axes}, count)
            sums = {name: total + part[name].astype(np.float64) * count for name, total in sums.items()}
            nans.update({name: int(np.isnan(part[name]).sum()) for name in row_axes})
        for name, total in sums.items():
            mean = np.asarray(tally.means().get(name, total / rows), part[name].dtype)
            writer.add_whole(name, mean)
            nans[name] = int(np.isnan(mean).sum())
        with replace_file(path) as draft:
            writer.save(draft, {name: name for name in axes if name in part})
    for name, count in (+nans).items():
        _log.warning("the output %r holds %d NaN values", name, count)
    return {name: list(writer.shapes[name]) for name in axes if name in part}


def own_weights(job: Job) -> str:
    """What runs when there is no checkpoint. A bundle's weights may well be trained."""
    return "the bundle's weights" if job.model.bundle else "the model's initial weights"


def choose_checkpoint(job: Job, named: Path | None) -> Path | None:
    if named is not None:
        return find_checkpoint(named)
    chosen = RunFolder(job.output_dir).chosen_checkpoint()
    if chosen is None:
        level = logging.WARNING if job.optimizer and not job.model.bundle else logging.INFO
        _log.log(level, "%s has no checkpoint: using %s", job.output_dir, own_weights(job))
    return chosen


def warn_of_another_model(job: Job, extra: Mapping[str, Any]) -> None:
    """Weights of the right shapes also load into a model with, say, another activation."""
    trained = saved_job(extra).get("model", {})
    if "factory" in trained and job.model.factory:
        changes = settings.changes_between(trained.get("args", {}), job.model.args)
        if changes:
            _log.warning("model.args has changed since the checkpoint: %s", "; ".join(changes))


def _check_output(output: Path) -> None:
    """Before the compile, which may take hours."""
    with _writing(output):
        if output.exists() and not output.is_file():
            raise ConfigError(f"--output: {output} is not a regular file. Name an .npz file.")
        output.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output.parent).close()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IpuKitError(f"Cannot write {path}: {error.strerror or error}. Give another --output.") from None
