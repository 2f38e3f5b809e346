"""Vectorisation (vmap) of a lowered graph: what it does for one sample, done for several at once.

A batched tensor has one more axis in front. It lets each row of a batch have a position of its own, in a model
whose code knows just one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_kit.graph import ops
from ipu_kit.graph.dtypes import INT64
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Node, TensorType


class Lanes:
    """Re-emits a graph's nodes for `count` samples. Tensors that are not bound are shared by all of them."""

    def __init__(self, emitter: Emitter, types: Mapping[str, TensorType], count: int) -> None:
        self.emit, self.count, self._types = emitter, count, types
        self._names: dict[str, str] = {}
        self._batched: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def bind(self, name: str, tensor: str, *, batched: bool = True) -> None:
        """`tensor` holds the values of `name`, in any shape: one for each lane, or one for all."""
        batched = batched and self.count > 1
        self._names[name] = self.reshape(tensor, (*[self.count] * batched, *self.shape(name)))
        if batched:
            self._batched.add(name)

    def reshape(self, tensor: str, shape: Sequence[int]) -> str:
        """One Reshape in place of a chain of them."""
        source = self.emit.producer(tensor)
        if source is not None and source.op == "Reshape" and tuple(shape) != self.emit.type(tensor).shape:
            tensor = source.inputs[0]
        return self.emit.reshape(tensor, shape)

    def shape(self, name: str) -> tuple[int, ...]:
        """In one lane."""
        return self._types[name].shape

    def is_batched(self, name: str) -> bool:
        return name in self._batched

    def tensor(self, name: str) -> str:
        return self._names.get(name, name)

    def each(self, name: str) -> str:
        """With the lanes' axis, repeated if need be."""
        if self.is_batched(name):
            return self.tensor(name)
        shape = self.shape(name)
        return self.emit.expand(self.reshape(self.tensor(name), (1, *shape)), (self.count, *shape))

    def aligned(self, name: str, rank: int) -> str:
        """Ready to broadcast against batched tensors of `rank` axes in each lane."""
        if not self.is_batched(name):
            return self.tensor(name)
        shape = self.shape(name)
        return self.reshape(self.tensor(name), (self.count, *[1] * (rank - len(shape)), *shape))

    def add(self, node: Node) -> None:
        self.emit.at(node)
        batched = any(map(self.is_batched, node.inputs))
        if batched or node.op in ops.RESHAPES:
            results = _RULES.get(node.op, _unrolled)(self, node) or _unrolled(self, node)
        else:
            results = self.again(node, [self.tensor(name) for name in node.inputs])
        for name, result in zip(node.outputs, results):
            if name:
                self.bind(name, result, batched=batched)

    def again(self, node: Node, inputs: Sequence[str], **changes: Any) -> list[str]:
        attrs = {**node.attrs, **changes}
        return self.emit.multi_op(node.op, inputs, len(node.outputs), domain=node.domain, **attrs)

    def only_first(self, node: Node) -> bool:
        return not any(map(self.is_batched, node.inputs[1:]))

    def shifted(self, node: Node, axes: Sequence[int]) -> list[int]:
        rank = len(self.shape(node.inputs[0]))
        return [axis % rank + 1 for axis in axes]

    def ints(self, name: str) -> list[int]:
        return np.ravel(self.emit.graph.constants[name]).tolist()


def _unrolled(lanes: Lanes, node: Node) -> list[str]:
    """Any operator can run once for each lane."""
    emit = lanes.emit

    def in_lane(name: str, lane: int) -> str:
        if not lanes.is_batched(name):
            return lanes.tensor(name)
        return emit.reshape(emit.slice(lanes.tensor(name), 0, lane, lane + 1), lanes.shape(name))

    runs = [lanes.again(node, [in_lane(name, lane) for name in node.inputs]) for lane in range(lanes.count)]
    return [emit.concat([emit.reshape(part, (1, -1)) for part in parts], 0) for parts in zip(*runs)]


def _elementwise(lanes: Lanes, node: Node) -> list[str]:
    rank = len(lanes.shape(node.outputs[0]))
    return lanes.again(node, [lanes.aligned(name, rank) for name in node.inputs])


def _reshape(lanes: Lanes, node: Node) -> list[str]:
    return [lanes.tensor(node.inputs[0])]


def _expand(lanes: Lanes, node: Node) -> list[str]:
    shape = lanes.shape(node.outputs[0])
    return [lanes.emit.expand(lanes.aligned(node.inputs[0], len(shape)), (lanes.count, *shape))]


def _transpose(lanes: Lanes, node: Node) -> list[str]:
    order = node.attrs.get("perm") or range(len(lanes.shape(node.inputs[0])))[::-1]
    return [lanes.emit.transpose(lanes.tensor(node.inputs[0]), [0, *lanes.shifted(node, order)])]


def _along(default: int, operands: int | None = 1) -> Callable[[Lanes, Node], list[str]]:
    """For operators with an `axis`, whose first `operands` inputs are data."""

    def rule(lanes: Lanes, node: Node) -> list[str]:
        data = [lanes.each(name) for name in node.inputs[:operands]]
        (axis,) = lanes.shifted(node, [node.attrs.get("axis", default)])
        return lanes.again(node, [*data, *node.inputs[len(data) :]], axis=axis)

    return rule


def _over_axes(lanes: Lanes, node: Node) -> list[str]:
    key = "dimensions" if node.op == "Reverse" else "axes"
    axes = lanes.shifted(node, node.attrs.get(key) or range(len(lanes.shape(node.inputs[0]))))
    return lanes.again(node, [lanes.tensor(node.inputs[0])], **{key: axes}) if axes else []


def _slice(lanes: Lanes, node: Node) -> list[str]:
    data, starts, ends, *rest = node.inputs
    axes = lanes.ints(rest[0]) if rest else range(len(lanes.ints(starts)))
    shifted = lanes.emit.constant(lanes.shifted(node, axes), INT64)
    return lanes.again(node, [lanes.tensor(data), starts, ends, shifted, *rest[1:]])


def _tile(lanes: Lanes, node: Node) -> list[str]:
    data, repeats = node.inputs
    return lanes.again(node, [lanes.tensor(data), lanes.emit.constant([1, *lanes.ints(repeats)], INT64)])


def _pad(lanes: Lanes, node: Node) -> list[str]:
    data, pads, *rest = node.inputs
    widths = np.pad(np.reshape(lanes.ints(pads), (2, -1)), ((0, 0), (1, 0))).ravel()
    return lanes.again(node, [lanes.tensor(data), lanes.emit.constant(widths, INT64), *rest])


def _merged_rows(lanes: Lanes, node: Node) -> list[str]:
    """For operators that treat the rows of their first input separately."""
    data, *rest = node.inputs
    has_row_bias = node.op == "Gemm" and any(math.prod(lanes.shape(name)[:-1]) > 1 for name in rest[1:])
    if not lanes.only_first(node) or node.attrs.get("transA") or has_row_bias:
        return []
    rows = lanes.reshape(lanes.tensor(data), (-1, *lanes.shape(data)[1:]))
    return lanes.again(node, [rows, *map(lanes.tensor, rest)])


def _matmul(lanes: Lanes, node: Node) -> list[str]:
    emit, (left, right) = lanes.emit, node.inputs
    ranks = [len(lanes.shape(name)) for name in node.inputs]
    if not lanes.is_batched(right) and ranks[1] <= 2:
        return lanes.again(node, [lanes.tensor(left), lanes.tensor(right)])
    if min(ranks) < 2:
        return []
    if lanes.is_batched(right):
        return _elementwise(lanes, node)
    # The lanes become more rows of each matrix, so that the shared operand is not repeated for each.
    *groups, rows, inner = lanes.shape(left)
    folded = _move_axis(emit, lanes.tensor(left), 0, len(groups))
    (product,) = lanes.again(node, [emit.reshape(folded, (*groups, -1, inner)), lanes.tensor(right)])
    *groups, _, columns = emit.type(product).shape
    return [_move_axis(emit, emit.reshape(product, (*groups, lanes.count, rows, columns)), len(groups), 0)]


def _gather(lanes: Lanes, node: Node) -> list[str]:
    emit, (data, indices) = lanes.emit, node.inputs
    shape = lanes.shape(data)
    axis = node.attrs.get("axis", 0) % len(shape)
    if not lanes.is_batched(indices):
        return lanes.again(node, [lanes.tensor(data), lanes.tensor(indices)], axis=axis + 1)
    table, positions = lanes.tensor(data), lanes.tensor(indices)
    if lanes.is_batched(data):  # The lanes' tables are joined into one.
        table = emit.reshape(_move_axis(emit, table, 0, axis), (*shape[:axis], -1, *shape[axis + 1 :]))
        starts = np.arange(lanes.count).reshape(-1, *[1] * len(lanes.shape(indices))) * shape[axis]
        positions = emit.op("Add", [positions, emit.constant(starts, emit.type(positions).dtype)])
    (picked,) = lanes.again(node, [table, positions], axis=axis)
    return [_move_axis(emit, picked, axis, 0)]


def _move_axis(emit: Emitter, tensor: str, source: int, target: int) -> str:
    order = [axis for axis in range(len(emit.type(tensor).shape)) if axis != source]
    order.insert(target, source)
    return emit.transpose(tensor, order)


# A rule returns nothing for a form that it does not cover.
_RULES: dict[str, Callable[[Lanes, Node], list[str]]] = {
    **dict.fromkeys(ops.ELEMENTWISE, _elementwise),
    **dict.fromkeys(ops.RESHAPES, _reshape),
    **dict.fromkeys(ops.REDUCTIONS | {"Reverse"}, _over_axes),
    **dict.fromkeys(ops.NORMS | ops.POOLS | ops.CONVOLUTIONS | {"Gemm"}, _merged_rows),
    **dict.fromkeys(ops.ARG_REDUCTIONS | {"Split"}, _along(0)),
    **dict.fromkeys(ops.SOFTMAXES, _along(1)),
    **dict.fromkeys(ops.SORTS, _along(-1)),
    **dict.fromkeys(("Concat", "ScatterElements"), _along(0, operands=None)),
    "Expand": _expand,
    "Gather": _gather,
    "MatMul": _matmul,
    "Pad": _pad,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
}
