"""The rule of each operator: its axes, named as in an einsum.

Axes with one label are cut together. An input label that no output has is summed over, so cutting it makes
the outputs partial. An axis labelled None stays whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import List, Optional

from ipu_kit.parallel.spmd.tensor_spec import WHOLE, ShardingError, TensorSpec, integers

Labels = List[Optional[str]]


@dataclass(frozen=True)
class Notation:
    inputs: list[Labels]
    outputs: list[Labels]
    output_shapes: list[list[int]]
    # If given, forward conflicts are settled instead of raised, and mesh dims go to labels in this order.
    precedence: list[str] | None = None
    keeps_partial: bool = False
    # The axes of one label differ in size, so their blocks line up only if all of them divide evenly.
    even_blocks: bool = False
    reversible: bool = True
    # Raises if the inputs' own mappings are ones that the operator refuses.
    check_forward: Callable[[], None] = lambda: None


def _labels(rank: int) -> Labels:
    return [f"axis {axis}" for axis in range(rank)]


def _axes(axes: int | Sequence[int], rank: int, name: str = "axis") -> list[int]:
    given = integers(axes if isinstance(axes, (list, tuple)) else [axes], name)  # type: ignore[list-item]
    if not all(-rank <= axis < rank for axis in given):
        raise ShardingError(f"{name}={axes} is out of range for a tensor with {rank} axes.", "rank")
    return [axis % rank for axis in given]


def _broadcast(shapes: Sequence[list[int]]) -> tuple[list[Labels], Labels, list[int]]:
    """The labels of each of `shapes`, and the labels and shape of their broadcast."""
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*([1] * (rank - len(shape)) + shape for shape in shapes)):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            raise ShardingError(f"The shapes {list(shapes)} do not broadcast.", "shape")
        result.append(max(distinct, default=1))

    def label(shape: list[int]) -> Labels:
        return [None if size == 1 else name for size, name in zip(shape, _labels(rank)[rank - len(shape) :])]

    return [label(shape) for shape in shapes], label(result), result


def _elementwise(first: TensorSpec, *others: TensorSpec) -> Notation:
    inputs, output, shape = _broadcast([spec.shape for spec in (first, *others)])
    return Notation(inputs, [output], [shape])


def _unary(x: TensorSpec) -> Notation:
    return _elementwise(x)


def _binary(x: TensorSpec, y: TensorSpec) -> Notation:
    return _elementwise(x, y)


def _embedding(
    ids: TensorSpec, table: TensorSpec, *, padding_idx: int = -1, sparse: bool = False
) -> Notation:
    if len(table.shape) != 2:
        raise ShardingError(f"An embedding table has two axes, but its shape is {table.shape}.", "rank")

    def check_forward() -> None:
        rows_cut = table.dims_mapping[0] != WHOLE
        if rows_cut and padding_idx != -1:
            raise ShardingError("A table cut by rows needs padding_idx=-1. Cut its columns.", "padding_idx")
        if rows_cut and sparse:
            raise ShardingError("A table cut by rows needs sparse=False. Cut its columns.", "sparse")
        if (set(ids.dims_mapping) & set(table.dims_mapping)) - {WHOLE}:
            raise ShardingError(
                f"The ids {ids.dims_mapping} and the table {table.dims_mapping} need different mesh dims.",
                "mesh_dim_conflict",
            )

    leading = _labels(len(ids.shape))
    shape = [*ids.shape, table.shape[1]]
    return Notation(
        [leading, ["row", "column"]], [[*leading, "column"]], [shape], check_forward=check_forward
    )


def _matmul(x: TensorSpec, y: TensorSpec, *, trans_x: bool = False, trans_y: bool = False) -> Notation:
    if not x.shape or not y.shape:
        raise ShardingError("matmul does not take scalars.", "rank")
    x_core = ["k"] if len(x.shape) == 1 else ["k", "m"] if trans_x else ["m", "k"]
    y_core = ["k"] if len(y.shape) == 1 else ["n", "k"] if trans_y else ["k", "n"]
    x_sizes, y_sizes = dict(zip(x_core, x.shape[-2:])), dict(zip(y_core, y.shape[-2:]))
    if x_sizes["k"] != y_sizes["k"]:
        raise ShardingError(f"The shapes {x.shape} and {y.shape} cannot be multiplied.", "shape")
    sizes = {**x_sizes, **y_sizes}
    kept = [label for label in "mn" if label in sizes]
    (x_batch, y_batch), batch, batch_shape = _broadcast([x.shape[:-2], y.shape[:-2]])
    return Notation(
        [[*x_batch, *x_core], [*y_batch, *y_core]],
        [[*batch, *kept]],
        [batch_shape + [sizes[label] for label in kept]],
        precedence=[*filter(None, batch), *sorted(kept, key=lambda label: -sizes[label]), "k"],
        reversible=len(kept) == 2,
    )


def _reduce(x: TensorSpec, *, axis: int | Sequence[int] | None = None, keepdim: bool = False) -> Notation:
    labels = _labels(len(x.shape))
    reduced = _axes([] if axis is None else axis, len(labels)) or range(len(labels))
    kept = [index for index in range(len(labels)) if keepdim or index not in reduced]
    return Notation(
        [labels],
        [[None if index in reduced else labels[index] for index in kept]],
        [[1 if index in reduced else x.shape[index] for index in kept]],
    )


def _softmax(x: TensorSpec, *, axis: int | Sequence[int] = -1) -> Notation:
    whole = _axes(axis, len(x.shape))
    labels = [None if index in whole else label for index, label in enumerate(_labels(len(x.shape)))]
    return Notation([labels], [labels], [x.shape])


def _layer_norm(
    x: TensorSpec, scale: TensorSpec, bias: TensorSpec, *, begin_norm_axis: int = -1, epsilon: float = 1e-5
) -> Notation:
    (begin,) = _axes([begin_norm_axis], len(x.shape), "begin_norm_axis")
    leading = _labels(begin)
    labels = leading + [None] * (len(x.shape) - begin)
    return Notation(
        [labels, [None] * len(scale.shape), [None] * len(bias.shape)],
        [labels, leading, leading],
        [x.shape, x.shape[:begin], x.shape[:begin]],
    )


def _transpose(x: TensorSpec, *, perm: Sequence[int]) -> Notation:
    labels = _labels(len(x.shape))
    order = _axes(perm, len(labels), "perm")
    if sorted(order) != list(range(len(labels))):
        raise ShardingError(f"perm={perm} must name each of the {len(labels)} axes once.", "rank")
    shape = [x.shape[axis] for axis in order]
    return Notation([labels], [[labels[axis] for axis in order]], [shape], keeps_partial=True)


def _reshape(x: TensorSpec, *, shape: Sequence[int]) -> Notation:
    target = _resolve_shape(x.shape, integers(shape, "shape"))

    def label(sizes: list[int]) -> Labels:
        # Axes that the same number of elements precede are cut at the same places in memory.
        return [f"after {math.prod(sizes[:axis])}" if size > 1 else None for axis, size in enumerate(sizes)]

    before, after = label(x.shape), label(target)
    return Notation(
        [[name if name in after else None for name in before]],
        [[name if name in before else None for name in after]],
        [target],
        keeps_partial=True,
        even_blocks=True,
    )


def _resolve_shape(source: list[int], shape: list[int]) -> list[int]:
    sizes = [source[axis] if size == 0 and axis < len(source) else size for axis, size in enumerate(shape)]
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known:
        sizes[sizes.index(-1)] = math.prod(source) // known
    if min(sizes, default=0) < 0 or math.prod(sizes) != math.prod(source):
        raise ShardingError(f"The shape {source} cannot be reshaped to {shape}.", "shape")
    return sizes


_UNARY = "abs cast cos dropout erf exp gelu log neg relu rsqrt scale sigmoid silu sin sqrt square tanh"
_BINARY = "add divide maximum minimum multiply pow subtract"

RULES: dict[str, Callable[..., Notation]] = {
    **dict.fromkeys(_UNARY.split(), _unary),
    **dict.fromkeys(_BINARY.split(), _binary),
    "elementwise": _elementwise,
    "embedding": _embedding,
    "layer_norm": _layer_norm,
    "log_softmax": _softmax,
    "lookup_table_v2": _embedding,
    "matmul": _matmul,
    "mean": _reduce,
    "reshape": _reshape,
    "softmax": _softmax,
    "sum": _reduce,
    "transpose": _transpose,
}
