"""Type legalisation: casts around an operator for the element types that its kernel lacks or mishandles."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace

import numpy as np

from ipu_kit import spec
from ipu_kit.graph import ops
from ipu_kit.graph.dtypes import FLOAT32, INT32, INT64, Unsupported, limits
from ipu_kit.graph.ir import Node
from ipu_kit.graph.legalize.rewriting import Form, Survey, again, limits_of, with_same_types
from ipu_kit.graph.lowering.value import Value

_LARGEST_HALF = limits(np.dtype(np.float16))[1]
_WHOLE_IN_FLOAT32 = 2**24


def pick_float32(survey: Survey, node: Node) -> Form | None:
    """For a float16 node whose intermediate values float16 cannot hold."""
    entry, types = limits_of(node), survey.graph.types
    if "half" not in entry or types[node.inputs[0]].dtype != np.float16:
        return None
    if entry["half"] == "gradient":
        needed = any(node.inputs[index] in survey.with_gradient for index in entry["squared_inputs"])
        return _in_float32 if needed and survey.is_differentiated(node) else None
    if entry["half"] == "count":
        counts = node.attrs.get("reduction") == "Mean" and types[node.inputs[1]].size > _LARGEST_HALF
        return _in_float32 if counts else None
    return _in_float32


def _in_float32(node: Node, *inputs: Value) -> Value:
    return again(node, *(x.cast(FLOAT32) if x.is_float else x for x in inputs))[0].cast(inputs[0].dtype)


def pick(survey: Survey, node: Node) -> Form | None:
    if not limits_of(node):
        return None
    graph = survey.graph
    given = [(index, name) for index, name in enumerate(node.inputs) if name]
    if any(_is_dropped(survey, node, index) for index, _ in given):
        return _without_empty_constants
    if all(_takes(node, index, graph.types[name].dtype) for index, name in given):
        return None
    return _integer_product if node.op == "MatMul" else _converted


def _takes(node: Node, index: int, dtype: np.dtype) -> bool:
    return dtype in _dtypes(node.op, index)


@functools.lru_cache(maxsize=None)
def _dtypes(op: str, index: int) -> frozenset[np.dtype]:
    return frozenset(map(np.dtype, spec.input_types(op, index)))


def _is_fixed(node: Node, index: int) -> bool:
    return str(index) in (spec.operator(node.op, node.domain) or {}).get("const_inputs", ())


def _converted(node: Node, *inputs: Value | None) -> list[Value]:
    x = inputs[0]
    assert x is not None
    if x.dtype.kind == "u" and node.op in ("Abs", "Sign"):  # int32 would read the upper half as negative
        return [x if node.op == "Abs" else (x > 0).cast(x.dtype)]
    legal = [each and _in_legal_type(node, index, each) for index, each in enumerate(inputs)]
    # With its data as it was, the outputs keep their types.
    results = with_same_types(node, legal) if legal[0] == x else again(node, *legal)
    return [y.cast(x.emitter.type(name).dtype) if name else y for y, name in zip(results, node.outputs)]


def _in_legal_type(node: Node, index: int, x: Value) -> Value:
    allowed = spec.input_types(node.op, index)
    if _takes(node, index, x.dtype):
        return x
    if _is_fixed(node, index) and x.array is not None:
        return x.constant(x.array, allowed[0])
    if not x.is_float and "int32" in allowed:  # It wraps as the narrower and the unsigned types do.
        return x.cast(INT32)
    message = f"Its input {index} is {x.dtype}, and on an IPU it takes only {' or '.join(allowed)}."
    raise Unsupported(message, f"Cast it to {'float32' if 'float32' in allowed else allowed[0]}.", "dtype")


def _integer_product(node: Node, a: Value, b: Value) -> Value:
    """PopLibs multiplies floats only. These are exact for bytes, in sums of a few hundred terms."""
    left, right = _bytes(a), _bytes(b)
    inner, step = a.shape[-1], _WHOLE_IN_FLOAT32 // 256**2
    terms = [
        (x.slice(-1, start, start + step) @ y.slice(max(b.rank - 2, 0), start, start + step)).cast(INT32)
        * 256 ** (i + j)
        for i, x in enumerate(left)
        for j, y in enumerate(right[: INT32.itemsize - i])
        for start in range(0, inner, step)
    ]
    return functools.reduce(operator.add, terms).cast(a.dtype)


def _bytes(x: Value) -> list[Value]:
    """Digits in base 256 as floats, lowest first. The last has the sign."""
    low, high = _bounds(x)
    count = min(max(math.ceil(int(max(-low, high)).bit_length() / 8), 1), INT32.itemsize)
    rest, digits = x.cast(INT32), []
    for _ in range(count - 1):
        digits.append(rest.graphcore("BitwiseAnd", 255))
        rest = (rest - digits[-1]) / 256
    return [digit.cast(FLOAT32) for digit in (*digits, rest)]


def _bounds(x: Value) -> tuple[float, float]:
    """Follows what quantized operators make: narrow integers, less a zero point."""
    node = x.producer
    low: float
    high: float
    if x.array is not None:
        low, high = int(x.array.min()), int(x.array.max())
    elif node and node.op in ops.VIEWS | {"Cast"} and not x.named(node.inputs[0]).is_float:
        low, high = _bounds(x.named(node.inputs[0]))
    elif node and node.op == "Sub":
        first, second = (_bounds(x.named(name)) for name in node.inputs)
        low, high = first[0] - second[1], first[1] - second[0]
    else:
        return limits(x.dtype)
    fits = limits(x.dtype)[0] <= low and high <= limits(x.dtype)[1]
    return (low, high) if fits else limits(x.dtype)


def _is_dropped(survey: Survey, node: Node, index: int) -> bool:
    """PopART removes a constant that has no elements, and its reader then lacks an input."""
    value = survey.graph.constants.get(node.inputs[index])
    return value is not None and not value.size and not _is_fixed(node, index)


def _without_empty_constants(node: Node, x: Value, *others: Value | None) -> Value:
    emitter, result = x.emitter, x.emitter.type(node.outputs[0])
    if node.op == "MatMul":
        return x.full(result.shape, 0)
    if node.op != "Identity":
        raise Unsupported(
            "It reads a tensor with no elements.", "Leave that step out while the tensor is empty."
        )
    # An empty output is cut from a tensor that has elements. PopART folds no operator whose result is an output.
    axes = [axis for axis, size in enumerate(result.shape) if not size]
    whole = x.constant(np.zeros([size or 1 for size in result.shape]))
    bounds = [x.constant(each, INT64).name for each in ([0] * len(axes), [0] * len(axes), axes)]
    emitter.keep(replace(node, op="Slice", inputs=(whole.name, *bounds)))
    return x.named(node.outputs[0])
