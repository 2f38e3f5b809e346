"""Matrix products and their relatives."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

import numpy as np

from ipu_kit.graph.dtypes import Unsupported
from ipu_kit.graph.lowering.rules import Site, rule
from ipu_kit.graph.lowering.value import Value

_LARGEST_DETERMINANT = 6


@rule("MatMul")
def matmul(site: Site, a: Value, b: Value) -> Value:
    return _own_transpose(a) @ _own_transpose(b)


def _own_transpose(x: Value) -> Value:
    """The exporter shares a weight's Transpose between its uses, which may land on different IPUs."""
    node = x.producer
    if node and node.op == "Transpose" and node is not x.emitter.graph.nodes[-1]:
        source = x.named(node.inputs[0])
        return source.transpose(node.attrs["perm"]) if source.is_weight else x
    return x


@rule("Gemm")
def gemm(
    site: Site,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Value:
    left = a.move_axis(-1, -2) if transA else _own_transpose(a)
    product = (left @ (b.move_axis(-1, -2) if transB else _own_transpose(b))) * alpha
    return product + c * beta if c and beta else product


@rule("Einsum")
def einsum(site: Site, *inputs: Value, equation: str) -> Value:
    terms, result = _parse(equation, [x.rank for x in inputs])
    operands = [_diagonal(x, term) for x, term in zip(inputs, terms)]
    x, labels = operands[0]
    for index, (other, other_labels) in enumerate(operands[1:], 2):
        needed = set(result).union(*terms[index:])
        x, labels = _contract(x, labels, other, other_labels, needed)
    x, labels = _sum_except(x, labels, result)
    return x.transpose([labels.index(label) for label in result])


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Labels for each axis of the inputs and of the result. Those of an ellipsis count from its right end."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")

    def spelled(term: str, dots: int) -> list[str]:
        return [
            name
            for mark in term
            for name in ([f".{i}" for i in range(dots)[::-1]] if mark == "." else [mark])
        ]

    terms = [spelled(term, rank - len(term) + 1) for term, rank in zip(left.split(","), ranks)]
    if [len(term) for term in terms] != list(ranks) or left.count(",") + 1 != len(ranks):
        raise Unsupported(f"The equation {equation!r} does not fit inputs of ranks {list(ranks)}.")
    if not arrow:
        right = "." + "".join(sorted(mark for mark in left if mark.isalpha() and left.count(mark) == 1))
    return terms, spelled(right, max(sum(label[0] == "." for label in term) for term in terms))


def _diagonal(x: Value, labels: list[str]) -> tuple[Value, list[str]]:
    """Merges the axes that share a label."""
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            rest = [axis for axis in range(x.rank) if axis not in (first, second)]
            size = x.shape[first]
            flat = x.transpose([*rest, first, second]).reshape(
                [*(x.shape[axis] for axis in rest), size * size]
            )
            return _diagonal(flat.take(-1, np.arange(size) * (size + 1)), [*(labels[i] for i in rest), label])
    return x, labels


def _sum_except(x: Value, labels: list[str], kept: Container[str]) -> tuple[Value, list[str]]:
    summed = [axis for axis, label in enumerate(labels) if label not in kept]
    return x.reduce("Sum", summed), [label for label in labels if label in kept]


def _contract(
    a: Value, left: list[str], b: Value, right: list[str], needed: set[str]
) -> tuple[Value, list[str]]:
    """One batched MatMul that sums over the shared labels that nothing later needs."""
    a, left = _sum_except(a, left, needed.union(right))
    b, right = _sum_except(b, right, needed.union(left))
    sizes = dict(zip(left, a.shape))
    sizes.update({label: size for label, size in zip(right, b.shape) if sizes.get(label, 1) == 1})
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def grouped(x: Value, labels: list[str], *groups: list[str]) -> Value:
        x = x.expand([sizes[label] for label in labels])
        x = x.transpose([labels.index(label) for group in (batch, *groups) for label in group])
        return x.reshape(
            [*x.shape[: len(batch)], *(math.prod(sizes[label] for label in group) for group in groups)]
        )

    product = grouped(a, left, rows, inner) @ grouped(b, right, inner, columns)
    labels = batch + rows + columns
    return product.reshape([sizes[label] for label in labels]), labels


@rule("Det", note=f"matrices up to {_LARGEST_DETERMINANT} by {_LARGEST_DETERMINANT}")
def determinant(site: Site, x: Value) -> Value:
    size = x.shape[-1]
    if size > _LARGEST_DETERMINANT:
        raise Unsupported(
            f"Its matrices have {size} rows; at most {_LARGEST_DETERMINANT} are supported.",
            "In torch, use slogdet.",
        )
    if size <= 1:
        return x.reshape(x.shape[:-2]) if size else x.full(x.shape[:-2], 1)
    # Laplace's expansion along the first row, with all its minors in one batch.
    others = [[column for column in range(size) if column != skipped] for skipped in range(size)]
    minors = determinant(site, x.slice(-2, 1, size).take(-1, others).move_axis(-2, -3))
    return (x.pick(-2, 0) * minors * (-1.0) ** np.arange(size)).reduce("Sum", [-1])
