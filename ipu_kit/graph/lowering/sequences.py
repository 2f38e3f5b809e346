"""Sequences and optionals. They exist only during lowering, as Python lists and None."""

from __future__ import annotations

from typing import Any

from ipu_kit.graph.dtypes import INT64
from ipu_kit.graph.lowering.rules import Site, ints, number, rule
from ipu_kit.graph.lowering.shaping import pieces
from ipu_kit.graph.lowering.value import Value, concat, stack

_INSIDE = "inside the graph only; positions fixed"


@rule("SequenceConstruct", "SequenceEmpty", note=_INSIDE)
def construct(site: Site, *items: Value, dtype: int = 0) -> list[Value]:
    return list(items)


@rule("SequenceAt", note=_INSIDE)
def at(site: Site, sequence: list[Value], position: Value) -> Value:
    return sequence[number(position, "position")]


@rule("SequenceInsert", note=_INSIDE)
def insert(site: Site, sequence: list[Value], item: Value, position: Value | None = None) -> list[Value]:
    index = number(position or len(sequence), "position")
    return [*sequence[:index], item, *sequence[index:]]


@rule("SequenceErase", note=_INSIDE)
def erase(site: Site, sequence: list[Value], position: Value | None = None) -> list[Value]:
    rest = list(sequence)
    del rest[number(position or -1, "position")]
    return rest


@rule("SequenceLength", note=_INSIDE)
def length(site: Site, sequence: list[Value]) -> Value:
    return site.constant(len(sequence), INT64)


@rule("SplitToSequence", note=_INSIDE)
def split_to_sequence(
    site: Site, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    total, sizes = x.shape[x.axis(axis)], ints(split, "split") or [1]
    if not split or not split.rank:
        sizes = [min(sizes[0], total - start) for start in range(0, total, sizes[0])]
    return [piece if split or keepdims else piece.squeeze(axis) for piece in pieces(x, axis, sizes)]


@rule("ConcatFromSequence", note=_INSIDE)
def concat_from_sequence(site: Site, sequence: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    return (stack if new_axis else concat)(sequence, axis)


@rule("Optional", "OptionalGetElement", note="inside the graph only")
def optional(site: Site, item: Any = None, *, type: Any = None) -> Any:
    return item


@rule("OptionalHasElement", note="inside the graph only")
def has_element(site: Site, item: Any = None) -> Value:
    return site.constant(item is not None)
