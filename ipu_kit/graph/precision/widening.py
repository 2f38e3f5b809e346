"""Finds the operators that must run in fp32 inside an fp16 graph, from what their numbers mean.

A few operators start it: guards, integer arithmetic, coordinates, squares and long sums. The width spreads
backwards to what they need exactly, and forwards until a matmul or a bounded function ends it.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ipu_kit.graph import ops
from ipu_kit.graph.ir import Node
from ipu_kit.graph.precision.values import (
    EXACT_COUNT,
    HALF,
    LARGEST_HALF,
    MOVES,
    SMALLEST_NORMAL_HALF,
    STANDS_FOR_INFINITY,
    Values,
)

# Large enough to vanish under a softmax, and small enough that the sum of two masks is finite.
HALF_MASK = 30_000.0
BOUNDS = frozenset({"Clip", "Greater", "Less", "Max", "Min"})
_NEAR_ONE = 2.0**-9  # four steps of fp16 below 1
_AFFINE_TERMS = 4

_ROUNDINGS = frozenset({"Ceil", "Floor", "Fmod", "Mod", "NearbyInt", "Remainder", "Round"})
_PERIODIC = frozenset({"Cos", "Sin", "Tan"})
_HAVE_POLES = frozenset({"Acos", "Acosh", "Asin", "Atanh", "Log", "Log1p"})
_OUTGROW = frozenset({"Exp", "Expm1", "Pow", "ReduceL2", "ReduceProd", "ReduceSumSquare"})
_BOUNDED = ops.NORMS | {"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sign", "Sin", "Softmax", "Softsign", "Tanh"}
# What comes before one of these needs only fp16's relative precision.
_END_OF_EXACTNESS = (_BOUNDED - ops.NORMS) | {"Abs", "Gelu", "GeluErf", "ReduceSumSquare", "Relu", "Swish"}
_ARITHMETIC = MOVES | ops.ELEMENTWISE | ops.REDUCTIONS | ops.SOFTMAXES | ops.GATHERS | {"CumSum"}
_APPLY_MASKS = frozenset({"Add", "Min", "Sub", "Where"})
_CARRY_MASKS = MOVES | _APPLY_MASKS | {"Div", "Gather", "Max", "Mul", "Neg"}
_READ_MASKS = (
    ops.SOFTMAXES | ops.ARG_REDUCTIONS | ops.SORTS | {"Exp", "MaxPool", "ReduceMax", "ReduceMin", "Sigmoid"}
)


def needing_fp32(values: Values, given: Iterable[Node]) -> set[Node]:
    """`given` are known to need it already."""
    graph = values.graph
    starts = {*given, *_with_exact_operands(values), *_reading_unknown_masks(values)}
    nodes: set[Node] = set()
    wide: set[str] = set()  # tensors that fp16 might spoil
    saturated: set[str] = set()  # tensors that hold a mask
    for node in graph.nodes:
        operands = values.operands[node]
        if _is_narrowing(values, node):
            continue
        if node in values.masks:
            operands = [name for name in operands if not _is_mask_source(values, node, name)]
        inherits = not wide.isdisjoint(operands) and (
            node.op in ops.CLASSIFIED and node.op not in ops.PRODUCTS
        )
        if (
            inherits
            or node in starts
            or _outgrows_its_terms(values, node)
            or _computes_with_integers(values, node, operands)
            or _has_large_constant(values, node, saturated)
        ):
            nodes.add(node)
            wide.update(() if node.op in _BOUNDED else node.outputs)
        elif node.op == "ReduceMean":  # PopART keeps the sum and the count in the operator's own type.
            nodes.add(node)
        elif node in values.masks or (node.op != "Softmax" and not saturated.isdisjoint(operands)):
            saturated.update(name for name in node.outputs if name and graph.types[name].is_float)
    return nodes


def _is_narrowing(values: Values, node: Node) -> bool:
    """The model's own `half()`."""
    return (
        node.op == "Cast"
        and bool(values.operands[node])
        and values.graph.types[node.outputs[0]].dtype == HALF
    )


def _is_mask_source(values: Values, node: Node, name: str) -> bool:
    return name in values.sizes or (name in values.bounds if node.op == "Mul" else values.is_flag(name))


def _is_square(values: Values, node: Node) -> bool:
    if node.op == "Pow":
        return (values.scalar(node.inputs[1]) or 0) > 1
    return node.op == "Mul" and len(set(node.inputs)) == 1


def _outgrows_its_terms(values: Values, node: Node) -> bool:
    """Powers, and sums on the way to a mean or a loss, overflow long before the result that they are for."""
    if not values.operands[node]:
        return False
    if node.op in _OUTGROW or _is_square(values, node):
        return True
    if node.op not in ("ReduceMean", "ReduceSum"):
        return node.op in ops.LOSSES and node.attrs.get("reduction") == "Sum"
    (total,) = node.outputs
    is_divided = node.op == "ReduceSum" and any(reader.op == "Div" for reader in values.consumers[total])
    return is_divided or values.graph.types[total].size == 1


def _computes_with_integers(values: Values, node: Node, operands: list[str]) -> bool:
    """With whole numbers that may lie beyond those that fp16 holds."""
    graph = values.graph
    results = [name for name in node.outputs if name and graph.types[name].is_float]
    for name in (*operands, *results):
        if values.bounds.get(name, 0) <= EXACT_COUNT:
            continue
        value = graph.constants.get(name)
        if value is None or (values.sizes[name] <= LARGEST_HALF and (value.astype(HALF) != value).any()):
            return True
    return False


def _has_large_constant(values: Values, node: Node, saturated: set[str]) -> bool:
    """One that fp16 cannot hold, and for which no smaller one would do."""
    operands = values.operands[node]
    size = max((values.sizes.get(name, 0.0) for name in operands), default=0.0)
    size = abs(node.attrs.get("scale", 1.0)) if node.op == "Scale" else size
    is_infinity = size >= STANDS_FOR_INFINITY or size == LARGEST_HALF
    if node in values.masks or (node.op == "Equal" and not saturated.isdisjoint(operands)):
        return size > HALF_MASK and not is_infinity
    return size > LARGEST_HALF and not (is_infinity and node.op in BOUNDS)


def is_saturated_test(values: Values, node: Node) -> bool:
    """Whether an Equal reads a mask, and so must compare with the value that the mask takes in fp16."""
    earlier = set(values.operands[node]) if node.op == "Equal" else set()
    for source in reversed(values.graph.nodes) if earlier else ():
        if not earlier.isdisjoint(source.outputs):
            if source in values.masks:
                return True
            earlier.update(values.operands[source] if source.op in _CARRY_MASKS else ())
    return False


def _is_guard(values: Values, node: Node) -> bool:
    """An epsilon, or a number just beside 1, which keeps a result away from a pole."""
    if node.op == "Scale":
        return 0 < abs(node.attrs.get("scale", 1.0)) < SMALLEST_NORMAL_HALF
    numbers = filter(None, map(values.scalar, values.operands[node]))
    return not values.tiny.isdisjoint(values.operands[node]) or any(
        0 < abs(abs(number) - 1) < _NEAR_ONE for number in numbers
    )


def _makes_index(values: Values, node: Node) -> bool:
    if node.op == "Cast":
        return values.graph.types[node.outputs[0]].dtype.kind in "iu"
    source = values.producers.get(node.inputs[0]) if node.op in _ROUNDINGS else None
    if source and source.op == "Mul" and values.bounds.get(source.inputs[0], np.inf) <= EXACT_COUNT:
        # Small whole numbers times a power of two are exact in fp16. That is how int4 weights are unpacked.
        return np.frexp(values.scalar(source.inputs[1]) or 0)[0] != 0.5
    return node.op in _ROUNDINGS


def _with_exact_operands(values: Values) -> set[Node]:
    """Operators that magnify the rounding of their operands, with the arithmetic that makes those.

    Near 1,000, fp16's steps are half a pixel or half a radian, and from 8 on it takes a sigmoid for 1.
    """
    nodes: set[Node] = set()
    exact: set[str] = set()
    for node in reversed(values.graph.nodes):
        operands = values.operands[node]
        if _is_narrowing(values, node):
            continue
        magnifies = node.op in _PERIODIC or node.op in _HAVE_POLES or _makes_index(values, node)
        if operands and (magnifies or _is_guard(values, node)):
            nodes.add(node)
            exact.update(operands if node.op in _ARITHMETIC else ())
        elif not exact.isdisjoint(node.outputs) and (node.op in _ARITHMETIC or _is_affine(values, node)):
            nodes.add(node)
            exact.update(() if node.op in _END_OF_EXACTNESS or _is_square(values, node) else operands)
    return nodes


def _is_affine(values: Values, node: Node) -> bool:
    """An outer product, or a transform of coordinates."""
    return node.op == "MatMul" and values.graph.types[node.inputs[0]].shape[-1] <= _AFFINE_TERMS


def _reading_unknown_masks(values: Values) -> set[Node]:
    """Those that take a float input or a buffer, of any size, to where it is applied as a mask or is clamped."""
    graph = values.graph
    large = {
        name
        for entry in graph.state.values()
        if not entry.is_parameter and entry.value is not None and entry.value.dtype.kind == "f"
        if entry.value.min(initial=0) < -HALF_MASK
        for name in entry.layout.tensors
    }
    raw = large | {port.tensor for port in graph.inputs if graph.types[port.tensor].is_float}
    for node in graph.nodes:
        if node.op in _CARRY_MASKS and not raw.isdisjoint(values.operands[node]):
            raw.update(node.outputs)

    nodes: set[Node] = set()
    masked: set[str] = set()  # on their way to a softmax or a maximum
    wanted: set[str] = set()
    for node in reversed(graph.nodes):
        operands = values.operands[node]
        is_masked = not masked.isdisjoint(node.outputs)
        if node.op in _READ_MASKS or (is_masked and node.op in _CARRY_MASKS):
            masked.update(operands)
        applies = (is_masked and node.op in _APPLY_MASKS) or node.op in BOUNDS or node.op == "Equal"
        if (applies or not wanted.isdisjoint(node.outputs)) and not raw.isdisjoint(operands):
            nodes.add(node)
            wanted.update(raw.intersection(operands))
    return nodes
