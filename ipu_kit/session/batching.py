"""Checks the arrays that a step is given, and puts its results back in row order.

PopART reads a step's inputs as [batches per step, accumulation, replicas, micro batch, ...], which is the
user's rows in their own order, so nothing has to be rearranged.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ipu_kit.capture.nesting import flattened
from ipu_kit.capture.tensors import converted, numpy_dtype, to_numpy, to_torch
from ipu_kit.errors import ModelError, near_matches, raise_problems, warn
from ipu_kit.graph import ops
from ipu_kit.graph.batch_axes import batch_axes
from ipu_kit.graph.ir import WRITTEN_PORT, Graph, Port, TensorType
from ipu_kit.graph.means import Mean, countable_means_in, mean_behind
from ipu_kit.graph.precision import HalfRange
from ipu_kit.graph.row_masks import mask_streams, masked_outputs
from ipu_kit.graph.streams import IndexRange, index_ranges
from ipu_kit.strategy.step import StepShape

# The kinds of array that an input of each kind takes. Any other would lose values, or is a mix-up of inputs.
_ACCEPTED_KINDS = {"f": "f", "i": "iub", "u": "iub", "b": "b"}


class _Input:
    def __init__(
        self, port: Port, type_: TensorType, step: StepShape, ranges: Sequence[IndexRange], half: HalfRange
    ) -> None:
        self._half = half
        self.port, self.type, self._step, self.ranges = port, type_, step, ranges
        shape = type_.shape
        self.shape = (step.micro_batches * shape[0], *shape[1:]) if step.batched else shape
        self._kinds = _ACCEPTED_KINDS[type_.dtype.kind]

    def stream(self, array: np.ndarray) -> np.ndarray:
        """`array` as PopART needs it; the same memory if it is that already."""
        if array.shape != self.shape:
            raise self._wrong_shape(array.shape)
        self.check_values(array)
        return converted(array, self.type.dtype)

    def check_values(self, array: np.ndarray) -> None:
        if array.dtype.kind not in self._kinds:
            raise ModelError(
                f"The input {self.port.name!r} must be {self.port.host_dtype}, as in the example, not {array.dtype}. "
                "Convert it, or check the order of the inputs."
            )
        if array.dtype.kind in "iu" and array.size and (self.ranges or array.dtype != self.type.dtype):
            self._check_range(array)
        if problem := self._half.problem(self.port.tensor, f"The input {self.port.name!r}", array):
            raise_problems([problem])

    def zeros(self) -> np.ndarray:
        return np.zeros(self.shape, self.type.dtype)

    def _wrong_shape(self, shape: tuple[int, ...]) -> ModelError:
        name = self.port.name
        if shape and self.shape and shape[1:] == self.shape[1:]:
            if self.shape[0] != self._step.rows:
                return ModelError(
                    f"The input {name!r} has {shape[0]} rows, but a call takes {self.shape[0]}: "
                    f"{self._step.micro_batches} micro-batches of {self.type.shape[0]}, joined along axis 0."
                )
            return ModelError(
                f"The input {name!r} has {shape[0]} rows, but a call takes {self._step}. Batch the data by "
                "session.samples_per_step with drop_last=True; in inference, `predict` takes any number."
            )
        return ModelError(
            f"The input {name!r} has shape {list(shape)}, but the session was built for {list(self.shape)}. "
            "Shapes are fixed on an IPU: pad the data, or build with an example of this shape."
        )

    def _check_range(self, array: np.ndarray) -> None:
        low, high, limits = int(array.min()), int(array.max()), np.iinfo(self.type.dtype)
        if low < limits.min or high > limits.max:
            raise ModelError(
                f"The input {self.port.name!r} holds {low if low < limits.min else high}, which does not fit the "
                f"{self.type.dtype} that it is on the IPU."
            )
        for allowed in (allowed for allowed in self.ranges if low < allowed.lowest or high >= allowed.count):
            if problem := allowed.problem(self.port.name, array):
                raise_problems([problem])


@dataclass(frozen=True)
class Output:
    port: Port
    type: TensorType  # in one micro-batch
    batch_axis: int | None
    is_traced: bool  # if not, it may hold the rows somewhere although it has no `batch_axis`
    shape: tuple[int, ...]  # of what `run` returns
    mean: Mean | None  # if it is one over the targets that count
    parts: tuple[Mean, ...]  # or else, those that it adds up


def _output(
    graph: Graph, lowered: Graph, port: Port, step: StepShape, axes: Mapping[str, int | None]
) -> Output:
    axis, shape = axes.get(port.tensor), graph.types[port.tensor].shape
    if port.tensor == graph.loss:
        shape = (step.micro_batches,)
    elif step.batched:
        rows_first = axis == 0 and shape
        shape = (step.micro_batches * shape[0], *shape[1:]) if rows_first else (step.micro_batches, *shape)
    before_passes = next((each.tensor for each in lowered.outputs if each.name == port.name), "")
    mean = mean_behind(lowered, before_passes) if axis is None else None
    parts = tuple(countable_means_in(lowered, before_passes)) if axis is None and mean is None else ()
    return Output(port, graph.types[port.tensor], axis, port.tensor in axes, shape, mean, parts)


class Batching:
    def __init__(self, graph: Graph, step: StepShape, lowered: Graph) -> None:
        """`lowered` is the graph before the passes, where an embedding is not yet cut into blocks."""
        self.step, self.lowered, ranges = step, lowered, index_ranges(lowered)
        half = HalfRange(graph)
        self.inputs = {
            port.name: _Input(port, graph.types[port.tensor], step, ranges.get(port.tensor, ()), half)
            for port in graph.inputs
            if not port.is_internal
        }
        axes = batch_axes(graph, step.micro_batch_size)
        # Where the inputs' first axes differ, an output may follow any of them.
        for rows in {input_.type.shape[0] for input_ in self.inputs.values() if step.batched} - {
            step.micro_batch_size
        }:
            axes.update({name: 0 for name, axis in batch_axes(graph, rows).items() if axis == 0})
        self._written = [port for port in graph.outputs if port.name.startswith(WRITTEN_PORT)]
        axes.update({port.tensor: 0 for port in self._written})
        ports = [port for port in graph.outputs if port.name not in graph.guards]
        self.outputs = [_output(graph, lowered, port, step, axes) for port in ports]
        self.masked_outputs = masked_outputs(lowered)  # Padding stays out of these.
        self._graph = graph
        self._outputs_without: dict[frozenset[str], list[Output] | None] = {frozenset(): self.outputs}

    def arrays(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], bool]:
        """The inputs by name, and whether they came as tensors."""
        given = self._by_name(inputs, named)
        arrays = {name: to_numpy(value, f"The input {name!r}") for name, value in given.items()}
        return arrays, any(isinstance(value, torch.Tensor) for value in given.values())

    def write_back(self, results: dict[str, Any], inputs: Sequence[Any], named: Mapping[str, Any]) -> None:
        """Move what forward has written to its inputs from `results` into the caller's own tensors."""
        for port in (port for port in self._written if port.name in results):
            name, new = port.name[len(WRITTEN_PORT) :], torch.as_tensor(results.pop(port.name))
            target = self._by_name(inputs, named).get(name)
            try:
                if isinstance(target, torch.Tensor):
                    target.data.copy_(new)
                elif target is not None:
                    np.copyto(target, to_numpy(new, name), casting="unsafe")
            except (RuntimeError, TypeError, ValueError):  # expanded, read-only, or a list
                warn(
                    f"forward writes to the input {name!r}, but what was passed for it cannot be written to."
                )

    def _by_name(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        names = list(self.inputs)
        pairs: list[tuple[str, Any]] = []
        for value in inputs:
            pairs += self._by_position(names[len(pairs)] if len(pairs) < len(names) else "", value).items()
        for name, value in named.items():
            pairs += ({} if name in self.inputs else flattened({name: value})).items() or [(name, value)]
        given = dict(pairs)
        if (
            len(given) < len(pairs)
            or not given.keys() <= self.inputs.keys()
            or self._outputs_for(given) is None
        ):
            raise self._wrong_inputs(inputs, named)
        return given

    def _by_position(self, name: str, value: Any) -> dict[str, Any]:
        """The input `name`, or those of a nested argument of which it is one."""
        if not isinstance(value, (torch.Tensor, np.ndarray)):
            for argument in (name[:index] for index, character in enumerate(name) if character == "_"):
                flat = flattened({argument: value})
                if name in flat and flat.keys() <= self.inputs.keys():
                    return flat
        return {name: value}

    def outputs_for(self, given: Collection[str]) -> list[Output]:
        """All of them, or without the labels those that need none."""
        return self._outputs_for(given) or []

    def _outputs_for(self, given: Collection[str]) -> list[Output] | None:
        """In inference, inputs may be left out if only the loss and other means depend on them."""
        missing = frozenset(self.inputs).difference(given)
        if missing not in self._outputs_without:
            graph = self.lowered
            tensors = graph.downstream({port.tensor for port in graph.inputs if port.name in missing})
            lost = {port.name for port in graph.outputs if port.tensor in tensors}
            kept = [output for output in self.outputs if output.port.name not in lost]
            only_means = all(
                o.batch_axis is None or o.port.name == "loss" for o in self.outputs if o not in kept
            )
            writes_state = any(
                node.op in ops.SIDE_EFFECTS and not tensors.isdisjoint(node.inputs) for node in graph.nodes
            )
            will_do = given and kept and only_means and not (graph.training or writes_state)
            self._outputs_without[missing] = kept if will_do else None
        return self._outputs_without[missing]

    def streams(
        self, arrays: Mapping[str, np.ndarray], counts: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """`counts` says how many leading rows of each micro-batch are real. By default all are."""
        streams = {
            input_.port.tensor: input_.stream(arrays[name]) if name in arrays else input_.zeros()
            for name, input_ in self.inputs.items()
        }
        if len(self._graph.inputs) > len(streams):
            whole = np.full(self.step.micro_batches, self.step.micro_batch_size)
            streams.update(mask_streams(self._graph, whole if counts is None else counts))
        return streams

    def results(
        self, outputs: Sequence[Output], arrays: Sequence[np.ndarray], as_tensors: bool
    ) -> dict[str, Any]:
        """One array for each output, named and in the model's own dtypes."""
        results: dict[str, Any] = {}
        seen = set()
        for output, array in zip(outputs, arrays):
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
