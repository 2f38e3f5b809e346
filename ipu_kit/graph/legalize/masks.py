"""Masks that PopART applies by multiplying. Zero times infinity is NaN there, where torch selects and gets zero.

The forms that select cost more, so they are used where the graph shows that an infinity can arrive.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Callable

import numpy as np

from ipu_kit.graph import folding, ops
from ipu_kit.graph.dtypes import FLOAT32, limits
from ipu_kit.graph.ir import Node, TensorType
from ipu_kit.graph.legalize.rewriting import Form, Survey, again, limits_of
from ipu_kit.graph.lowering.value import Value
from ipu_kit.graph.shapes import Operands

# Where each one's gradient is infinite or undefined.
_POLES: dict[str, Callable[[float], bool]] = {
    **dict.fromkeys(("Log", "Sqrt"), lambda x: x <= 0),
    **dict.fromkeys(("Acos", "Asin", "Atanh"), lambda x: abs(x) >= 1),
    "Acosh": lambda x: x <= 1,
    "Log1p": lambda x: x <= -1,
    "Reciprocal": lambda x: x == 0,
}
_MOVES = (ops.VIEWS - {"Detach"}) | ops.MAYBE_VIEWS | {"Cast", "Dropout", "Gather"}
# Their results are finite for any input that a working model has.
_FINITE = ops.PRODUCTS | ops.NORMS | {"Sigmoid", "Softmax", "Tanh"}


def pick(survey: Survey, node: Node) -> Form | None:
    if not limits_of(node):
        return None
    if node.op == "Nll":
        takes_logs = node.attrs.get("inputIsLogProbability")
        return _finite_nll if takes_logs and _may_be_infinite(survey, node.inputs[0]) else None
    if node.op not in ("Clip", "Max", "Min", "Relu", "Where") or not survey.is_differentiated(node):
        return None
    if node.op == "Where" and _spares_every_softmax_row(survey, node):
        return None
    operands = node.inputs[node.op == "Where" :]
    # A fill that comes from the data may well be zero.
    fills = [survey.uniform(name) or 0.0 for name in operands if name and name not in survey.with_gradient]
    if not any(
        _meets_pole(survey, node.outputs[0], fill) for fill in ([0.0] if node.op == "Relu" else fills)
    ):
        return None
    return functools.partial(_selecting, survey)


def _spares_every_softmax_row(survey: Survey, node: Node) -> bool:
    """Whether a constant mask goes straight into softmaxes, and leaves something in each of their rows."""
    mask, shape = survey.graph.constants.get(node.inputs[0]), survey.graph.types[node.outputs[0]].shape
    readers = survey.consumers[node.outputs[0]]
    if mask is None or not shape or any(reader.op not in ops.SOFTMAXES for reader in readers):
        return False
    kept = mask if node.inputs[1] in survey.with_gradient else ~mask
    on_last_axis = all(reader.attrs.get("axis", 1) % len(shape) == len(shape) - 1 for reader in readers)
    return on_last_axis and bool(np.atleast_1d(kept).any(-1).all())


def _finite_nll(node: Node, logs: Value, labels: Value) -> list[Value]:
    return again(node, logs.equals(-np.inf).where(limits(logs.dtype)[0], logs), labels)


def _may_be_infinite(survey: Survey, name: str) -> bool:
    """Whether a mask, a logarithm or the host's own data gets here without passing a layer."""
    graph, pending, seen = survey.graph, [name], {name}
    while pending:
        name = pending.pop()
        node = survey.producers.get(name)
        if node is None:
            if name not in graph.weights and name not in graph.constants:
                return True
            value = graph.weights[name].value if name in graph.weights else graph.constants[name]
            # The sum of a few finite masks overflows.
            if value is not None and np.abs(value).max(initial=0) > limits(graph.types[name].dtype)[1] / 4:
                return True
        elif node.op in ("Log", "Log1p"):
            return True
        elif node.op not in _FINITE:
            sources = {each for each in node.inputs if each and graph.types[each].is_float} - seen
            seen |= sources
            pending += sources
    return False


def _selecting(survey: Survey, node: Node, *inputs: Value) -> Value:
    """The node as a Where, with x to the power of 1 or 0 for x. PopART masks Pow's gradient by selecting."""

    def guarded(x: Value, mask: Value) -> Value:
        return x.op("Pow", mask.cast(x.dtype)) if x.name in survey.with_gradient else x

    x = inputs[0]
    if node.op == "Where":
        return x.where(guarded(inputs[1], x), guarded(inputs[2], ~x))
    if node.op in ("Max", "Min"):
        x, bound = inputs if x.name in survey.with_gradient else inputs[::-1]
        beyond = x < bound if node.op == "Max" else x > bound
        return beyond.where(bound, guarded(x, ~beyond))
    low, high = (each and each.cast(x.dtype) for each in (*inputs[1:], None, None)[:2])
    low, high = low or x.constant(0 if node.op == "Relu" else -np.inf), high or x.constant(np.inf)
    below, above = x <= low, x >= high
    return below.where(low, above.where(high, guarded(x, ~(below | above))))


def _meets_pole(survey: Survey, name: str, fill: float) -> bool:
    """Constant propagation: follows the value that masked positions hold, for as long as it is known."""
    pending, seen = [(name, fill, False)], set()
    while pending:
        name, value, reduced = pending.pop()
        for node in survey.consumers[name]:
            if math.isnan(value) and node.op not in _MOVES | ops.PRODUCTS:
                return True  # The softmax of a row that is all masked. In attention it is lost anyway.
            if (node, name, str(value)) in seen or not survey.is_differentiated(node):
                continue
            seen.add((node, name, str(value)))
            # A row that is all masked is of use only if the result is finite, as its norm is.
            if _is_pole(survey, node, name, value) and (not reduced or node.op in ("Pow", "Sqrt")):
                return True
            if reduced and value == 0 and node.op == "Div" and _is_count(survey, node.inputs[1]):
                return True  # The mean of a row that is all masked.
            now_reduced = reduced or node.op in ops.REDUCTIONS
            pending += [(node.outputs[0], each, now_reduced) for each in _result(survey, node, name, value)]
    return False


def _is_count(survey: Survey, name: str) -> bool:
    """Whether it is a sum without a gradient, that nothing keeps from being zero."""
    node = survey.producers.get(name)
    if node is None or name in survey.with_gradient:
        return False
    return _is_count(survey, node.inputs[0]) if node.op in _MOVES else node.op == "ReduceSum"


def _is_pole(survey: Survey, node: Node, name: str, value: float) -> bool:
    if node.op == "Div":
        return value == 0 and name == node.inputs[1]
    if node.op == "Pow":
        return value == 0 and name == node.inputs[0] and (survey.uniform(node.inputs[1]) or 0) < 1
    return node.op in _POLES and _POLES[node.op](value)


def _result(survey: Survey, node: Node, name: str, value: float) -> Iterator[float]:
    """What the node makes of `value` in `name`, if that is known."""
    values = [value if each == name else survey.uniform(each) for each in node.inputs]
    if node.op in _MOVES or (value == 0 and node.op in ops.REDUCTIONS):
        yield value
    elif node.op in ops.SOFTMAXES and value == -math.inf:
        yield math.nan
    elif node.op in ops.ELEMENTWISE and None not in values and folding.can_fold(node.op, node.domain):
        scalar = TensorType(FLOAT32, ())
        operands = Operands(
            [scalar] * len(values), [np.asarray(each, FLOAT32) for each in values], node.attrs
        )
        yield folding.fold(node.op, node.domain, operands, [scalar])[0].item()
    elif (value, node.op) in ((0, "Mul"), (0, "Div"), (-math.inf, "Add"), (-math.inf, "Sub")):
        yield from [value] if node.op in ("Add", "Mul") or name == node.inputs[0] else []
