"""A tensor with NumPy-like methods that emit PopART's operators, so that rules read as formulas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Union

import numpy as np
import numpy.typing as npt

from ipu_kit.graph.dtypes import BOOL, INT32, Unsupported
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Node
from ipu_kit.graph.shapes import normal_axis, resolve_shape
from ipu_kit.spec import GRAPHCORE_DOMAIN

# A number or an array stands for a constant of the dtype of the tensor that it meets.
Operand = Union["Value", float, np.ndarray]


@dataclass(frozen=True)
class Value:
    emitter: Emitter
    name: str

    @property
    def dtype(self) -> np.dtype:
        return self.emitter.type(self.name).dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.emitter.type(self.name).shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.emitter.type(self.name).size

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_weight(self) -> bool:
        return self.name in self.emitter.graph.weights

    @property
    def array(self) -> np.ndarray | None:
        """Its value, if it is a constant."""
        return self.emitter.value(self.name)

    @property
    def scalar(self) -> float | None:
        """Its value, if it is a constant of one element."""
        array = self.array
        return array.item() if array is not None and array.size == 1 else None

    @property
    def producer(self) -> Node | None:
        return self.emitter.producer(self.name)

    def axis(self, axis: int) -> int:
        return normal_axis(axis, self.rank)

    def named(self, name: str) -> Value:
        return Value(self.emitter, name)

    def constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Value:
        """A constant, by default of this tensor's dtype."""
        return self.named(self.emitter.constant(value, self.dtype if dtype is None else dtype))

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.constant(other)

    def full(self, shape: Sequence[int], fill: Operand) -> Value:
        return self.like(fill).reshape([1] * len(shape)).expand(shape)

    def positions(self, axis: int) -> Value:
        """0, 1, 2, ... along `axis`, in a shape that broadcasts with this tensor."""
        return self.constant(np.arange(self.shape[axis]), INT32).along(axis, self.rank)

    def op(self, op: str, /, *others: Operand | None, **attrs: Any) -> Value:
        """The operator, with this tensor as its first input."""
        return self.multi_op(op, 1, *others, **attrs)[0]

    def multi_op(self, op: str, count: int, /, *others: Operand | None, **attrs: Any) -> list[Value]:
        inputs = [self.name, *("" if other is None else self.like(other).name for other in others)]
        while not inputs[-1]:
            inputs.pop()
        return [self.named(name) for name in self.emitter.multi_op(op, inputs, count, **attrs)]

    def graphcore(self, op: str, /, *others: Operand | None, **attrs: Any) -> Value:
        return self.op(op, *others, domain=GRAPHCORE_DOMAIN, **attrs)

    def cast(self, dtype: npt.DTypeLike) -> Value:
        return self.named(self.emitter.cast(self.name, dtype))

    def widened(self) -> Value:
        """In a dtype that PopART's arithmetic takes: bool and the short integers become int32."""
        return self if self.is_float or self.dtype.itemsize >= 4 else self.cast(INT32)

    def detach(self) -> Value:
        return self.graphcore("Detach") if self.emitter.graph.training else self

    def reshape(self, shape: Sequence[int]) -> Value:
        shape = resolve_shape(self.emitter.type(self.name), shape, zero_copies=False)
        source, before, origin = self.name, self.producer, self.emitter.origin
        if (
            shape != self.shape
            and before
            and (before.op, before.scope, before.placement) == ("Reshape", origin.scope, origin.placement)
        ):
            source = before.inputs[0]
        return self.named(self.emitter.reshape(source, shape))

    def unsqueeze(self, axis: int) -> Value:
        axis = normal_axis(axis, self.rank + 1)
        return self.reshape([*self.shape[:axis], 1, *self.shape[axis:]])

    def squeeze(self, axis: int) -> Value:
        axis = self.axis(axis)
        return self.reshape([*self.shape[:axis], *self.shape[axis + 1 :]])

    def along(self, axis: int, rank: int) -> Value:
        """This vector, lying along `axis` of a tensor of `rank`."""
        return self.reshape([self.size, *[1] * (rank - 1 - normal_axis(axis, rank))])

    def transpose(self, perm: Sequence[int]) -> Value:
        return self.named(self.emitter.transpose(self.name, perm))

    def move_axis(self, source: int, target: int) -> Value:
        perm = list(range(self.rank))
        perm.insert(self.axis(target), perm.pop(self.axis(source)))
        return self.transpose(perm)

    def expand(self, shape: Sequence[int]) -> Value:
        return self.named(self.emitter.expand(self.name, shape))

    def slice(self, axis: int, start: int, end: int) -> Value:
        return self.named(self.emitter.slice(self.name, axis, start, end))

    def pick(self, axis: int, index: int) -> Value:
        """One position of an axis, which is dropped."""
        return self.slice(axis, index, index + 1).squeeze(axis)

    def take(self, axis: int, indices: Value | npt.ArrayLike) -> Value:
        """Gathers by indices that are not negative."""
        indices = indices if isinstance(indices, Value) else self.constant(indices, INT32)
        return self.op("Gather", indices, axis=self.axis(axis))

    def flip(self, axis: int) -> Value:
        return self.graphcore("Reverse", dimensions=[self.axis(axis)]) if self.shape[axis] > 1 else self

    def reduce(self, op: str, axes: Sequence[int], keepdims: int = 0) -> Value:
        if not axes:
            return self
        axes = sorted({self.axis(axis) for axis in axes})
        return self.widened().op(f"Reduce{op}", axes=axes, keepdims=keepdims).cast(self.dtype)

    def where(self, chosen: Operand, other: Operand) -> Value:
        """`chosen` where this tensor is true. At least one of the two must be a tensor."""
        model = chosen if isinstance(chosen, Value) else other
        assert isinstance(model, Value)
        chosen, other = model.like(chosen), model.like(other)
        if model.dtype == BOOL:
            return (self & chosen) | (~self & other)
        return self.op("Where", chosen.widened(), other.widened()).cast(model.dtype)

    def maximum(self, other: Operand) -> Value:
        return self.op("Max", other) if self.is_float else (self > self.like(other)).where(self, other)

    def minimum(self, other: Operand) -> Value:
        return self.op("Min", other) if self.is_float else (self < self.like(other)).where(self, other)

    def clip(self, low: float, high: float) -> Value:
        return self.op("Clip", low, high) if self.is_float else self.maximum(low).minimum(high)

    def round(self) -> Value:
        # ONNX rounds halves to even. PopART's Round takes them away from zero.
        return self.graphcore("NearbyInt") if self.is_float else self

    def arithmetic(self, op: str, other: Operand, **attrs: Any) -> Value:
        return self._widened_op(op, other, **attrs).cast(self.dtype)

    def _widened_op(self, op: str, other: Operand, **attrs: Any) -> Value:
        other = self.like(other)
        if other.dtype.kind != self.dtype.kind and "f" in (other.dtype.kind, self.dtype.kind):
            raise Unsupported(
                f"Its inputs mix {self.dtype} and {other.dtype}.", "Cast them to one type.", "dtype"
            )
        return self.widened().op(op, other.widened(), **attrs)

    def equals(self, other: Operand) -> Value:
        return self._widened_op("Equal", other)

    def __lt__(self, other: Value | float) -> Value:
        return self._widened_op("Less", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._widened_op("Greater", other)

    def __le__(self, other: Value | float) -> Value:
        return (self < other) | self.equals(other) if self.is_float else ~(self > other)

    def __ge__(self, other: Value | float) -> Value:
        return self.like(other) <= self

    def __add__(self, other: Operand) -> Value:
        return self if _is_number(other, 0) else self.arithmetic("Add", other)

    def __sub__(self, other: Operand) -> Value:
        return self if _is_number(other, 0) else self.arithmetic("Sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self if _is_number(other, 1) else self.arithmetic("Mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self if _is_number(other, 1) else self.arithmetic("Div", other)

    def __matmul__(self, other: Operand) -> Value:
        return self.arithmetic("MatMul", other)

    def __neg__(self) -> Value:
        return self.op("Neg")

    def __and__(self, other: Value) -> Value:
        return self.op("And", other)

    def __or__(self, other: Value) -> Value:
        return self.op("Or", other)

    def __invert__(self) -> Value:
        return self.op("Not")


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0].named(parts[0].emitter.concat([part.name for part in parts], axis))


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([part.unsqueeze(axis) for part in parts], axis)


def _is_number(operand: Operand, number: int) -> bool:
    return isinstance(operand, (int, float)) and operand == number
