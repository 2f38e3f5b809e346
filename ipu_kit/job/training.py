"""The training loop."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.job import settings
from ipu_kit.job.evaluation import finite_metrics, predictions
from ipu_kit.job.folder import EVALUATIONS, METRICS, RunFolder
from ipu_kit.job.metrics import Tally, describe_metrics
from ipu_kit.job.order import Position, RowOrder
from ipu_kit.job.progress import Progress
from ipu_kit.job.schedule import rate_factor
from ipu_kit.job.schema import Job
from ipu_kit.job.signals import Stopped, StopRequest, handling_stop_signals
from ipu_kit.job.splits import Batch
from ipu_kit.job.workload import Build, Workload, cache_report
from ipu_kit.runtime.launch import current_launch
from ipu_kit.strategy.yaml_io import dump_yaml

if TYPE_CHECKING:
    from ipu_kit.runtime.session import Session

_log = logging.getLogger(__name__)


def train(job: Job, *, resume: bool = False, overwrite: bool = False) -> dict[str, Any]:
    """Train to the job's end and return what `ipu-kit train --json` prints. A stop signal raises `Stopped`."""
    folder, launch = RunFolder(job.output_dir), current_launch()
    with ExitStack() as stack:
        checkpoint = None

        def claim() -> None:
            nonlocal checkpoint
            stack.enter_context(folder.locked())
            folder.check_usable(resume=resume, overwrite=overwrite)
            checkpoint = folder.newest_whole_checkpoint() if resume else None

        launch.on_first_rank(claim)
        checkpoint = launch.all_gather(checkpoint)[0]
        trainer = _Trainer(Workload(job), folder, stack)
        if checkpoint is not None:
            trainer.restore(checkpoint)
        elif resume:
            _log.info("%s has no checkpoint yet: starting from step 0", folder.path)
        return trainer.run(overwrite)


class _Trainer:
    def __init__(self, workload: Workload, folder: RunFolder, stack: ExitStack) -> None:
        self.job, self.folder, self.launch = workload.job, folder, current_launch()
        self.builds = workload.builds()
        self.build = self.builds["train"]
        self.settings = settings.resolved(self.job, workload.strategy)
        self.order = row_order(self.job, self.build)
        self.total = total_steps(self.job, self.order, Position(), 0, self.build.strategy.batches_per_step)
        self.groups = self.build.arguments["optimizer"].param_groups
        self.base_groups = [dict(group) for group in self.groups]

        self.session = stack.enter_context(_open(self.build))
        self.evaluator: Session | None = None
        if "eval" in self.builds:  # Built now, so that its problems show before hours of training.
            with _detached(self.session):
                self.evaluator = stack.enter_context(_open(self.builds["eval"]))
                self.evaluator.detach()
        # A model may hold infinite values on purpose, in a mask.
        self.always_non_finite = self._non_finite_weights()

        self.position = Position()
        self.loss: float | None = None
        self.checkpoint: Path | None = None
        self.stop = StopRequest()
        self.stopped_by = ""
        self.first_step = 0

    def restore(self, checkpoint: Path) -> None:
        state = self.session.load(checkpoint).get("job", {})
        self.checkpoint, self.first_step, self.loss = checkpoint, self.session.step, state.get("loss")
        _log.info("resuming from %s", checkpoint)
        self.position = Position(*state.get("position", self.order.advance(Position(), self.first_step)))
        changes = settings.changes_between(state.get("settings", self.settings), self.settings)
        if state.get("rows", self.order.rows) != self.order.rows:
            changes.append(f"training rows {state['rows']} -> {self.order.rows}")
        if changes:
            _log.warning("the job has changed since that checkpoint: %s", "; ".join(changes))
        per_call = self.session.updates_per_run
        self.total = total_steps(self.job, self.order, self.position, self.first_step, per_call)

    def run(self, overwrite: bool) -> dict[str, Any]:
        with handling_stop_signals(self.stop):
            if overwrite:
                self.launch.on_first_rank(self.folder.delete_run)
            self.launch.on_first_rank(lambda: self.folder.rewind(self.first_step, dump_yaml(self.settings)))
            _log.info(
                "training on %s: %d steps of %d rows", self.session.device.kind, self.total, self.order.batch
            )
            if self._evaluation_was_cut_short():
                self._evaluate()
            with closing(Progress(self.first_step, self.total, self.launch.rank == 0)) as progress:
                self._loop(progress)
            metrics = {} if self.stopped_by else self._evaluate()
        report = {**self._report(progress), **({"eval": metrics} if metrics else {})}
        if self.stopped_by:
            raise Stopped(
                f"received {self.stopped_by} at step {self.session.step}. Continue with --resume.", report
            )
        return report

    def _loop(self, progress: Progress) -> None:
        per_call, plan = self.session.updates_per_run, self.job.train
        requests = self.order.calls(self.position, (self.total - self.first_step) // per_call, per_call)
        with closing(self.build.split.batches(requests)) as batches:
            while self.session.step < self.total and not self.stopped_by:
                loss = self._update(next(batches))
                progress.update(self.session.step, loss, self.order.batch * per_call)
                finished = self.session.step == self.total
                if finished or self._is_due(plan.checkpoint_every):
                    self._save()
                if not (finished or self.stopped_by) and self._is_due(plan.eval_every):
                    self._evaluate()
        if self.stopped_by:
            self._save()

    def _update(self, batch: Batch) -> float:
        """One call of the session, which is `batches_per_step` updates."""
        done = self.session.step
        factor = rate_factor(self.job.schedule, done, self.total)
        for group, base in zip(self.groups, self.base_groups):
            group.update(base, lr=base["lr"] * factor)
        by_micro_batch = np.asarray(self.build.binding.call(self.session.run, batch)["loss"], np.float64)
        own = by_micro_batch.reshape(self.session.updates_per_run, -1).mean(axis=1)
        records = []
        for loss in np.mean(self._gather(own.tolist()), axis=0).tolist():
            if not math.isfinite(loss):
                break
            done += 1
            records.append(
                {"step": done, "loss": loss, "lr": self.groups[0]["lr"], "epoch": self.position.epoch}
            )
            self.position, self.loss = self.order.advance(self.position, 1), loss
        if self.launch.rank == 0:
            self.folder.append(METRICS, records)
        if not math.isfinite(loss):
            raise self._diverged(f"The loss is {loss} at step {done + 1}, so it is not finite")
        return loss

    def _gather(self, value: Any) -> list[Any]:
        """Every rank's `value`. A stop signal travels with it, so that all ranks stop at the same step."""
        values, signals = zip(*self.launch.all_gather([value, self.stop.name]))
        self.stopped_by = max(signals)
        return list(values)

    def _is_due(self, every: int | None) -> bool:
        """Whether the last call reached or passed a multiple of `every`."""
        return every is not None and self.session.step % every < self.session.updates_per_run

    def _save(self) -> None:
        path = self.folder.checkpoint(self.session.step)
        if path == self.checkpoint or self.session.step == 0:
            return
        broken = sorted(self._non_finite_weights() - self.always_non_finite)
        if broken:
            raise self._diverged(f"{broken[0]} is not finite after step {self.session.step}")
        self.launch.on_first_rank(lambda: self.folder.append(METRICS, [], durable=True))
        state = {"position": self.position, "rows": self.order.rows, "loss": self.loss}
        self.session.save(path, extra={"job": {**state, "settings": self.settings}})
        self.checkpoint = path
        self.launch.on_first_rank(lambda: self.folder.keep_last(self.job.train.keep_last))

    def _non_finite_weights(self) -> set[str]:
        return {name for name, value in self.session.state_dict().items() if not value.isfinite().all()}

    def _diverged(self, finding: str) -> ModelError:
        kept = (
            f"The last good checkpoint is {self.checkpoint}" if self.checkpoint else "No checkpoint was saved"
        )
        return ModelError(
            f"{finding}. {kept}. Look for NaN in the data, lower optimizer.lr, add a warm-up, or under fp16 "
            "set strategy.loss_scaling: auto."
        )

    def _evaluation_was_cut_short(self) -> bool:
        due = 0 < self.first_step < self.total and self._is_due(self.job.train.eval_every)
        return due and not self._gather(self.folder.has_record(EVALUATIONS, self.first_step))[0]

    def _evaluate(self) -> dict[str, Any]:
        """The metrics on the evaluation rows. Empty if there are none, or if a stop signal came."""
        if self.evaluator is None:
            return {}
        build, step = self.builds["eval"], self.session.step
        parts = self._gather(asdict(self._tally_own_rows(self.evaluator, build)))
        tally = Tally.total(Tally(**part) for part in parts)
        metrics = finite_metrics(tally, build) if tally.rows == build.split.rows else {}
        if metrics:
            _log.info("step %d, evaluation: %s", step, describe_metrics(metrics))
            if self.launch.rank == 0 and not self.folder.has_record(EVALUATIONS, step):
                self.folder.append(EVALUATIONS, [{"step": step, **metrics}], durable=True)
        return metrics

    def _tally_own_rows(self, evaluator: Session, build: Build) -> Tally:
        rank, ranks = self.launch.rank, self.launch.world_size
        start, stop = (build.split.rows * share // ranks for share in (rank, rank + 1))
        tally, weights = Tally(), self.session.state_dict()
        with _detached(self.session):
            evaluator.attach()
            evaluator.load_state_dict(weights)
            with closing(predictions(evaluator, build, tally, start, stop)) as outputs:
                for _ in outputs:
                    if self.stop.name:
                        break
            evaluator.detach()
        return tally

    def _report(self, progress: Progress) -> dict[str, Any]:
        return {
            "device": self.session.device.kind,
            "steps": self.session.step,
            "loss": self.loss,
            "resumed_from": self.first_step or None,
            "global_batch_size": self.order.batch,
            "samples_per_second": round(progress.samples_per_second, 1),
            "cache": cache_report(self.session),
            "output_dir": str(self.folder.path),
            "checkpoint": self.checkpoint and str(self.checkpoint),
        }


def row_order(job: Job, build: Build) -> RowOrder:
    strategy, launch = build.strategy, current_launch()
    factors = settings.batch_factors(strategy)
    batch = math.prod(factors.values())
    if build.split.rows < batch:
        raise ConfigError(
            f"{build.split.key} has {build.split.rows} rows, but one update takes {batch} "
            f"({settings.describe_product(factors)}). Add rows, or lower one of these."
        )
    return RowOrder(
        build.split.rows,
        batch,
        job.seed,
        job.data.shuffle,
        strategy.accumulation_factor,
        launch.rank,
        launch.world_size,
    )


def total_steps(job: Job, order: RowOrder, position: Position, done: int, per_call: int) -> int:
    """The step that the run ends at. A call makes `per_call` updates, and cannot make fewer."""
    steps, epochs = job.train.steps, job.train.epochs or 1
    left = order.updates_until(position, epochs) if steps is None else max(0, steps - done)
    whole = left - left % per_call
    if whole == left:
        return done + left
    if steps is not None or done + whole == 0:
        raise ConfigError(
            f"The run has {left} steps to make, but strategy.batches_per_step makes them {per_call} at a time. "
            f"Set train.steps to {done + whole + per_call}, or lower batches_per_step."
        )
    _log.info("the last %d of %d steps are left out: they fill no whole call", left - whole, done + left)
    return done + whole


def _open(build: Build) -> Session:
    return build.strategy.build(**build.arguments)


@contextmanager
def _detached(session: Session) -> Iterator[None]:
    """Lend the session's IPUs to another. After an error the run is over, so they are not taken back."""
    session.detach()
    yield
    session.attach()
