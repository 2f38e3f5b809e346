"""Inference on any number of rows: pads the last micro-batch, and keeps the padding out of the results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ipu_kit.capture.example import common_rows
from ipu_kit.errors import ModelError, warn
from ipu_kit.graph import ops
from ipu_kit.graph.means import Arrays, Mean, are_proportional
from ipu_kit.session.batching import Batching, Output


@dataclass(frozen=True)
class _MicroBatches:
    rows: np.ndarray  # the row numbers in each
    counts: list[int]  # how many of its leading rows count
    ignored: dict[str, int]  # inputs that hold labels, and the label that the padding gets in them

    def take(self, arrays: Arrays, chosen: np.ndarray) -> dict[str, np.ndarray]:
        """The inputs of the `chosen` micro-batches."""
        taken = {name: array[self.rows[chosen].ravel()] for name, array in arrays.items()}
        for name in self.ignored.keys() & taken.keys():
            is_padding = np.arange(self.rows.shape[1]) >= np.take(self.counts, chosen)[:, None]
            taken[name][is_padding.ravel()] = self.ignored[name]
        return taken


def predict(
    batching: Batching, run: Callable[[Arrays], Arrays], arrays: Arrays, outputs: Sequence[Output]
) -> list[np.ndarray]:
    """One array for each of `outputs`: a row for each row given, or else the mean over the rows."""
    untraced = [output.port.name for output in outputs if not output.is_traced]
    micro_batches = _fill(batching, arrays, outputs)
    if untraced:
        raise ModelError(
            f"`predict` cannot trim the output {untraced[0]!r}, as it cannot tell where the rows are in it. "
            "Return it with the batch on axis 0, leave it out with `outputs`, or use `run`."
        )
    masked = [output for output in outputs if output.port.name in batching.masked_outputs]
    if masked and micro_batches.counts[-2:] == [1, 1] and batching.step.micro_batch_size > 1:
        # The last rows run one by one for the other means, but these are of the rows together.
        rest = [output for output in outputs if output not in masked]
        found = {
            output.port.name: array
            for group in (masked, rest)
            for output, array in zip(group, predict(batching, run, arrays, group))
        }
        return [found[output.port.name] for output in outputs]
    counts, per_step = micro_batches.counts, batching.step.micro_batches
    pieces: list[list[np.ndarray]] = [[] for _ in outputs]
    for start in range(0, len(counts), per_step):
        chosen = np.resize(np.arange(start, min(start + per_step, len(counts))), per_step)
        results = run(batching.streams(micro_batches.take(arrays, chosen), np.take(counts, chosen)))
        for output, collected in zip(outputs, pieces):
            collected.extend(results[output.port.tensor][: len(counts) - start])

    def combine(output: Output, values: list[np.ndarray]) -> np.ndarray:
        if output.batch_axis is not None:
            return _join_rows(values, output.batch_axis, counts, batching.step.micro_batch_size)
        terms = list(_terms(output.mean, micro_batches, arrays))
        if not all(
            are_proportional(list(_terms(part, micro_batches, arrays)), terms) for part in output.parts
        ):
            warn(
                f"{output.port.name!r} is computed from means over unequal numbers of targets, and `predict` "
                "averages it by rows, so it differs from that of one big batch. Return each mean by itself."
            )
        return np.asarray(np.average(np.stack(values).astype(np.float64), 0, terms if any(terms) else None))

    return [combine(output, collected) for output, collected in zip(outputs, pieces)]


def count_terms(batching: Batching, arrays: Arrays) -> dict[str, float]:
    means = [output for output in batching.outputs_for(arrays) if output.batch_axis is None]
    micro_batches = _fill(batching, arrays, means)
    totals = {output.port.name: float(sum(_terms(output.mean, micro_batches, arrays))) for output in means}
    return {name: int(total) if total.is_integer() else total for name, total in totals.items()}


def count_targets(batching: Batching, arrays: Arrays) -> dict[str, list[float]]:
    sums = [output for output in batching.outputs_for(arrays) if output.parts]
    if not sums:
        return {}
    micro_batches = _fill(batching, arrays, sums)
    return {
        output.port.name: [float(sum(_terms(mean, micro_batches, arrays))) for mean in output.parts]
        for output in sums
    }


def _terms(mean: Mean | None, micro_batches: _MicroBatches, arrays: Arrays) -> Iterator[float]:
    """What an output with no batch axis is the mean over in each micro-batch: rows, or the targets that count."""
    if mean is None:
        yield from micro_batches.counts
        return
    needed = {port.name: arrays[port.name] for port in mean.inputs}
    size = micro_batches.rows.shape[1]
    for index, count in enumerate(micro_batches.counts):
        taken = micro_batches.take(needed, np.array([index]))
        (totals,) = mean.totals({port.tensor: taken[port.name] for port in mean.inputs}, 1)
        copies = 1 if micro_batches.ignored else size // count
        yield mean.divisor(totals) / copies if totals.any() else 0


def _fill(batching: Batching, arrays: Arrays, outputs: Sequence[Output]) -> _MicroBatches:
    """Padding would leak into an output that sums over the batch, such as the loss, unless its labels are ignored.

    Where they cannot be, each row after the full micro-batches fills one with copies of itself, and counts once.
    """
    rows = common_rows({name: array.shape for name, array in arrays.items()})
    size = batching.step.micro_batch_size
    if any(input_.type.shape[:1] != (size,) for input_ in batching.inputs.values()):
        raise ModelError("`predict` needs axis 0 of every input to be the batch. Use `run` for this model.")
    full, left_over = np.split(np.arange(rows), [rows - rows % size])
    exposed = (output for output in outputs if output.port.name not in batching.masked_outputs)
    means = [output.mean for output in exposed if output.batch_axis is None]
    ignored = _ignored_labels(batching, arrays, means) if len(left_over) else {}
    tails = [[row] for row in left_over] if ignored is None else [left_over] * bool(len(left_over))
    groups = [*full.reshape(-1, size), *tails]
    numbers = np.stack([np.resize(group, size) for group in groups])
    return _MicroBatches(numbers, [len(group) for group in groups], ignored or {})


def _ignored_labels(
    batching: Batching, arrays: Arrays, means: Sequence[Mean | None]
) -> dict[str, int] | None:
    """For each input, the value that keeps a row out of every mean. None if there is no such value."""
    graph = batching.lowered
    found: dict[str, int] = {}
    for mean in means:
        if mean is None or mean.ignored is None or len(mean.inputs) != 1:
            return None
        (port,) = mean.inputs
        labels, from_labels = arrays[port.name], graph.downstream([port.tensor])
        is_looked_up = any(node.op in ops.GATHERS and node.inputs[1] in from_labels for node in graph.nodes)
        if (
            is_looked_up
            or labels.dtype.kind != "i"
            or found.setdefault(port.name, mean.ignored) != mean.ignored
        ):
            return None
        if not np.can_cast(np.min_scalar_type(-abs(mean.ignored) - 1), labels.dtype):
            return None
        if mean.totals({port.tensor: np.full(graph.types[port.tensor].shape, mean.ignored)}, 1).any():
            return None
    return found


def _join_rows(values: list[np.ndarray], axis: int, counts: list[int], size: int) -> np.ndarray:
    values = [np.atleast_1d(value) for value in values]
    entries_per_row = values[0].shape[axis] // size
    kept = [
        value[(slice(None),) * axis + (slice(count * entries_per_row),)]
        for value, count in zip(values, counts)
    ]
    return np.concatenate(kept, axis)
