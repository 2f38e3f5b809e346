"""Finds the axis of each output that runs over the batch.

Sizes alone cannot tell: with 4 rows in a micro-batch, the mean over the rows of a [4, 4] input also has 4
entries. So the batch is followed from the inputs, and sizes decide only where the trail is lost.
"""

from __future__ import annotations

import math
from enum import Enum
from typing import Callable, NamedTuple, Union

from ipu_kit.graph import ops
from ipu_kit.graph.ir import Graph, Node


class _Along(NamedTuple):
    """The batch lies within `axis`, where one row spans `step` consecutive entries."""

    axis: int
    step: int = 1


class _Trail(Enum):
    ABSENT = "absent"
    LOST = "lost"


_Position = Union[_Along, _Trail]
_Rule = Callable[[Graph, Node, int, _Along, str, int], _Position]


def batch_axes(graph: Graph, rows: int) -> dict[str, int | None]:
    """The batch axis of each output tensor, or None if it has none. It is left out if that is unknown.

    An axis may hold several entries for each row.
    """
    positions: dict[str, _Position] = {port.tensor: _Along(0) for port in graph.inputs}
    # Constants may have had the batch size folded into their shapes, which weights never have.
    positions.update(dict.fromkeys(graph.weights, _Trail.ABSENT))
    for node in graph.nodes:
        for output in filter(None, node.outputs):
            positions[output] = _follow(graph, node, output, positions, rows)

    axes: dict[str, int | None] = {}
    for port in graph.outputs:
        shape, position = graph.types[port.tensor].shape, positions.get(port.tensor, _Trail.LOST)
        if port.tensor == graph.loss or position is _Trail.ABSENT:
            axes[port.tensor] = None
        elif isinstance(position, _Along) and (shape or (1,))[position.axis] == rows * position.step:
            axes[port.tensor] = position.axis
        elif shape[:1] == (rows,):
            axes[port.tensor] = 0
        elif not shape:
            axes[port.tensor] = None
    return axes


def _follow(graph: Graph, node: Node, output: str, positions: dict[str, _Position], rows: int) -> _Position:
    rule = _RULES.get(node.op, _same_place)
    scalars = {name for name in node.inputs if name and not graph.types[name].shape}
    found = [positions[name] for name in node.inputs if name in positions]
    results = {
        rule(graph, node, index, position, output, rows)
        for index, position in enumerate(positions.get(name) for name in node.inputs)
        if isinstance(position, _Along)
        and (node.inputs[index] not in scalars or rule in (_same_place, _reshaped))
    }
    along = [result for result in results if isinstance(result, _Along)]
    if along:
        return min(along)
    if not found or _Trail.LOST in (*found, *results) or node.op in ("Expand", "Tile"):
        return _Trail.LOST
    grown = all(
        graph.types[output].size > graph.types[name].size for name in node.inputs if name in positions
    )
    return _Trail.LOST if grown else _Trail.ABSENT


def _kept(graph: Graph, source: str, position: _Along, output: str, axis: int) -> _Position:
    shape = graph.types[output].shape
    same = (
        axis < len(shape or (1,))
        and (shape or (1,))[axis] == (graph.types[source].shape or (1,))[position.axis]
    )
    return _Along(axis, position.step) if same else _Trail.LOST


def _same_place(graph: Graph, node: Node, index: int, position: _Along, output: str, rows: int) -> _Position:
    """Operators that broadcast, or that keep the rank and the size of the batch axis."""
    source = node.inputs[index]
    added = len(graph.types[output].shape) - len(graph.types[source].shape)
    return _kept(graph, source, position, output, position.axis + added) if added >= 0 else _Trail.LOST


def _reshaped(graph: Graph, node: Node, index: int, position: _Along, output: str, rows: int) -> _Position:
    stride = position.step * math.prod(graph.types[node.inputs[0]].shape[position.axis + 1 :])
    shape = graph.types[output].shape or (1,)  # `squeeze()` makes a scalar of a single row.
    fitting = []
    for axis in range(len(shape)):
        inner = math.prod(shape[axis + 1 :])
        if inner and stride and stride % inner == 0 and shape[axis] % (rows * stride // inner) == 0:
            fitting.append(_Along(axis, stride // inner))
    # A single row fits in several places, and the axis that holds nothing else is the likeliest.
    return min(fitting, key=lambda along: shape[along.axis] != rows * along.step, default=_Trail.LOST)


def _transposed(graph: Graph, node: Node, index: int, position: _Along, output: str, rows: int) -> _Position:
    order = list(node.attrs.get("perm") or reversed(range(len(graph.types[output].shape))))
    return _Along(order.index(position.axis), position.step)


def _reduced(graph: Graph, node: Node, index: int, position: _Along, output: str, rows: int) -> _Position:
    rank = len(graph.types[node.inputs[0]].shape)
    given = [node.attrs.get("axis", 0)] if node.op in ops.ARG_REDUCTIONS else node.attrs.get("axes")
    axes = [axis % rank for axis in given or range(rank)]
    if position.axis in axes:
        return _Trail.ABSENT
    dropped = 0 if node.attrs.get("keepdims", 1) else sum(axis < position.axis for axis in axes)
    return _Along(position.axis - dropped, position.step)


def _multiplied(graph: Graph, node: Node, index: int, position: _Along, output: str, rows: int) -> _Position:
    ranks = [len(graph.types[name].shape) for name in node.inputs[:2]]
    if index < 2 and min(ranks) < 2:
        return _kept(graph, node.inputs[index], position, output, position.axis)
    if index < 2 and node.attrs.get(("transA", "transB")[index]):
        position = _Along(1 - position.axis, position.step)
    if index < 2 and position.axis == ranks[index] - 1 - index:
        return _Trail.ABSENT
    added = len(graph.types[output].shape) - len(graph.types[node.inputs[index]].shape)
    return _Along(position.axis + added, position.step)


def _gathered(graph: Graph, node: Node, index: int, position: _Along, output: str, rows: int) -> _Position:
    data_rank, index_rank = (len(graph.types[name].shape) for name in node.inputs)
    axis = node.attrs.get("axis", 0) % data_rank
    if index == 1:
        return _Along(axis + position.axis, position.step)
    if position.axis == axis:
        return _Trail.LOST
    return _Along(position.axis + (index_rank - 1 if position.axis > axis else 0), position.step)


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(ops.RESHAPES, _reshaped),
    **dict.fromkeys(ops.ARG_REDUCTIONS | ops.REDUCTIONS, _reduced),
    **dict.fromkeys(ops.MATMULS, _multiplied),
    "Gather": _gathered,
    "Transpose": _transposed,
}
