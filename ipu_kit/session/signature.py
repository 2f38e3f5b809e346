"""A session's signature: the tensors that it takes and returns, for callers that have only the session."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ipu_kit.capture.tensors import numpy_dtype
from ipu_kit.errors import ModelError
from ipu_kit.session.batching import Batching, Output


@dataclass(frozen=True)
class TensorSpec:
    dtype: np.dtype  # the model's own
    shape: tuple[int, ...]  # of one row, where there is a `batch_axis`
    batch_axis: int | None

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * self.dtype.itemsize


class Signature:
    """With `takes_any_rows` the shapes are those of `predict`, and else those of `run`."""

    def __init__(self, batching: Batching, *, is_stateful: bool) -> None:
        self._batching, size = batching, batching.step.micro_batch_size
        self.takes_any_rows = (
            not is_stateful
            and all(each.type.shape[:1] == (size,) for each in batching.inputs.values())
            and all(each.is_traced for each in batching.outputs)
        )
        self.inputs = {
            name: TensorSpec(numpy_dtype(each.port.host_dtype), (1, *each.shape[1:]), 0)
            if self.takes_any_rows
            else TensorSpec(numpy_dtype(each.port.host_dtype), each.shape, None)
            for name, each in batching.inputs.items()
        }
        self.required = list(self.inputs)  # all but the labels
        for name in reversed(list(self.inputs)):
            rest = [other for other in self.required if other != name]
            if batching.outputs_for(rest):
                self.required = rest

    def outputs_for(self, given: Collection[str]) -> dict[str, TensorSpec]:
        """What the inputs named `given` are enough for."""
        outputs = self._batching.outputs_for(given)
        if not outputs:
            missing = ", ".join(name for name in self.required if name not in given)
            raise ModelError(f"The model also needs the inputs {missing}.")
        return {each.port.name: self._output(each) for each in outputs if not each.port.is_internal}

    def _output(self, output: Output) -> TensorSpec:
        dtype, axis = numpy_dtype(output.port.host_dtype), output.batch_axis
        if not self.takes_any_rows:
            return TensorSpec(dtype, output.shape, None)
        shape = list(output.type.shape)
        if axis is not None:
            shape = shape or [1]
            shape[axis] //= self._batching.step.micro_batch_size
        return TensorSpec(dtype, tuple(shape), axis)

    def check_values(self, name: str, array: np.ndarray) -> None:
        """Raise what a step would for the type and the values of this input."""
        self._batching.inputs[name].check_values(array)

    def random_inputs(self, rows: int, seed: int, *, with_labels: bool = False) -> dict[str, np.ndarray]:
        """Indices are within their tables. `rows` counts only with `takes_any_rows`."""
        random, arrays = np.random.default_rng(seed), {}
        for name in self.inputs if with_labels else self.required:
            spec = self.inputs[name]
            shape = (rows, *spec.shape[1:]) if self.takes_any_rows else spec.shape
            count = min((each.count for each in self._batching.inputs[name].ranges), default=2)
            if spec.dtype.kind in "iu":
                count = min(count, int(np.iinfo(spec.dtype).max))
            values = random.random(shape) if spec.dtype.kind == "f" else random.integers(count, size=shape)
            arrays[name] = np.asarray(np.ones(shape) if name == "attention_mask" else values, spec.dtype)
        return arrays
