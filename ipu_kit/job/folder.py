"""A run's output folder. A kill at any moment leaves it in a state that a resume can take up."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ipu_kit.errors import CheckpointError, ConfigError
from ipu_kit.files import replace_file

METRICS, EVALUATIONS, PREDICTIONS = "metrics.jsonl", "eval.jsonl", "predictions.npz"
BEST = "best.json"

_log = logging.getLogger(__name__)
_CHECKPOINT_NAME = re.compile(r"step-(\d+)")
_RESOLVED_MARK = "# Resolved by `ipu-kit train`, which writes this file anew each time it starts.\n"
_LOCK_WAIT_SECONDS = 1.0  # for the data workers of a job that was just killed


class Saved(NamedTuple):
    path: Path
    meta: dict[str, Any]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._checkpoints = self.path / "checkpoints"
        self.frozen = self.path / "frozen"  # weights that no checkpoint of the run need repeat
        self.tensorboard = self.path / "tensorboard"
        self._job_file = self.path / "job.yaml"

    def check_usable(self, *, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise ConfigError("--resume keeps the run and --overwrite deletes it. Give one of them.")
        if self._job_file.is_file() and not self._job_file.read_bytes().startswith(_RESOLVED_MARK.encode()):
            raise ConfigError(
                f"train.output_dir: the resolved job would replace your own {self._job_file}. "
                "Choose another folder."
            )
        if not (resume or overwrite) and (self.checkpoints() or self._whole_lines(METRICS)):
            raise ConfigError(
                f"{self.path} already holds a run. Continue it with --resume, delete it with --overwrite, "
                "or set another train.output_dir."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other jobs. The system releases the lock when the process dies."""
        import filelock

        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except filelock.Timeout:
            raise ConfigError(
                f"Another job is running in {self.path}. Wait for it, or set another train.output_dir."
            ) from None
        except (OSError, NotImplementedError) as error:
            raise ConfigError(
                f"train.output_dir: cannot use {self.path} ({error}). Choose another."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step}"

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        try:
            names = os.listdir(self._checkpoints)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:  # Taking this for an empty folder would start the run again.
            raise CheckpointError(f"Cannot read {self._checkpoints}: {error.strerror}.") from error
        matches = filter(None, map(_CHECKPOINT_NAME.fullmatch, names))
        return dict(sorted((int(match[1]), self._checkpoints / match[0]) for match in matches))

    def replaced_files(self, overwrite: bool) -> list[Path]:
        """What training replaces or deletes, besides its checkpoints and its own resolved job."""
        return [
            self.path / name for name in (METRICS, EVALUATIONS, BEST, *([PREDICTIONS] if overwrite else []))
        ]

    def newest_whole_checkpoint(self) -> Saved | None:
        """None if there is no checkpoint at all. Only damage is passed over: the rest can be mended."""
        from ipu_kit.session.checkpoint import verify_checkpoint

        paths = list(self.checkpoints().values())
        for path in reversed(paths):
            try:
                return Saved(path, verify_checkpoint(path))
            except CheckpointError as error:
                if not error.damaged:
                    raise
                _log.warning("skipping the checkpoint %s: %s", path.name, error)
        if paths:
            raise CheckpointError(
                f"No checkpoint in {self._checkpoints} can be read ({', '.join(path.name for path in paths)}). "
                "Restore one, or train again with --overwrite."
            )
        return None

    def delete_run(self) -> None:
        with self.writing():
            (self.path / BEST).unlink(missing_ok=True)
            if self._checkpoints.exists():
                # Oldest first: a kill half-way then leaves the newest one, which the logs still match.
                for path in [*self.checkpoints().values(), *self._checkpoints.glob("damaged-*")]:
                    self._delete(path)
            (self.path / PREDICTIONS).unlink(missing_ok=True)
            for path in [*self.frozen.glob("frozen-*.safetensors"), *self.event_files()]:
                path.unlink()

    def event_files(self) -> list[Path]:
        return list(self.tensorboard.glob("events.out.tfevents.*"))

    def mark_best(self, record: Mapping[str, Any] | None) -> None:
        """`record` is the evaluation of the checkpoint that `infer` and `export` should take, or None."""
        with self.writing():
            if record is None:
                (self.path / BEST).unlink(missing_ok=True)
                return
            with replace_file(self.path / BEST) as draft:
                draft.write_text(json.dumps(record) + "\n", encoding="utf-8")

    def best_checkpoint(self) -> Path | None:
        return next((self.checkpoints().get(record["step"]) for record in self.records(BEST)), None)

    def chosen_checkpoint(self) -> Path | None:
        """The best if the run has one, else the newest that is whole."""
        best = self.best_checkpoint()
        newest = None if best else self.newest_whole_checkpoint()
        return newest.path if newest else best

    def rewind(self, step: int, resolved_job: str) -> None:
        """Make the folder what it was just after the checkpoint of `step`."""
        with self.writing():
            for leftover in self._checkpoints.glob(".*"):
                shutil.rmtree(leftover, ignore_errors=True)
            for later, path in self.checkpoints().items():
                if later > step:
                    path.rename(path.with_name(f"damaged-{path.name}-{uuid.uuid4().hex[:6]}"))
            for name in (METRICS, EVALUATIONS):
                kept = max(
                    (end for end, record in self._whole_lines(name) if record["step"] <= step), default=0
                )
                if (self.path / name).exists():
                    os.truncate(self.path / name, kept)
            with replace_file(self._job_file) as draft:
                draft.write_text(_RESOLVED_MARK + resolved_job, encoding="utf-8")

    def keep_last(self, count: int | None) -> None:
        with self.writing():
            for path in list(self.checkpoints().values())[:-count] if count else ():
                if path != self.best_checkpoint():
                    self._delete(path)

    def append(self, name: str, records: Iterable[dict[str, Any]], durable: bool = False) -> None:
        with self.writing(), (self.path / name).open("ab") as log:
            log.write("".join(json.dumps(record) + "\n" for record in records).encode())
            if durable:
                log.flush()
                os.fsync(log.fileno())

    def records(self, name: str) -> list[dict[str, Any]]:
        return [record for _, record in self._whole_lines(name)]

    def _whole_lines(self, name: str) -> list[tuple[int, dict[str, Any]]]:
        """The records of a log, each with the offset of its end. A garbled line or a torn one has none."""
        path = self.path / name
        whole, end = [], 0
        for line in path.read_bytes().splitlines(keepends=True) if path.is_file() else ():
            end += len(line)
            with suppress(ValueError):
                record = json.loads(line)
                if line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int):
                    whole.append((end, record))
        return whole

    def _delete(self, checkpoint: Path) -> None:
        """The rename comes first, so that a kill leaves no half of a checkpoint under its name."""
        shutil.rmtree(
            checkpoint.rename(checkpoint.with_name(f".deleted-{uuid.uuid4().hex}")), ignore_errors=True
        )

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"Cannot write to {self.path}: {error.strerror or error}. The checkpoints there are unharmed: "
                "mend the cause, then continue with --resume."
            ) from error


def find_checkpoint(path: Path) -> Path:
    """`path` is a checkpoint, a run's folder, or the `checkpoints` folder of one."""
    return RunFolder(path.parent if path.name == "checkpoints" else path).chosen_checkpoint() or path
