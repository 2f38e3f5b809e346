"""The host's side of the input, anchor and weight streams."""

from __future__ import annotations

from typing import Callable

import numpy as np

from ipu_kit.emulator.bindings import bound
from ipu_kit.emulator.engine import TensorType
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception, popart_runtime_error
from ipu_kit.emulator.tensor_info import host_array


def _contiguous(name: str, array: np.ndarray) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        array = np.asarray(array)
    if not array.flags.c_contiguous:
        raise popart_exception(f"The array for '{name}' is not C-contiguous. Use np.ascontiguousarray.")
    return array


def _as_input(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype == dtype:
        return array
    if host_array(array).dtype == np.int64 and dtype == np.int32:
        return array.astype(np.int32)
    raise popart_runtime_error(f"The input '{name}' has type {dtype}, but its array has type {array.dtype}.")


def _as_output(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Anchors are filled byte by byte, whatever the array's type."""
    if array.dtype == dtype:
        return array
    if host_array(array).itemsize != dtype.itemsize:
        raise NotEmulatedError(
            f"Writing the bytes of the {dtype} anchor '{name}' to an array of {array.dtype}"
        )
    return array.view(dtype)


@bound("IStepIO")
class IStepIO:
    """A step moves `count` tensors through each stream, replica varying fastest."""

    def _sizes_to_check(self) -> tuple[dict[str, int], dict[str, int]]:
        """The element counts of inputs and of outputs, where they are known beforehand."""
        return {}, {}

    def _read(self, name: str, tensor: TensorType, count: int) -> np.ndarray:
        raise NotImplementedError

    def _buffer(self, name: str, tensor: TensorType, count: int) -> np.ndarray:
        """An array for the step to fill, and then pass to `_deliver`."""
        return np.empty((count, *tensor.shape), tensor.dtype)

    def _deliver(self, name: str, tensor: TensorType, values: np.ndarray) -> None:
        raise NotImplementedError


@bound("PyStepIO")
class PyStepIO(IStepIO):
    """Streams from and to arrays. One that is not a step long is a ring: PopART checks only the first run."""

    def __init__(self, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> None:
        if not isinstance(inputs, dict) or not isinstance(outputs, dict):
            raise TypeError("PyStepIO takes two dicts, from tensor names to arrays")
        self._arrays = {
            "inputs": {name: _contiguous(name, array) for name, array in inputs.items()},
            "outputs": {name: _contiguous(name, array) for name, array in outputs.items()},
        }
        self._offsets: dict[tuple[str, str], int] = {}
        self._runtime_asserts = True

    def enableRuntimeAsserts(self, enabled: bool, /) -> None:
        self._runtime_asserts = enabled

    def _sizes_to_check(self) -> tuple[dict[str, int], dict[str, int]]:
        if not self._runtime_asserts:
            return {}, {}
        inputs, outputs = (
            {name: array.size for name, array in side.items()} for side in self._arrays.values()
        )
        return inputs, outputs

    def _read(self, name: str, tensor: TensorType, count: int) -> np.ndarray:
        array = _as_input(name, self._array("inputs", name), tensor.dtype)
        if array.size == count * tensor.size:
            return array
        return array.reshape(-1)[self._ring("inputs", name, tensor, count * tensor.size)]

    def _buffer(self, name: str, tensor: TensorType, count: int) -> np.ndarray:
        array = _as_output(name, self._array("outputs", name), tensor.dtype)
        return array if array.size == count * tensor.size else super()._buffer(name, tensor, count)

    def _deliver(self, name: str, tensor: TensorType, values: np.ndarray) -> None:
        array = self._arrays["outputs"][name]
        if array.size != values.size:
            positions = self._ring("outputs", name, tensor, values.size)
            array.reshape(-1).view(tensor.dtype)[positions] = values.reshape(-1)

    def _array(self, side: str, name: str) -> np.ndarray:
        if name not in self._arrays[side]:
            raise popart_runtime_error(f"This PyStepIO has no array for '{name}' among its {side}.")
        return self._arrays[side][name]

    def _ring(self, side: str, name: str, tensor: TensorType, length: int) -> np.ndarray:
        size = self._arrays[side][name].size
        if size == 0 or size % tensor.size:
            raise NotEmulatedError(f"Streaming past the end of the array for '{name}'")
        start = self._offsets.get((side, name), 0)
        self._offsets[side, name] = (start + length) % size
        return np.arange(start, start + length) % size


@bound("PyStepIOCallback")
class PyStepIOCallback(IStepIO):
    """Streams one micro-batch of one replica per call. A step reads all its inputs before any output."""

    def __init__(
        self,
        input_callback: Callable[[str, bool], np.ndarray],
        input_complete_callback: Callable[[str], None],
        output_callback: Callable[[str], np.ndarray],
        output_complete_callback: Callable[[str], None],
    ) -> None:
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def _read(self, name: str, tensor: TensorType, count: int) -> np.ndarray:
        values = np.empty((count, tensor.size), tensor.dtype)
        for row in values:
            array = self._input(name, False)
            if array is None:
                raise popart_runtime_error(
                    f"The input callback gave no data for '{name}' when it was needed."
                )
            row[:] = _head(name, _as_input(name, _contiguous(name, array), tensor.dtype), tensor)
            self._input_complete(name)
        return values

    def _deliver(self, name: str, tensor: TensorType, values: np.ndarray) -> None:
        for row in values.reshape(-1, tensor.size):
            _head(name, _as_output(name, _contiguous(name, self._output(name)), tensor.dtype), tensor)[:] = (
                row
            )
            self._output_complete(name)


def _head(name: str, array: np.ndarray, tensor: TensorType) -> np.ndarray:
    if array.size < tensor.size:
        raise NotEmulatedError(f"Streaming past the end of the array for '{name}'")
    return array.reshape(-1)[: tensor.size]


@bound("IWeightsIO")
class IWeightsIO:
    _arrays: dict[str, np.ndarray]


@bound("PyWeightsIO")
class PyWeightsIO(IWeightsIO):
    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        if not isinstance(weights, dict):
            raise TypeError("PyWeightsIO takes a dict from tensor names to arrays")
        self._arrays = {name: _contiguous(name, array) for name, array in weights.items()}
