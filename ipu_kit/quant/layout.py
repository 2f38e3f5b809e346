"""How a quantised matrix is held in the graph, and the operators that turn it back into floats."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ipu_kit import quant
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import TensorType

_PER_CHANNEL = -1
_NIBBLE = 16
_NIBBLE_ZERO = 8


@dataclass(frozen=True)
class Quantized:
    """Integers of shape [inputs, outputs], and their scales.

    In int4 a byte holds two values, each plus 8: the upper half of the rows in its low bits, the lower half
    in its high bits.
    """

    tensor: str  # the float initializer that this replaces
    type: TensorType  # of that initializer
    transposed: bool  # it was [outputs, inputs]
    bits: int
    group_size: int
    norms: tuple[float, float] | None = None  # of the error and of the weight, if it has values
    # The scales are kept this many times larger, a power of two, where fp16 would round them to a few bits.
    scale_factor: int = 1

    @property
    def tensors(self) -> tuple[str, str]:
        return f"{self.tensor}@int{self.bits}", f"{self.tensor}@scale"

    @property
    def types(self) -> dict[str, TensorType]:
        rows, columns = self._shape
        if self.bits == 8:
            integers = TensorType(np.dtype(np.int8), (rows, columns))
        else:
            integers = TensorType(np.dtype(np.uint8), (math.ceil(rows / 2), columns))
        groups = () if self.group_size == _PER_CHANNEL else (math.ceil(rows / self.group_size),)
        return dict(zip(self.tensors, (integers, TensorType(self.type.dtype, (*groups, columns)))))

    def split(self, whole: np.ndarray) -> dict[str, np.ndarray]:
        matrix = (whole.T if self.transposed else whole).astype(np.float32, copy=False)
        matrix = matrix if self.scale_factor == 1 else matrix * self.scale_factor
        q, scale = quant.weight_quantize(matrix, f"int{self.bits}", self.group_size)
        if self.bits == 4:
            low, high = np.split(np.pad(q, [(0, len(q) % 2), (0, 0)]) + _NIBBLE_ZERO, 2)
            q = low.astype(np.uint8) + high.astype(np.uint8) * np.uint8(_NIBBLE)
        return dict(zip(self.tensors, (q, scale.astype(self.type.dtype))))

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        q, scale = (parts[name] for name in self.tensors)
        if self.bits == 4:
            q = np.concatenate([q % _NIBBLE, q // _NIBBLE])[: self._shape[0]].astype(np.int8) - _NIBBLE_ZERO
        scale = scale.astype(np.float32) / self.scale_factor
        matrix = quant.weight_dequantize(q, scale, f"int{self.bits}", self.group_size).astype(self.type.dtype)
        return np.ascontiguousarray(matrix.T if self.transposed else matrix)

    def emit(self, emitter: Emitter) -> str:
        """Append the operators that give the float matrix, in the replaced initializer's own axis order."""
        integers, scale = self.tensors
        values = emitter.cast(integers, self.type.dtype)
        values = self._unpack(emitter, values) if self.bits == 4 else values
        if self.scale_factor != 1:
            values = emitter.op("Mul", [values, emitter.constant(1 / self.scale_factor, self.type.dtype)])
        matrix = self._scale(emitter, values, scale)
        return emitter.transpose(matrix, [1, 0]) if self.transposed else matrix

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.type.shape[::-1] if self.transposed else self.type.shape

    def _unpack(self, emitter: Emitter, packed: str) -> str:
        """In floats, since PopART has no shifts. Every step is exact, in fp16 too."""

        def apply(op: str, x: str, number: float) -> str:
            return emitter.op(op, [x, emitter.constant(number, self.type.dtype)])

        high = emitter.op("Floor", [apply("Mul", packed, 1 / _NIBBLE)])
        low = emitter.op("Sub", [packed, apply("Mul", high, _NIBBLE)])
        return apply("Sub", emitter.slice(emitter.concat([low, high], 0), 0, 0, self._shape[0]), _NIBBLE_ZERO)

    def _scale(self, emitter: Emitter, values: str, scale: str) -> str:
        rows, columns = self._shape
        if self.group_size == _PER_CHANNEL or self.group_size >= rows:
            return emitter.op("Mul", [values, scale])
        if rows % self.group_size:
            scale_of_row = emitter.op("Gather", [scale, emitter.constant(np.arange(rows) // self.group_size)])
            return emitter.op("Mul", [values, scale_of_row])
        groups = emitter.reshape(values, [-1, self.group_size, columns])
        scaled = emitter.op("Mul", [groups, emitter.reshape(scale, [-1, 1, columns])])
        return emitter.reshape(scaled, [rows, columns])
