"""The training loop."""

from __future__ import annotations

import logging
import math
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ipu_kit.errors import CheckpointError, IpuKitError, ModelError
from ipu_kit.host.launch import current_launch
from ipu_kit.job.best import Evaluations
from ipu_kit.job.curves import Curves
from ipu_kit.job.data.splits import ENDLESS, Batch
from ipu_kit.job.evaluation import Evaluator, finite_metrics
from ipu_kit.job.folder import EVALUATIONS, METRICS, RunFolder, Saved, find_checkpoint
from ipu_kit.job.inputs import refuse_overwriting
from ipu_kit.job.lora import with_new_adapters
from ipu_kit.job.metrics import Tally, describe_metrics, require_metric
from ipu_kit.job.progress import Progress
from ipu_kit.job.run_state import RunState, plan_run, saved_job
from ipu_kit.job.schema import Job, require_job
from ipu_kit.job.signals import Stopped, StopRequest, handling_stop_signals
from ipu_kit.job.workload import Build, Workload, cache_report
from ipu_kit.session.checkpoint import read_checkpoint

if TYPE_CHECKING:
    from ipu_kit.session.session import Session

_log = logging.getLogger(__name__)


def train(job: Job, *, resume: bool = False, overwrite: bool = False) -> dict[str, Any]:
    """Train to the job's end and return what `ipu-kit train --json` prints. A stop signal raises `Stopped`."""
    require_job(job)
    folder = RunFolder(job.output_dir)
    with ExitStack() as stack:
        saved = _claim(folder, stack, resume=resume, overwrite=overwrite)
        curves = stack.enter_context(closing(Curves(job, folder)))
        workload = Workload(job, saved_job(saved.meta.get("extra", {})) if saved else None)
        job, builds = workload.job, workload.builds(training=True)
        refuse_overwriting(job, "train.output_dir", folder.replaced_files(overwrite))
        state = plan_run(job, builds["train"], saved.meta if saved else {})
        trainer = _Trainer(job, builds["train"], state, stack.enter_context(builds["train"].open()), curves)
        if saved:
            trainer.restore(saved.path)
        elif job.train.init_from:
            trainer.start_from(Path(job.train.init_from))
        if "eval" in builds:  # Built now, so that its problems show before hours of training.
            trainer.evaluator = stack.enter_context(
                closing(Evaluator(builds["eval"], trainer.session, job.train.criterion))
            )
        return trainer.run(overwrite)


def _claim(folder: RunFolder, stack: ExitStack, *, resume: bool, overwrite: bool) -> Saved | None:
    """Lock the folder until `stack` closes, and choose the checkpoint that all ranks start from."""
    launch, saved = current_launch(), None

    def claim() -> None:
        nonlocal saved
        stack.enter_context(folder.locked())
        folder.check_usable(resume=resume, overwrite=overwrite)
        if resume:
            saved = folder.newest_whole_checkpoint()
            _log.info("resuming from %s", saved.path if saved else "the start: there is no checkpoint yet")

    launch.on_first_rank(claim)
    return launch.all_gather(saved)[0]


class _Trainer:
    def __init__(self, job: Job, build: Build, state: RunState, session: Session, curves: Curves) -> None:
        self.job, self.build, self.state, self.session, self.curves = job, build, state, session, curves
        self.folder, self.launch = RunFolder(job.output_dir), current_launch()
        self.evaluator: Evaluator | None = None
        self.checkpoint: Path | None = None
        self.groups = build.arguments["optimizer"].param_groups
        # Copied before a checkpoint is loaded into them: the job's values hold.
        self.base_groups = [dict(group) for group in self.groups]
        # A model may hold infinite values on purpose, in a mask.
        self.always_non_finite = self._non_finite_weights()
        self.stop = StopRequest()
        self.stopped_by = ""  # the signal that all ranks have heard of
        self.evaluations = Evaluations(job.train, self.folder)
        self.measured: dict[int, dict[str, Any]] = {}  # the last metrics of this process, by their step

    def restore(self, checkpoint: Path) -> None:
        self.session.load(checkpoint)
        self.checkpoint = checkpoint

    def start_from(self, run: Path) -> None:
        try:
            checkpoint = find_checkpoint(run)
            weights = read_checkpoint(checkpoint, mapped=True).weights
            if self.job.model.lora and not any(".lora_" in name for name in weights):
                weights = with_new_adapters(weights, self.session.state_dict())
            self.session.load_state_dict(weights)
        except CheckpointError as error:
            raise CheckpointError(f"train.init_from: {error}", error.problems) from error
        _log.info("starting from the weights of %s", checkpoint)

    def run(self, overwrite: bool) -> dict[str, Any]:
        state, device = self.state, self.session.device.kind
        with handling_stop_signals(self.stop):
            self.launch.on_first_rank(lambda: self._prepare_folder(overwrite))
            self.evaluations.load()
            _log.info("training on %s: %d steps of %d rows", device, state.last_step, state.order.batch)
            if self._rows_left_over:
                _log.info(
                    "each epoch leaves out %d of %d rows, which fill no step",
                    self._rows_left_over,
                    state.order.rows,
                )
            if self._evaluation_was_cut_short():
                self._evaluate()
            with closing(Progress(state.first_step, state.last_step, self.launch.rank == 0)) as progress:
                self._loop(progress)
            metrics = {} if self.stopped_by else self._evaluate()
            if self._stopped_early:
                _log.info("stopping early at step %d: train.patience has run out", self.session.step)
        report = {**self._report(progress), **({"eval": metrics} if metrics else {})}
        if self.stopped_by:
            message = f"received {self.stopped_by} at step {self.session.step}. Continue with --resume."
            raise Stopped(message, report)
        return report

    def _prepare_folder(self, overwrite: bool) -> None:
        if overwrite:
            self.folder.delete_run()
        self.folder.rewind(self.state.first_step, self.state.resolved_job)
        self.curves.start()

    def _loop(self, progress: Progress) -> None:
        state, per_call = self.state, self.session.updates_per_run
        calls = (state.last_step - state.first_step) // per_call
        with closing(self.build.split.batches(state.order.calls(state.position, calls, per_call))) as batches:
            while self.session.step < state.last_step and not (self.stopped_by or self._stopped_early):
                loss = self._update(next(batches))
                progress.update(self.session.step, loss, state.order.batch * per_call)
                if self.session.step == state.last_step or self.stopped_by:
                    break
                if self._is_due(self.job.train.checkpoint_every):
                    self._save()
                if self._evaluation_is_due():
                    self._evaluate()
        self._save()

    def _update(self, batch: Batch) -> float:
        """One call of the session, which is `batches_per_step` updates."""
        state, done = self.state, self.session.step
        factor = self.job.schedule.factor(done, state.last_step) if self.job.schedule else 1.0
        for group, base in zip(self.groups, self.base_groups):
            group.update(base, lr=base["lr"] * factor)
        by_micro_batch = np.asarray(self.build.binding.call(self.session.run, batch)["loss"], np.float64)
        own = by_micro_batch.reshape(self.session.updates_per_run, -1).mean(axis=1)
        for step, loss in enumerate(np.mean(self._gather(own.tolist()), axis=0).tolist(), done + 1):
            if not math.isfinite(loss):
                raise self._diverged(f"The loss is not finite: {loss} at step {step}")
            if self.launch.rank == 0:
                record = {
                    "step": step,
                    "loss": loss,
                    "lr": self.groups[0]["lr"],
                    "epoch": state.position.epoch,
                }
                self.folder.append(METRICS, [record])
                self.curves.add(METRICS, record)
            state.position, state.loss = state.order.advance(state.position, 1), loss
        return loss

    def _gather(self, value: Any) -> list[Any]:
        """Every rank's `value`. A stop signal travels with it, so that all ranks stop at the same step."""
        values, signals = zip(*self.launch.all_gather([value, self.stop.name]))
        self.stopped_by = max(signals)
        return list(values)

    def _is_due(self, every: int | None) -> bool:
        """Whether the last call reached or passed a multiple of `every`."""
        return every is not None and self.session.step % every < self.session.updates_per_run

    def _evaluation_is_due(self) -> bool:
        """A run that compares its evaluations needs several, so by default it has one after each epoch."""
        train, order, position = self.job.train, self.state.order, self.state.position
        if train.eval_every is None and train.criterion:
            return position.epoch > 0 and position.row < order.batch * self.session.updates_per_run
        return self._is_due(train.eval_every)

    @property
    def _rows_left_over(self) -> int:
        order = self.state.order
        return 0 if order.rows == ENDLESS else order.rows % order.batch

    @property
    def _stopped_early(self) -> bool:
        return self.evaluations.out_of_patience and self.session.step < self.state.last_step

    def _save(self) -> None:
        path = self.folder.checkpoint(self.session.step)
        if path != self.checkpoint:
            self._write_checkpoint(path)
        self.launch.on_first_rank(lambda: self.folder.keep_last(self.job.train.keep_last))

    def _write_checkpoint(self, path: Path) -> None:
        broken = sorted(
            set().union(*self.launch.all_gather(self._non_finite_weights() - self.always_non_finite))
        )
        if broken:
            raise self._diverged(f"{broken[0]} is not finite after step {self.session.step}")
        self.launch.on_first_rank(lambda: self.folder.append(METRICS, [], durable=True))
        self.session.save(path, extra=self.state.to_extra(), frozen_dir=self.folder.frozen)
        self.checkpoint = path

    def _non_finite_weights(self) -> set[str]:
        return {name for name, value in self.session.state_dict().items() if not value.isfinite().all()}

    def _diverged(self, finding: str) -> ModelError:
        kept = f"The last good checkpoint is {self.checkpoint}" if self.checkpoint else "Nothing was saved"
        return ModelError(
            f"{finding}. {kept}. Look for NaN in the data, lower optimizer.lr, add a warm-up, or under fp16 "
            "set strategy.loss_scaling: auto."
        )

    def _evaluation_was_cut_short(self) -> bool:
        step = self.session.step
        due = 0 < step < self.state.last_step and self._evaluation_is_due()
        return due and not self.evaluations.has(step)

    def _evaluate(self) -> dict[str, Any]:
        """The metrics on the evaluation rows. Empty if there are none, or if a stop signal came."""
        if self.evaluator is None:
            return {}
        build, step = self.evaluator.build, self.session.step
        if step in self.measured:
            return self.measured[step]
        tally = Tally.total(self._gather(self.evaluator.tally_own_rows(self.stop)))
        if tally.rows != build.split.rows:
            return {}
        try:
            metrics = self._gather(finite_metrics(tally, build))[0]
            if self.job.train.criterion:
                require_metric(self.job.train.criterion, metrics)
        except IpuKitError:
            if build.measures.custom:  # A slip in the user's metric should not cost the steps so far.
                self._save()
            raise
        if metrics:
            _log.info("step %d, evaluation: %s", step, describe_metrics(metrics))
            self.measured = {step: metrics}
            if not self.evaluations.has(step):
                self._record({"step": step, **metrics})
        return metrics

    def _record(self, record: dict[str, Any]) -> None:
        """A new best is saved before it is logged, and the old one stays until then."""
        is_best = self.evaluations.is_new_best(record)
        if is_best:
            self._save()
        self.evaluations.add(record)
        self.curves.add(EVALUATIONS, record)
        if is_best:
            self._save()

    def _report(self, progress: Progress) -> dict[str, Any]:
        return {
            "device": self.session.device.kind,
            "steps": self.session.step,
            "loss": self.state.loss,
            "resumed_from": self.state.first_step or None,
            "global_batch_size": self.state.order.batch,
            "samples_per_second": round(progress.samples_per_second, 1),
            "cache": cache_report(self.session),
            "output_dir": str(self.folder.path),
            "checkpoint": self.checkpoint and str(self.checkpoint),
            **self._optional_keys(),
        }

    def _optional_keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        builds = {"train": self.build, **({"eval": self.evaluator.build} if self.evaluator else {})}
        if self.build.split.summary:
            keys["data"] = {name: dict(build.split.summary) for name, build in builds.items()}
            keys["data"]["train"]["left_over"] = self._rows_left_over
        if best := self.evaluations.best:
            keys["best"] = {**best, "checkpoint": str(self.folder.checkpoint(best["step"]))}
            keys["stopped_early"] = self._stopped_early
        return keys
