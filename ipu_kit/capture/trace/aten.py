"""The table from ATen operators, as torch's dispatcher sees them, to ONNX nodes. Every call ends in these.

An entry takes the operator's real result and then its arguments, and may read their shapes and dtypes. It returns
an OnnxOp, or an argument that is the result, or one of these for each result, or NotImplemented. An in-place
operator shares the entry of its namesake. A formula in other torch functions belongs in `rewrites`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from ipu_kit.capture.rewrites.table import OnnxOp, Rewrite
from ipu_kit.capture.trace.bindings import view_positions
from ipu_kit.capture.trace.tape import tensor_type
from ipu_kit.graph.dtypes import to_code
from ipu_kit.spec import GRAPHCORE_DOMAIN

ATEN: dict[str, Callable[..., Any]] = {}


def aten(*names: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        ATEN.update(dict.fromkeys(names, function))
        return function

    return register


def op(name: str, /, *inputs: Any, **attrs: Any) -> OnnxOp:
    return OnnxOp(name, inputs, attrs)


def cast(x: Any, dtype: torch.dtype) -> Any:
    """A tensor, an OnnxOp or a number in `dtype`."""
    if isinstance(x, (bool, int, float)):
        return torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None).to(dtype)
    if isinstance(x, Tensor) and x.dtype == dtype:
        return x
    code = TensorProto.BFLOAT16 if dtype == torch.bfloat16 else to_code(tensor_type(dtype, ()).dtype)
    return op("Cast", x, to=code)


def reshape(x: Any, shape: Sequence[int]) -> Any:
    if isinstance(x, Tensor) and x.shape == tuple(shape):
        return x
    return OnnxOp("Reshape", [x, list(shape)], {"allowzero": 1} if 0 in shape else {})


def _narrow(x: Any, dim: int, start: int, stop: int, step: int = 1) -> OnnxOp:
    return op("Slice", x, [start], [stop], [dim], [step])


# Copies and views


@aten("alias", "clone", "lift_fresh", "_to_copy", "_conj_physical", "_conj")
def _copy(out: Tensor, x: Tensor, **_: Any) -> Any:
    is_rounded = out.dtype == torch.bfloat16 and x.dtype != out.dtype
    return NotImplemented if is_rounded else cast(x, out.dtype)


@aten("detach")
def _detach(out: Tensor, x: Tensor) -> Any:
    return op(f"{GRAPHCORE_DOMAIN}::Detach", x) if x.requires_grad and not out.requires_grad else x


@aten("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def _view(out: Tensor, x: Tensor, *_: Any) -> Any:
    return reshape(x, out.shape) if out.dtype == x.dtype else NotImplemented


@aten("expand")
def _expand(out: Tensor, x: Any, *_: Any, **__: Any) -> OnnxOp:
    return op("Expand", cast(x, out.dtype), list(out.shape))


@aten("transpose", "t")
def _transpose(out: Tensor, x: Tensor, dim0: int = 0, dim1: int = -1) -> Any:
    if x.dim() < 2:
        return x
    order = list(range(x.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return op("Transpose", x, perm=order)


@aten("slice")
def _slice(out: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    taken = range(x.shape[dim])[start:end:step]
    return x if out.shape == x.shape else _narrow(x, dim, taken.start, taken.stop, step)


@aten("select")
def _select(out: Tensor, x: Tensor, dim: int, index: int) -> OnnxOp:
    return op("Gather", x, np.array(index, np.int64), axis=dim)


@aten("unbind")
def _unbind(outs: Sequence[Tensor], x: Tensor, dim: int = 0) -> list[OnnxOp]:
    return [_select(out, x, dim, index) for index, out in enumerate(outs)]


@aten("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(outs: Sequence[Tensor], x: Tensor, _: Any, dim: int = 0) -> list[OnnxOp]:
    sizes = [out.shape[dim] for out in outs]
    return [_narrow(x, dim, stop - size, stop) for size, stop in zip(sizes, accumulate(sizes))]


@aten("as_strided")
def _as_strided(out: Tensor, x: Tensor, *_: Any) -> Any:
    positions = view_positions(out, x)
    return NotImplemented if (positions < 0).any() else op("Gather", reshape(x, [x.numel()]), positions)


@aten("cat")
def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> OnnxOp:
    # torch skips a part of shape [0], whatever the rank of the others.
    return op("Concat", *(cast(x, out.dtype) for x in parts if x.dim() == out.dim()), axis=dim)


@aten("stack")
def _stack(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> OnnxOp:
    return op("Concat", *(op("Unsqueeze", cast(x, out.dtype), [dim]) for x in parts), axis=dim)


@aten("repeat")
def _repeat(out: Tensor, x: Tensor, counts: Sequence[int]) -> OnnxOp:
    return op("Tile", reshape(x, [1] * (len(counts) - x.dim()) + list(x.shape)), list(counts))


@aten("flip")
def _flip(out: Tensor, x: Tensor, dims: Sequence[int]) -> Any:
    if not dims or not x.dim():
        return x
    return op("Slice", x, [-1] * len(dims), [-x.shape[dim] - 1 for dim in dims], list(dims), [-1] * len(dims))


@aten("constant_pad_nd")
def _pad(out: Tensor, x: Tensor, pad: Sequence[int], value: float = 0) -> OnnxOp:
    widths = [*pad, *[0] * (2 * x.dim() - len(pad))]
    return op("Pad", x, [*widths[-2::-2], *widths[::-2]], cast(value, x.dtype), mode="constant")


ATEN.update(
    copy=lambda out, x, source, non_blocking=False: _expand(out, source),
    zero=lambda out, x: _expand(out, 0),
    gather=lambda out, x, dim, index, sparse_grad=False: op("GatherElements", x, index, axis=dim),
    tril=lambda out, x, diagonal=0: op("Trilu", x, cast(diagonal, torch.int64), upper=0),
    triu=lambda out, x, diagonal=0: op("Trilu", x, cast(diagonal, torch.int64), upper=1),
)


# Element by element


def _promoting(name: str, out: Tensor, *operands: Any) -> OnnxOp:
    return op(name, *(cast(x, out.dtype) for x in operands))


def _comparison(name: str, out: Tensor, a: Any, b: Any) -> OnnxOp:
    dtype = torch.result_type(a, b)
    return op(name, cast(a, dtype), cast(b, dtype))


def _logical(name: str, out: Tensor, a: Tensor, b: Tensor) -> OnnxOp:
    return op(name, cast(a, torch.bool), cast(b, torch.bool))


_SAME_NAME = (
    "Abs Acos Asin Atan Ceil Cos Erf Exp Floor Log Mish Mul Neg Reciprocal Relu Round Sigmoid Sign Sin"
)
_PROMOTING = {
    **{name.lower(): name for name in f"{_SAME_NAME} Sqrt Tan Tanh HardSwish".split()},
    "maximum": "Max",
    "minimum": "Min",
    "remainder": "Mod",
    "silu": "Swish",
    "_prelu_kernel": "PRelu",
}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
ATEN.update({name: partial(_promoting, onnx) for name, onnx in _PROMOTING.items()})
ATEN.update({name: partial(_comparison, onnx) for name, onnx in _COMPARISONS.items()})
ATEN.update({f"logical_{name.lower()}": partial(_logical, name) for name in ("And", "Or", "Xor")})


def _scaled(name: str, out: Tensor, a: Any, b: Any, alpha: float = 1) -> OnnxOp:
    scaled = cast(b, out.dtype) if alpha == 1 else _promoting("Mul", out, b, alpha)
    return op(name, cast(a, out.dtype), scaled)


@aten("div")
def _div(out: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> OnnxOp:
    a, b = cast(a, out.dtype), cast(b, out.dtype)
    if not out.is_floating_point():  # ONNX rounds an integer quotient towards zero
        return op("Div", op("Sub", a, op("Mod", a, b)) if rounding_mode == "floor" else a, b)
    quotient = op("Div", a, b)
    if rounding_mode == "trunc":
        is_negative = op("Less", quotient, cast(0, out.dtype))
        return op("Where", is_negative, op("Ceil", quotient), op("Floor", quotient))
    return op("Floor", quotient) if rounding_mode else quotient


@aten("pow")
def _pow(out: Tensor, base: Any, exponent: Any) -> OnnxOp:
    if out.is_floating_point():
        return _promoting("Pow", out, base, exponent)
    power = op("Pow", cast(base, torch.float32), cast(exponent, torch.float32))
    return cast(op("Round", power), out.dtype)


@aten("clamp")
def _clamp(out: Tensor, x: Tensor, min: Any = None, max: Any = None) -> Any:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        return NotImplemented
    return op("Clip", *(None if item is None else cast(item, out.dtype) for item in (x, min, max)))


@aten("elu")
def _elu(out: Tensor, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if input_scale != 1:
        return NotImplemented
    return op("Elu", x, alpha=float(alpha)) if scale == 1 else op("Selu", x, alpha=alpha, gamma=scale)


ATEN.update(
    add=partial(_scaled, "Add"),
    sub=partial(_scaled, "Sub"),
    rsub=lambda out, a, b, alpha=1: _scaled("Sub", out, b, a, alpha),
    fmod=lambda out, a, b: op("Mod", cast(a, out.dtype), cast(b, out.dtype), fmod=1),
    rsqrt=lambda out, x: op("Div", cast(1, out.dtype), _promoting("Sqrt", out, x)),
    ne=lambda out, a, b: op("Not", _comparison("Equal", out, a, b)),
    isnan=lambda out, x: op("IsNaN", x),
    isinf=lambda out, x: op("IsInf", x),
    where=lambda out, condition, a, b: op("Where", condition, cast(a, out.dtype), cast(b, out.dtype)),
    hardtanh=lambda out, x, min_val=-1, max_val=1: _clamp(out, x, min_val, max_val),
    hardsigmoid=lambda out, x: op("HardSigmoid", x, alpha=1 / 6),
    celu=lambda out, x, alpha=1: op("Celu", x, alpha=float(alpha)),
    leaky_relu=lambda out, x, slope=0.01: op("LeakyRelu", x, alpha=float(slope)),
)


# Along axes


def _reduction(name: str, out: Tensor, x: Any, dim: Any = None, keepdim: bool = False, **_: Any) -> OnnxOp:
    axes = [dim] if isinstance(dim, int) else list(dim or ())
    return op(name, cast(x, out.dtype), axes or None, keepdims=int(keepdim))


def _position(name: str, out: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False) -> OnnxOp:
    if dim is None or not x.dim():
        return reshape(op(name, reshape(x, [x.numel()]), axis=0, keepdims=0), out.shape)
    return op(name, x, axis=dim, keepdims=int(keepdim))


def _extreme(name: str, out: Any, x: Tensor, *along: Any) -> Any:
    if isinstance(out, Tensor):
        return _reduction(f"Reduce{name}", out, x)
    return _reduction(f"Reduce{name}", out[0], x, *along), _position(f"Arg{name}", out[1], x, *along)


def _any(truths: Any, dim: Any = None, keepdim: bool = False) -> OnnxOp:
    count = _reduction("ReduceSum", torch.empty(0, dtype=torch.int32), truths, dim, keepdim)
    return op("Greater", count, cast(0, torch.int32))


@aten("topk")
def _topk(outs: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    node = OnnxOp("TopK", [x, [k]], {"axis": dim, "largest": int(largest), "sorted": int(sorted)}, outputs=2)
    return node, node.output(1)


@aten("cumsum")
def _cumsum(out: Tensor, x: Tensor, dim: int, dtype: Any = None) -> Any:
    terms = cast(x, out.dtype)
    return op("CumSum", terms, cast(dim, torch.int32)) if x.dim() else terms


_REDUCTIONS = {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "amin": "Min"}
ATEN.update({name: partial(_reduction, f"Reduce{onnx}") for name, onnx in _REDUCTIONS.items()})
ATEN.update(
    logsumexp=partial(_reduction, "ReduceLogSumExp"),
    argmax=partial(_position, "ArgMax"),
    argmin=partial(_position, "ArgMin"),
    max=partial(_extreme, "Max"),
    min=partial(_extreme, "Min"),
    any=lambda out, x, *along: _any(cast(x, torch.bool), *along),
    all=lambda out, x, *along: op("Not", _any(op("Not", cast(x, torch.bool)), *along)),
    _softmax=lambda out, x, dim, half_to_float: op("Softmax", x, axis=dim),
    _log_softmax=lambda out, x, dim, half_to_float: op("LogSoftmax", x, axis=dim),
)


# Products and layers


@aten("addmm")
def _addmm(out: Tensor, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if not (alpha and beta and a.numel()):
        return NotImplemented
    return op("Gemm", a, b, bias, alpha=float(alpha), beta=float(beta))


@aten("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(out: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> OnnxOp:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return op(
        "GridSample", x, grid, mode=modes[mode], padding_mode=paddings[padding], align_corners=int(aligned)
    )


@aten("native_dropout")
def _dropout(outs: Any, x: Tensor, p: float, train: bool | None) -> Any:
    node = OnnxOp("Dropout", [x, cast(p, torch.float32), torch.tensor(train is not False)], outputs=2)
    return node, node.output(1)


def _scale_and_zero(quantized: Tensor) -> tuple[Tensor, Tensor]:
    zero = torch.tensor(quantized.q_zero_point(), dtype=quantized.int_repr().dtype)
    return torch.tensor(quantized.q_scale(), dtype=torch.float32), zero


ATEN.update(dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), partial(_promoting, "MatMul")))
ATEN.update(
    _linalg_det=lambda outs, x: op("Det", x),
    quantize_per_tensor=lambda out, x, *_: op("QuantizeLinear", x, *_scale_and_zero(out)),
    dequantize=lambda out, x: op("DequantizeLinear", x, *_scale_and_zero(x)),
)
