"""Evaluates PopART's operators on constants, with NumPy. PopART's own folding covers too few of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from ipu_kit.graph.dtypes import Unsupported, narrow
from ipu_kit.graph.ir import TensorType
from ipu_kit.graph.shapes import Operands, slice_ranges


def can_fold(op: str, domain: str) -> bool:
    return op in (_GRAPHCORE_FOLDS if domain else _ONNX_FOLDS)


def fold(op: str, domain: str, operands: Operands, types: Sequence[TensorType]) -> list[np.ndarray]:
    """The outputs, which have the given types, except that 64-bit values stay 64-bit."""
    with np.errstate(all="ignore"):
        results = (_GRAPHCORE_FOLDS if domain else _ONNX_FOLDS)[op](operands, types[0])
        arrays = [np.asarray(result) for result in (results if isinstance(results, list) else [results])]
        wide = any(value is not None and value.dtype.itemsize == 8 for value in operands.values)
        return [
            array.astype(
                array.dtype if wide and narrow(array.dtype) == type_.dtype else type_.dtype, copy=False
            ).reshape(type_.shape)
            for array, type_ in zip(arrays, types)
        ]


_Fold = Callable[[Any, TensorType], Any]  # takes Operands whose values are all there


def _apply(function: Callable[..., Any]) -> _Fold:
    return lambda x, _: function(*x.values)


def _chain(function: Callable[..., Any]) -> _Fold:
    return lambda x, _: functools.reduce(function, x.values)


def _reduce(function: Callable[..., Any]) -> _Fold:
    return lambda x, _: function(x.values[0], axis=tuple(x.attrs.get("axes", ())) or None)


def _divide(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    # ONNX rounds an integer quotient towards zero.
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    return np.power(base, exponent.astype(np.float64) if (exponent < 0).any() else exponent)


def _gather(x: Any, _: TensorType) -> np.ndarray:
    try:
        return np.take(x.values[0], x.values[1], x.attrs.get("axis", 0))
    except IndexError:
        raise Unsupported(f"An index lies outside shape {list(x[0].shape)}.") from None


def _slice(x: Any, _: TensorType) -> np.ndarray:
    index = [slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in slice_ranges(x)]
    return x.values[0][tuple(index)]


def _pad(x: Any, _: TensorType) -> np.ndarray:
    widths, mode = np.reshape(x.ints(1), (2, -1)).T, x.attrs.get("mode", "constant")
    fill = {"constant_values": x.values[2]} if len(x.values) > 2 and mode == "constant" else {}
    return np.pad(x.values[0], widths, mode, **fill)


def _cumsum(x: Any, _: TensorType) -> np.ndarray:
    axis = x.ints(1)[0]
    order = functools.partial(np.flip, axis=axis) if x.attrs.get("reverse") else np.asarray
    sums = order(np.cumsum(order(x.values[0]), axis))
    return sums - x.values[0] if x.attrs.get("exclusive") else sums


def _top_k(x: Any, type_: TensorType) -> list[np.ndarray]:
    data, axis = x.values[0], x.attrs.get("axis", -1)
    keys = -data.astype(np.float64) if x.attrs.get("largest", 1) else data
    order = np.take(np.argsort(keys, axis, kind="stable"), np.arange(type_.shape[axis]), axis)
    return [np.take_along_axis(data, order, axis), order]


def _scatter(x: Any, _: TensorType) -> np.ndarray:
    data, indices, updates = x.values
    index = list(np.indices(indices.shape, sparse=True))
    index[x.attrs.get("axis", 0)] = indices
    result = data.astype(np.result_type(data, updates))
    result[tuple(index)] = updates
    return result


_ONNX_FOLDS: dict[str, _Fold] = {
    **{op: _apply(getattr(np, op.lower())) for op in ("Abs", "Ceil", "Cos", "Cosh", "Exp", "Floor", "Log")},
    **{op: _apply(getattr(np, op.lower())) for op in ("Round", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh")},
    **{op: _apply(getattr(np, op.lower())) for op in ("Add", "Equal", "Greater", "Less", "MatMul", "Where")},
    **{op: _apply(getattr(np, f"arc{op[1:]}")) for op in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh")},
    **{op: _apply(getattr(np, f"logical_{op.lower()}")) for op in ("And", "Not", "Or")},
    **{f"Reduce{op}": _reduce(getattr(np, op.lower())) for op in ("Max", "Mean", "Min", "Prod", "Sum")},
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), lambda x, _: x.values[0]),
    "ArgMax": lambda x, _: np.argmax(x.values[0], x.attrs.get("axis", 0)),
    "ArgMin": lambda x, _: np.argmin(x.values[0], x.attrs.get("axis", 0)),
    "Cast": lambda x, type_: x.values[0].astype(type_.dtype),
    "Clip": _apply(
        lambda x, low=None, high=None: x if low is None and high is None else np.clip(x, low, high)
    ),
    "Concat": lambda x, _: np.concatenate(x.values, x.attrs["axis"]),
    "CumSum": _cumsum,
    "Div": _apply(_divide),
    "Erf": _apply(np.vectorize(math.erf, otypes=[np.float64])),
    "Expand": lambda x, type_: np.broadcast_to(x.values[0], type_.shape),
    "Gather": _gather,
    "IsNaN": _apply(np.isnan),
    "Max": _chain(np.maximum),
    "Min": _chain(np.minimum),
    "Mod": lambda x, _: (np.fmod if x.attrs.get("fmod") else np.mod)(*x.values),
    "Mul": _apply(np.multiply),
    "Neg": _apply(np.negative),
    "Pad": _pad,
    "Pow": _apply(_power),
    "Reciprocal": _apply(np.reciprocal),
    "Relu": _apply(lambda x: np.maximum(x, 0)),
    "ScatterElements": _scatter,
    "Sigmoid": _apply(lambda x: 1 / (1 + np.exp(-x))),
    "Slice": _slice,
    "Sub": _apply(np.subtract),
    "Sum": _chain(np.add),
    "Tile": _apply(np.tile),
    "TopK": _top_k,
    "Transpose": lambda x, _: np.transpose(x.values[0], x.attrs.get("perm")),
}

_GRAPHCORE_FOLDS: dict[str, _Fold] = {
    **{f"Bitwise{op}": _apply(getattr(np, f"bitwise_{op.lower()}")) for op in ("And", "Not", "Or", "Xor")},
    "Detach": _apply(np.asarray),
    "Expm1": _apply(np.expm1),
    "Fmod": _apply(np.fmod),
    "Log1p": _apply(np.log1p),
    "NearbyInt": _apply(np.round),
    "Reverse": lambda x, _: np.flip(x.values[0], tuple(x.attrs["dimensions"])),
    "Subsample": lambda x, _: x.values[0][tuple(slice(None, None, step) for step in x.attrs["strides"])],
    "Scale": lambda x, _: x.values[0] * x.attrs.get("scale", 1.0),
}
