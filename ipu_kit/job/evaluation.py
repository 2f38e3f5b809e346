"""Runs an inference session over exactly the rows of a split."""

from __future__ import annotations

import math
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import ModelError
from ipu_kit.job.metrics import Tally
from ipu_kit.job.splits import Batch, Rows
from ipu_kit.job.workload import Build

if TYPE_CHECKING:
    from ipu_kit.runtime.session import Session


def predictions(
    session: Session, build: Build, tally: Tally, start: int, stop: int
) -> Generator[Batch, None, None]:
    """The outputs for rows `start` to `stop`, a call at a time, each added to `tally`."""
    size, binding = session.samples_per_step, build.binding
    binary = build.arguments["loss"] == "bce_with_logits"
    requests = (Rows.between(first, min(first + size, stop)) for first in range(start, stop, size))
    with closing(build.split.batches(requests)) as batches:
        for batch in batches:
            outputs = binding.call(session.predict, batch)
            tally.add(outputs, len(batch[binding.fed[0]]))
            # A model with its own loss may shift a sequence of labels, as language models do.
            if binding.labels is not None and (binding.to_loss or batch[binding.labels].ndim == 1):
                tally.add_predictions(outputs, batch[binding.labels], binary)
            yield outputs


def finite_metrics(tally: Tally, build: Build) -> dict[str, Any]:
    metrics = tally.metrics()
    if len(tally.sums) == 1 and build.binding.labels in build.binding.fed:
        # As in training, the only scalar output is the loss, whatever its name.
        metrics = {"loss" if name in tally.sums else name: value for name, value in metrics.items()}
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise ModelError(
                f"The {name} on {build.split.key} is {value}. Look for NaN or infinite values in those rows, "
                "and under fp16 for a scope that needs `precision: fp32`."
            )
    return metrics
