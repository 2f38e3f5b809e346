"""Runs any number of rows through a session whose steps have a fixed size."""

from __future__ import annotations

from typing import Callable, Mapping

import numpy as np

from ipu_kit.capture.example import common_rows
from ipu_kit.errors import ModelError
from ipu_kit.runtime.batching import Batching, Output

Arrays = Mapping[str, np.ndarray]


def predict(batching: Batching, run: Callable[[Arrays], Arrays], arrays: Arrays) -> list[np.ndarray]:
    """One array for each of `batching.outputs`: a row for each row given, or else the mean over the rows.

    Padding would leak into an output that sums over the batch, such as the loss. So when there is one, each row
    left over after the full micro-batches fills a micro-batch with copies of itself, and counts once.
    """
    rows = common_rows({name: array.shape for name, array in arrays.items()})
    size = batching.step.micro_batch_size
    if any(input_.type.shape[:1] != (size,) for input_ in batching.inputs.values()):
        raise ModelError("`predict` needs axis 0 of every input to be the batch. Use `run` for this model.")
    untraced = [output.port.name for output in batching.outputs if not output.is_traced]
    if untraced:
        raise ModelError(
            f"`predict` cannot trim the output {untraced[0]!r}, as it cannot tell where the rows are in it. "
            "Return it with the batch on axis 0, leave it out with `outputs`, or use `run`."
        )
    reduced = any(output.batch_axis is None for output in batching.outputs)
    micro_batches, counts = _fill_micro_batches(rows, size, one_row_each=reduced)

    per_step = batching.step.micro_batches
    pieces: list[list[np.ndarray]] = [[] for _ in batching.outputs]
    for start in range(0, len(micro_batches), per_step):
        chosen = np.resize(micro_batches[start : start + per_step], per_step * size)
        results = run(batching.streams({name: array[chosen] for name, array in arrays.items()}))
        for output, collected in zip(batching.outputs, pieces):
            collected.extend(results[output.port.tensor][: len(micro_batches) - start])

    def combine(output: Output, values: list[np.ndarray]) -> np.ndarray:
        if output.batch_axis is not None:
            return _join_rows(values, output.batch_axis, counts, size)
        terms = [batching.terms(output.port.name, arrays, rows[:n]) for rows, n in zip(micro_batches, counts)]
        return np.asarray(np.average(np.stack(values).astype(np.float64), 0, terms if any(terms) else None))

    return [combine(output, collected) for output, collected in zip(batching.outputs, pieces)]


def _fill_micro_batches(rows: int, size: int, *, one_row_each: bool) -> tuple[np.ndarray, list[int]]:
    """The row numbers in each micro-batch, and how many of its leading rows count."""
    full, left_over = np.split(np.arange(rows), [rows - rows % size])
    tails = [[row] for row in left_over] if one_row_each else [left_over] * bool(len(left_over))
    groups = [*full.reshape(-1, size), *tails]
    return np.stack([np.resize(group, size) for group in groups]), [len(group) for group in groups]


def _join_rows(values: list[np.ndarray], axis: int, counts: list[int], size: int) -> np.ndarray:
    values = [np.atleast_1d(value) for value in values]
    entries_per_row = values[0].shape[axis] // size
    kept = [
        value[(slice(None),) * axis + (slice(count * entries_per_row),)]
        for value, count in zip(values, counts)
    ]
    return np.concatenate(kept, axis)
