"""The training loop."""

from __future__ import annotations

import logging
import math
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ipu_kit.errors import ModelError
from ipu_kit.host.launch import current_launch
from ipu_kit.job.data.splits import Batch
from ipu_kit.job.evaluation import Evaluator, finite_metrics
from ipu_kit.job.folder import EVALUATIONS, METRICS, RunFolder, Saved
from ipu_kit.job.inputs import refuse_overwriting
from ipu_kit.job.metrics import Tally, describe_metrics
from ipu_kit.job.progress import Progress
from ipu_kit.job.run_state import RunState, plan_run
from ipu_kit.job.schema import Job, require_job
from ipu_kit.job.signals import Stopped, StopRequest, handling_stop_signals
from ipu_kit.job.workload import Build, Workload, cache_report

if TYPE_CHECKING:
    from ipu_kit.session.session import Session

_log = logging.getLogger(__name__)


def train(job: Job, *, resume: bool = False, overwrite: bool = False) -> dict[str, Any]:
    """Train to the job's end and return what `ipu-kit train --json` prints. A stop signal raises `Stopped`."""
    require_job(job)
    folder = RunFolder(job.output_dir)
    with ExitStack() as stack:
        saved = _claim(folder, stack, resume=resume, overwrite=overwrite)
        builds = Workload(job).builds(training=True)
        refuse_overwriting(job, "train.output_dir", folder.replaced_files(overwrite))
        state = plan_run(job, builds["train"], saved.meta if saved else {})
        trainer = _Trainer(job, builds["train"], state, stack.enter_context(builds["train"].open()))
        if saved:
            trainer.restore(saved.path)
        if "eval" in builds:  # Built now, so that its problems show before hours of training.
            trainer.evaluator = stack.enter_context(closing(Evaluator(builds["eval"], trainer.session)))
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
    def __init__(self, job: Job, build: Build, state: RunState, session: Session) -> None:
        self.job, self.build, self.state, self.session = job, build, state, session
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

    def restore(self, checkpoint: Path) -> None:
        self.session.load(checkpoint)
        self.checkpoint = checkpoint

    def run(self, overwrite: bool) -> dict[str, Any]:
        state, device = self.state, self.session.device.kind
        with handling_stop_signals(self.stop):
            self.launch.on_first_rank(lambda: self._prepare_folder(overwrite))
            _log.info("training on %s: %d steps of %d rows", device, state.last_step, state.order.batch)
            if self._evaluation_was_cut_short():
                self._evaluate()
            with closing(Progress(state.first_step, state.last_step, self.launch.rank == 0)) as progress:
                self._loop(progress)
            metrics = {} if self.stopped_by else self._evaluate()
        report = {**self._report(progress), **({"eval": metrics} if metrics else {})}
        if self.stopped_by:
            message = f"received {self.stopped_by} at step {self.session.step}. Continue with --resume."
            raise Stopped(message, report)
        return report

    def _prepare_folder(self, overwrite: bool) -> None:
        if overwrite:
            self.folder.delete_run()
        self.folder.rewind(self.state.first_step, self.state.resolved_job)

    def _loop(self, progress: Progress) -> None:
        state, per_call = self.state, self.session.updates_per_run
        calls = (state.last_step - state.first_step) // per_call
        with closing(self.build.split.batches(state.order.calls(state.position, calls, per_call))) as batches:
            while self.session.step < state.last_step and not self.stopped_by:
                loss = self._update(next(batches))
                progress.update(self.session.step, loss, state.order.batch * per_call)
                if self.session.step == state.last_step or self.stopped_by:
                    break
                if self._is_due(self.job.train.checkpoint_every):
                    self._save()
                if self._is_due(self.job.train.eval_every):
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
        self.session.save(path, extra=self.state.to_extra())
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
        due = 0 < step < self.state.last_step and self._is_due(self.job.train.eval_every)
        return due and not self._gather(self.folder.has_record(EVALUATIONS, step))[0]

    def _evaluate(self) -> dict[str, Any]:
        """The metrics on the evaluation rows. Empty if there are none, or if a stop signal came."""
        if self.evaluator is None:
            return {}
        build, step = self.evaluator.build, self.session.step
        parts = self._gather(asdict(self.evaluator.tally_own_rows(self.stop)))
        tally = Tally.total(Tally(**part) for part in parts)
        metrics = finite_metrics(tally, build) if tally.rows == build.split.rows else {}
        if metrics:
            _log.info("step %d, evaluation: %s", step, describe_metrics(metrics))
            if self.launch.rank == 0 and not self.folder.has_record(EVALUATIONS, step):
                self.folder.append(EVALUATIONS, [{"step": step, **metrics}], durable=True)
        return metrics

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
        }
