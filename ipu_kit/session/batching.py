"""Checks the arrays that a step is given, and puts its results back in row order.

PopART reads a step's inputs as [batches per step, accumulation, replicas, micro batch, ...], which is the
user's rows in their own order, so nothing has to be rearranged.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np
import torch

from ipu_kit.capture.example import common_rows
from ipu_kit.capture.tensors import converted, numpy_dtype, to_numpy, to_torch
from ipu_kit.errors import ModelError, near_matches, raise_problems
from ipu_kit.graph.batch_axes import batch_axes
from ipu_kit.graph.ir import Graph, Port, TensorType
from ipu_kit.graph.streams import IndexRange, index_ranges, labels_behind_means
from ipu_kit.strategy.step import StepShape

# The kinds of array that an input of each kind takes. Any other would lose values, or is a mix-up of inputs.
_ACCEPTED_KINDS = {"f": "f", "i": "iub", "u": "iub", "b": "b"}


class _Input:
    def __init__(self, port: Port, type_: TensorType, step: StepShape, ranges: Sequence[IndexRange]) -> None:
        self.port, self.type, self._step, self._ranges = port, type_, step, ranges
        self._shape = (step.rows, *type_.shape[1:]) if step.batched else type_.shape
        self._kinds = _ACCEPTED_KINDS[type_.dtype.kind]

    def stream(self, array: np.ndarray) -> np.ndarray:
        """`array` as PopART needs it; the same memory if it is that already."""
        if array.shape != self._shape:
            raise self._wrong_shape(array.shape)
        if array.dtype.kind not in self._kinds:
            raise ModelError(
                f"The input {self.port.name!r} must be {self.port.host_dtype}, as in the example, not {array.dtype}. "
                "Convert it, or check the order of the inputs."
            )
        if array.dtype.kind in "iu" and array.size and (self._ranges or array.dtype != self.type.dtype):
            self._check_range(array)
        return converted(array, self.type.dtype)

    def _wrong_shape(self, shape: tuple[int, ...]) -> ModelError:
        name = self.port.name
        if shape and self._shape and shape[1:] == self._shape[1:]:
            return ModelError(
                f"The input {name!r} has {shape[0]} rows, but a step takes {self._step}. Batch the data by "
                "session.samples_per_step with drop_last=True; in inference, `predict` takes any number."
            )
        return ModelError(
            f"The input {name!r} has shape {list(shape)}, but the session was built for {list(self._shape)}. "
            "Shapes are fixed on an IPU: pad the data, or build with an example of this shape."
        )

    def _check_range(self, array: np.ndarray) -> None:
        low, high, limits = int(array.min()), int(array.max()), np.iinfo(self.type.dtype)
        if low < limits.min or high > limits.max:
            raise ModelError(
                f"The input {self.port.name!r} holds {low if low < limits.min else high}, which does not fit the "
                f"{self.type.dtype} that it is on the IPU."
            )
        for allowed in (allowed for allowed in self._ranges if low < allowed.lowest or high >= allowed.count):
            if problem := allowed.problem(self.port.name, array):
                raise_problems([problem])


@dataclass(frozen=True)
class Output:
    port: Port
    batch_axis: int | None
    is_traced: bool  # if not, it may hold the rows somewhere although it has no `batch_axis`
    shape: tuple[int, ...]  # of what `run` returns


def _output(graph: Graph, port: Port, step: StepShape, axes: Mapping[str, int | None]) -> Output:
    axis, shape = axes.get(port.tensor), graph.types[port.tensor].shape
    if port.tensor == graph.loss:
        shape = (step.micro_batches,)
    elif step.batched:
        rows_first = axis == 0 and shape
        shape = (step.micro_batches * shape[0], *shape[1:]) if rows_first else (step.micro_batches, *shape)
    return Output(port, axis, port.tensor in axes, shape)


class Batching:
    def __init__(self, graph: Graph, step: StepShape, lowered: Graph) -> None:
        """`lowered` is the graph before the passes, where an embedding is not yet cut into blocks."""
        self.step, self._labels, ranges = step, labels_behind_means(lowered), index_ranges(lowered)
        self.inputs = {
            port.name: _Input(port, graph.types[port.tensor], step, ranges.get(port.tensor, ()))
            for port in graph.inputs
        }
        axes = batch_axes(graph, step.micro_batch_size)
        self.outputs = [_output(graph, port, step, axes) for port in graph.outputs]

    def arrays(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], bool]:
        """The inputs by name, and whether they came as tensors."""
        given = dict(zip(self.inputs, inputs), **named)
        if len(inputs) + len(named) != len(self.inputs) or given.keys() != self.inputs.keys():
            raise self._wrong_inputs(inputs, named)
        arrays = {name: to_numpy(value, f"The input {name!r}") for name, value in given.items()}
        return arrays, any(isinstance(value, torch.Tensor) for value in given.values())

    def streams(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {input_.port.tensor: input_.stream(arrays[name]) for name, input_ in self.inputs.items()}

    def terms(self, output: str, arrays: Mapping[str, np.ndarray], rows: np.ndarray | slice) -> int:
        """What an output with no batch axis is the mean over: these rows, or those of their labels that count."""
        if output not in self._labels:
            return len(next(iter(arrays.values()))[rows])
        labels, ignored = self._labels[output]
        return int((arrays[labels][rows].astype(np.int64) != ignored).sum())

    def results(self, arrays: Sequence[np.ndarray], as_tensors: bool) -> dict[str, Any]:
        """One array for each output, named and in the model's own dtypes."""
        results: dict[str, Any] = {}
        seen = set()
        for output, array in zip(self.outputs, arrays):
            port = output.port
            array = converted(array.copy() if port.tensor in seen else array, numpy_dtype(port.host_dtype))
            results[port.name] = to_torch(array, port.host_dtype) if as_tensors else array
            seen.add(port.tensor)
        return results

    def _wrong_inputs(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> ModelError:
        unknown = [name for name in named if name not in self.inputs]
        given = ", ".join([f"{len(inputs)} by position", *named])
        hint = near_matches(unknown[0], self.inputs) if unknown else ""
        if len(inputs) == 1 and isinstance(inputs[0], (Mapping, tuple, list)):
            hint = f" Unpack the batch: run({'**' if isinstance(inputs[0], Mapping) else '*'}batch)."
        return ModelError(
            f"The session takes the inputs {', '.join(self.inputs)}, but was given {given}.{hint}"
        )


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
