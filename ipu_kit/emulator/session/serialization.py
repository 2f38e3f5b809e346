"""Serialised matmuls: PopART updates such a weight slice by slice, and names its state after the slices."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Iterator, NamedTuple

from ipu_kit.emulator.engine import Graph, Node, TensorType
from ipu_kit.emulator.pipeline.operators import is_removed, permutation
from ipu_kit.emulator.session.variables import Variable

_AXES = {"reducing_dim": -2, "output_channels": -1}  # of the right operand
# PopART follows the gradient to the update through these, and otherwise joins its slices again.
_FOLLOWED = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


class Slices(NamedTuple):
    axis: int  # of the weight
    names: list[str]


def sliced_updates(graph: Graph) -> dict[str, Slices]:
    producers = {name: node for node in graph.nodes for name in node.writes}
    live = [node for node in graph.nodes if not graph.differentiated.isdisjoint(node.writes)]
    gradients = Counter(name for node in live for name in node.reads)
    found: dict[str, Slices] = {}
    numbers: Counter[str] = Counter()
    for node in reversed(live):
        axis = _AXES.get(node.attributes.get("__serialize_matmul_mode", "none"))
        factor = node.attributes.get("__serialize_matmul_factor", 1)
        if node.op != "MatMul" or axis is None or factor == 1:
            continue
        name = node.inputs[1]
        while gradients[name] == 1 and name in producers and _is_followed(graph, producers[name]):
            view = producers[name]
            if view.op == "Transpose":
                axis = permutation(graph, view)[axis] - graph.types[name].rank
            name = view.inputs[0]
        if gradients[name] == 1 and name in graph.trained:
            stem = f"{node.name and node.name + ':MatMulRhsGradOp'}_Slice:0"
            taken = range(numbers[stem], numbers[stem] + factor)
            found[name] = Slices(axis, [f"{stem}/{number}" if number else stem for number in taken])
            numbers[stem] += factor
    return found


def _is_followed(graph: Graph, node: Node) -> bool:
    return node.op in _FOLLOWED or is_removed(graph, node)


def parts_of(name: str, whole: Variable, slices: Slices) -> Iterator[tuple[str, Variable]]:
    """The variables that PopART has in place of one of a sliced weight's state tensors."""
    prefix, shape = name[: -len(whole.owner)], list(whole.type.shape)
    if shape:
        shape[slices.axis] //= len(slices.names)
    for index, suffix in enumerate(slices.names):
        window: tuple = (...,)
        if shape:
            size = shape[slices.axis]
            window += (slice(index * size, (index + 1) * size), *[slice(None)] * (-1 - slices.axis))
        part = TensorType(whole.type.dtype, tuple(shape))
        variable = dataclasses.replace(whole, type=part, value=whole.value[window])
        variable.part_of = name, whole, window
        yield prefix + suffix, variable
