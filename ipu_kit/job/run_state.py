"""Where a run starts and ends, worked out before anything is compiled."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ipu_kit.config.yaml import dump_yaml, parse_yaml
from ipu_kit.errors import ConfigError
from ipu_kit.host.launch import current_launch
from ipu_kit.job import settings
from ipu_kit.job.data.order import Position, RowOrder
from ipu_kit.job.schema import Job
from ipu_kit.job.workload import Build
from ipu_kit.session.checkpoint import read_meta
from ipu_kit.strategy.step import StepShape

_log = logging.getLogger(__name__)


@dataclass
class RunState:
    """A run's way through its data. `position` and `loss` follow the run; `to_extra` saves them."""

    order: RowOrder
    resolved_job: str
    first_step: int
    last_step: int
    position: Position
    loss: float | None

    def to_extra(self) -> dict[str, Any]:
        state = {"position": self.position, "rows": self.order.rows, "loss": self.loss}
        return {"job": {**state, "resolved": self.resolved_job}}


def plan_run(job: Job, build: Build, meta: Mapping[str, Any]) -> RunState:
    """`meta` is that of the checkpoint to start from, or empty."""
    order, resolved = _row_order(job, build), settings.resolved(job, build.strategy)
    if job.train.init_from and not meta:
        _check_start(job, Path(job.train.init_from))
    step, state = meta.get("step", 0), meta.get("extra", {}).get("job", {})
    if state:
        changes = settings.changes_between(saved_job(meta["extra"]), resolved)
        if state["rows"] != order.rows:
            changes.append(f"training rows {state['rows']} -> {order.rows}")
        if changes:
            _log.warning("the job has changed since the checkpoint: %s", "; ".join(changes))
    position = Position(*state["position"]) if state else order.advance(Position(), step)
    last_step = _last_step(job, order, position, step, build.strategy.batches_per_step)
    if job.schedule and (job.schedule.warmup_steps or 0) > last_step:
        _log.warning(
            "the run ends at step %d, before its warm-up of %d", last_step, job.schedule.warmup_steps
        )
    return RunState(order, dump_yaml(resolved), step, last_step, position, state.get("loss"))


def _check_start(job: Job, start: Path) -> None:
    if not start.is_dir():
        raise ConfigError(f"train.init_from: there is no folder {start}. Name a checkpoint or a run.")
    if job.output_dir.resolve() in (start.resolve(), *start.resolve().parents):
        raise ConfigError(
            f"train.init_from: {start} is this run's own. Set another train.output_dir, or use --resume."
        )


def trained_job(checkpoint: Path | None) -> dict[str, Any]:
    return saved_job(read_meta(checkpoint).get("extra", {})) if checkpoint else {}


def saved_job(extra: Mapping[str, Any]) -> dict[str, Any]:
    """The resolved job in a checkpoint's `extra`. Empty if no job wrote the checkpoint."""
    state = extra.get("job")
    is_ours = isinstance(state, dict) and "resolved" in state
    return parse_yaml(extra["job"]["resolved"], "the checkpoint's job").data if is_ours else {}


def _row_order(job: Job, build: Build) -> RowOrder:
    launch, factors = current_launch(), settings.batch_factors(build.strategy)
    step = replace(StepShape.of(build.strategy), replicas=factors["replicated_graph_count"])
    rows, batch = build.split.rows, step.rows_per_update * launch.world_size
    if rows < batch:
        raise ConfigError(
            f"{build.split.key} has {rows} rows, but one update takes {batch} "
            f"({settings.describe_product(factors)}). Add rows, or lower one of these."
        )
    accumulation, shuffle = (
        build.strategy.accumulation_factor,
        job.data.shuffle and not build.split.is_ordered,
    )
    return RowOrder(rows, batch, job.seed, shuffle, accumulation, launch.rank, launch.world_size)


def _last_step(job: Job, order: RowOrder, position: Position, done: int, per_call: int) -> int:
    """A call makes `per_call` updates, and cannot make fewer."""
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
