"""Operators that map each element of one tensor."""

from __future__ import annotations

import math
from functools import partial
from typing import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op, onnx_op
from ipu_kit.emulator.engine.ops.derivatives import stored, with_backward
from ipu_kit.emulator.engine.protos import read_dtype
from ipu_kit.emulator.engine.storage_types import storage_dtype

Map = Callable[[Tensor], Tensor]


def _gelu(x: Tensor) -> Tensor:
    """In old releases of torch, the backward pass reads past a gradient whose layout differs from the input's."""
    y = functional.gelu(x.contiguous())
    if y.requires_grad:
        y.register_hook(Tensor.contiguous)
    return y


def _round_away_from_zero(x: Tensor) -> Tensor:
    """Poplar's rounding. ONNX asks for ties to even, which PopART offers as NearbyInt."""
    whole = x.trunc()
    return torch.where((x - whole).abs() == 0.5, whole + x.sign(), x.round())


_FLOAT_MAPS: dict[str, Map] = {
    "Asin": torch.asin,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Gelu": partial(functional.gelu, approximate="tanh"),
    "GeluErf": _gelu if torch.__version__ < "2.2" else functional.gelu,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "NearbyInt": torch.round,
    "Round": _round_away_from_zero,
    "Sigmoid": torch.sigmoid,
    "Sin": torch.sin,
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Swish": functional.silu,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
}

# PopART builds these from other functions, and stores each step in the input's type. Each has its derivative.
_FORMULAS: dict[str, tuple[Callable[[Tensor, Map], Tensor], Callable[[Tensor, Map], Tensor]]] = {
    "Acos": (lambda x, s: math.pi / 2 - s(x.asin()), lambda x, s: -(1 - x * x).rsqrt()),
    "Acosh": (lambda x, s: s(x + (s(x * x) - 1).sqrt()).log(), lambda x, s: (s(x * x) - 1).rsqrt()),
    "Asinh": (lambda x, s: (x + s(s(x * x + 1).sqrt())).log(), lambda x, s: s(x * x + 1).rsqrt()),
    "Atan": (lambda x, s: s(x / s(x * x + 1).sqrt()).asin(), lambda x, s: 1 / s(x * x + 1)),
    "Atanh": (lambda x, s: s(s(1 + x) / s(1 - x)).log() / 2, lambda x, s: 1 / (1 - x * x)),
    "Reciprocal": (lambda x, s: 1 / x, lambda x, s: -s(1 / s(x * x))),
    "Sinh": (lambda x, s: (s(x.exp()) - s(1 / s(x.exp()))) / 2, lambda x, s: x.cosh()),
    "Softplus": (lambda x, s: x.relu() + s(1 + (-x.abs()).exp()).log(), lambda x, s: x.sigmoid()),
}

# These take integers too, and never leave the values that their input's type can hold.
_EXACT_MAPS: dict[str, Map] = {
    "Abs": torch.abs,
    "Ceil": torch.ceil,
    "Floor": torch.floor,
    "Relu": torch.relu,
    "Sign": torch.sign,
}

MAPS = {**_FLOAT_MAPS, **_EXACT_MAPS}

_TESTS: dict[str, Map] = {"IsInf": torch.isinf, "IsNaN": torch.isnan, "Not": torch.logical_not}


def _mapping(call: Call, run: Map, *, exact: bool = False) -> Kernel:
    return Kernel(run, [call.input()], Stacking.FIRST, exact=exact)


def _float_mapping(call: Call, run: Map) -> Kernel:
    kernel = _mapping(call, run)
    if not call.input().is_float:
        kernel.device_refusal = f"it takes floating point input, not {call.input()}"
    return kernel


@onnx_op(*_FLOAT_MAPS)
@graphcore_op(*_FLOAT_MAPS)
def float_map(call: Call) -> Kernel:
    return _float_mapping(call, _FLOAT_MAPS[call.node.op])


@onnx_op(*_FORMULAS)
def formula(call: Call) -> Kernel:
    (value, slope), store = _FORMULAS[call.node.op], stored(call)
    return _float_mapping(
        call, with_backward(call, lambda x: value(x, store), lambda g, y, x: g * slope(x, store))
    )


def _step(x: Tensor) -> Tensor:
    """The mask in PopART's piecewise gradients. It is a half at zero."""
    return (1 + x.sign()) / 2


@onnx_op(*_EXACT_MAPS)
def exact_map(call: Call) -> Kernel:
    run = _EXACT_MAPS[call.node.op]
    if call.node.op == "Relu":  # Where torch selects, PopART multiplies, so an infinite gradient gives NaN.
        run = with_backward(call, run, lambda g, y, x: y.sign().mul_(g))
    return _mapping(call, run, exact=True)


@onnx_op(*_TESTS)
def element_test(call: Call) -> Kernel:
    return Kernel(_TESTS[call.node.op], [call.input().with_dtype(bool)], Stacking.FIRST)


@onnx_op("Neg")
def negate(call: Call) -> Kernel:
    return _mapping(call, torch.neg, exact=call.input().is_float)


@graphcore_op("BitwiseNot")
def bitwise_not(call: Call) -> Kernel:
    call.index_input(0)
    return _mapping(call, torch.bitwise_not)


@onnx_op("Identity")
@graphcore_op("Detach", "Nop", "TensorRemap")
def identity(call: Call) -> Kernel:
    # Whether a gradient passes is in PopART's operator table.
    return Kernel(lambda x: x, [call.input()], Stacking.FIRST, exact=True, view=True)


@onnx_op("Cast")
def cast(call: Call) -> Kernel:
    source, dtype = call.input(), read_dtype(call.attribute("to"))
    stored = storage_dtype(dtype)
    result = source.with_dtype(dtype)
    if source.is_half and dtype == np.float32 and call.training:
        # Through a real half tensor, so that the gradient is narrowed here, and in a buffer of its own.
        return Kernel(lambda x: x.half().float(), [result], Stacking.FIRST)
    return Kernel(lambda x: x.to(stored), [result], Stacking.FIRST, exact=source.dtype == dtype)


@graphcore_op("Scale")
def scale(call: Call) -> Kernel:
    factor = call.attribute("scale", 1.0)
    return _mapping(
        call, (lambda x: x * factor) if call.input().is_float else lambda x: (x * factor).to(x.dtype)
    )


@graphcore_op("IncrementMod")
def increment_mod(call: Call) -> Kernel:
    number = float if call.input().is_float else int
    increment, modulus = number(call.attribute("increment")), number(call.attribute("modulus"))
    return _mapping(call, lambda x: torch.fmod(x + increment, modulus))


@onnx_op("Clip")
def clip(call: Call) -> Kernel:
    if call.node.opset < 11:
        low, high = call.attribute("min", -math.inf), call.attribute("max", math.inf)
    else:
        low = call.static_float(1, "min") if call.has(1) else -math.inf
        high = call.static_float(2, "max") if call.has(2) else math.inf
    if call.input().is_half:  # PopART moves the bounds into float16's range, so infinity is clipped too.
        low, high = np.clip([low, high], -65504, 65504).astype(np.float16).tolist()
    if not call.input().is_float:
        limits = np.iinfo(call.input().dtype)
        low, high = int(max(low, limits.min)), int(min(high, limits.max))
    run = with_backward(
        call, lambda x: x.clamp(min(low, high), high), lambda g, y, x: g * ((y != low) & (y != high))
    )
    return _mapping(call, run)


def _exponential_linear(call: Call, alpha: float, gamma: float) -> Kernel:
    store = stored(call)
    run = with_backward(
        call,
        lambda x: (x.relu() + (alpha * (store(x.exp()) - 1)).clamp(max=0)) * gamma,
        lambda g, y, x: g * gamma * (_step(x) + alpha * store(x.exp()) * _step(-x)),
    )
    return _float_mapping(call, run)


@onnx_op("Elu")
def elu(call: Call) -> Kernel:
    return _exponential_linear(call, call.attribute("alpha", 1.0), 1.0)


@onnx_op("Selu")
def selu(call: Call) -> Kernel:
    alpha, gamma = call.attribute("alpha", 1.6732632423543772), call.attribute("gamma", 1.0507009873554805)
    return _exponential_linear(call, alpha, gamma)


@onnx_op("LeakyRelu")
def leaky_relu(call: Call) -> Kernel:
    alpha = call.attribute("alpha", 0.01)
    run = partial(functional.leaky_relu, negative_slope=alpha)
    return _float_mapping(call, with_backward(call, run, lambda g, y, x: torch.where(y < 0, g * alpha, g)))


@onnx_op("HardSigmoid")
def hard_sigmoid(call: Call) -> Kernel:
    alpha, beta = call.attribute("alpha", 0.2), call.attribute("beta", 0.5)
    run = with_backward(
        call,
        lambda x: (x * alpha + beta).clamp(0, 1),
        lambda g, y, x: g * alpha * _step(x + beta / alpha) * _step((1 - beta) / alpha - x),
    )
    return _float_mapping(call, run)


@onnx_op("ThresholdedRelu")
def thresholded_relu(call: Call) -> Kernel:
    return _float_mapping(
        call, partial(functional.threshold, threshold=call.attribute("alpha", 1.0), value=0.0)
    )


@onnx_op("Shrink")
def shrink(call: Call) -> Kernel:
    bound, bias = call.attribute("lambd", 0.5), call.attribute("bias", 0.0)
    run = with_backward(
        call,
        lambda x: torch.where(x < -bound, x + bias, torch.where(x > bound, x - bias, 0)),
        lambda g, y, x: g * _step(x.abs() - bound),
    )
    return _float_mapping(call, run)


@onnx_op("Softmax", "LogSoftmax")
def softmax(call: Call) -> Kernel:
    """Up to opset 12 these work on all the axes from `axis` on, as if they were one."""
    x = call.float_input()
    axis = call.attribute("axis", 1)
    start = (axis if axis == x.rank else call.axis(axis, x.rank)) - x.rank
    function = torch.softmax if call.node.op == "Softmax" else torch.log_softmax
    if start == -1:
        return _mapping(call, lambda x: function(x, -1))
    rows = (*call.lead, math.prod(x.shape[: x.rank + start]), math.prod(x.shape[x.rank + start :]))
    return _mapping(call, lambda x: function(x.reshape(rows), -1).view(x.shape))
