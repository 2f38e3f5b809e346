"""Runs an inference session over exactly the rows of a split."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.host.launch import current_launch
from ipu_kit.job.data.splits import Batch, Rows
from ipu_kit.job.metrics import Tally, custom_metrics, named_metrics, require_metric
from ipu_kit.job.schema import Best
from ipu_kit.job.signals import StopRequest
from ipu_kit.job.workload import Build

if TYPE_CHECKING:
    from ipu_kit.session.session import Session


class Evaluator:
    """An inference session that takes turns with a training session on the same IPUs.

    After an error the run is over, so the IPUs are then not handed back.
    """

    def __init__(self, build: Build, trained: Session, best: Best | None = None) -> None:
        self.build, self._trained = build, trained
        trained.detach()
        try:
            self._session = build.open()
        except (ConfigError, ModelError) as error:
            raise type(error)(f"In evaluation, on {build.split.key}: {error}", error.problems) from error
        if best or build.measures.named:
            self._try_metrics(best)
        self._hand_back()

    def _try_metrics(self, best: Best | None) -> None:
        """On one row, so that a metric that cannot be had shows before hours of training."""
        tally = Tally()
        list(predictions(self._session, self.build, tally, 0, 1))
        tally.kept.clear()  # The user's own may well need more rows.
        if tally.classes and not tally.pairs:  # This row has no label.
            tally.pairs[0, 0] = 1
        metrics = all_metrics(tally, self.build)
        if best and not self.build.measures.custom:
            require_metric(best, metrics)

    def tally_own_rows(self, stop: StopRequest) -> Tally:
        """Evaluate this process's share of the rows with the current weights. A stop signal cuts it short."""
        launch, tally, weights = current_launch(), Tally(), self._trained.state_dict()
        # Each rank has running statistics of its own, and the checkpoint holds the first one's.
        weights.update(launch.all_gather({name: weights[name] for name in self._trained.buffer_names})[0])
        start, end = (self.build.split.rows * n // launch.world_size for n in (launch.rank, launch.rank + 1))
        self._trained.detach()
        self._session.attach()
        self._session.load_state_dict(weights)
        # Every call on the device is a collective, so all ranks make as many, and stop at the same one.
        calls = max(launch.all_gather(math.ceil((end - start) / self._session.samples_per_step)))
        with closing(predictions(self._session, self.build, tally, start, end)) as outputs:
            for _ in range(calls):
                if next(outputs, None) is None:
                    list(predictions(self._session, self.build, Tally(), 0, 1))
                if any(launch.all_gather(stop.name)):
                    break
        self._hand_back()
        return tally

    def close(self) -> None:
        self._session.close()

    def _hand_back(self) -> None:
        self._session.detach()
        self._trained.attach()


def predictions(
    session: Session, build: Build, tally: Tally, start: int, stop: int
) -> Generator[Batch, None, None]:
    """The outputs for rows `start` to `stop`, a call at a time, each added to `tally`."""
    size, binding = session.samples_per_step, build.binding
    build.split.require_end()
    requests = (Rows.between(first, min(first + size, stop)) for first in range(start, stop, size))
    with closing(build.split.batches(requests)) as batches:
        for batch in batches:
            outputs = binding.call(session.predict, batch)
            tally.add(outputs, len(batch[binding.fed[0]]), binding.call(session.count_terms, batch))
            if binding.labels is not None:
                _add_predictions(tally, build, outputs, batch[binding.labels], session.batch_axes)
            yield outputs


def _add_predictions(
    tally: Tally, build: Build, outputs: Batch, labels: np.ndarray, axes: Mapping[str, int | None]
) -> None:
    measures = build.measures
    if measures.custom:
        by_row = {
            name: np.moveaxis(value, axis, 0)
            for name, value in outputs.items()
            if (axis := axes[name]) is not None
        }
        tally.kept.append((by_row, labels))
    # A model with its own loss may shift a sequence of labels, so those count only where the job asks.
    if build.binding.to_loss or labels.ndim == 1 or set(measures.named) - {"perplexity"}:
        if measures.shifts_labels and "logits" in outputs:
            outputs, labels = {"logits": outputs["logits"][:, :-1]}, labels[:, 1:]
        tally.add_predictions(outputs, labels, build.arguments["loss"] == "bce_with_logits")


def all_metrics(tally: Tally, build: Build) -> dict[str, Any]:
    metrics = tally.metrics()
    if len(tally.sums) == 1 and build.binding.labels in build.binding.fed:
        # As in training, the only scalar output is the loss, whatever its name.
        metrics = {"loss" if name in tally.sums else name: value for name, value in metrics.items()}
    if build.binding.labels is not None:
        metrics.pop("rows", None)
        metrics.update(named_metrics(tally, build.measures.named, metrics.get("loss")))
        metrics.update(custom_metrics(tally, build.measures.custom))
    return {**metrics, "rows": tally.rows} if metrics else {}


def finite_metrics(tally: Tally, build: Build) -> dict[str, Any]:
    metrics = all_metrics(tally, build)
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise ModelError(
                f"The {name} on {build.split.key} is {value}. Look for NaN or infinite values in those rows, "
                "and under fp16 for a scope that needs `precision: fp32`."
            )
    return metrics
