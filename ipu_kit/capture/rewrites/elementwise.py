"""Rewrites of functions that work element by element."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.capture.rewrites.table import REWRITES, OnnxOp, along, in_fp32, rewrites
from ipu_kit.spec import GRAPHCORE_DOMAIN

_ONNX_NAMES = {
    "sinh": "Sinh",
    "cosh": "Cosh",
    "asinh": "Asinh",
    "acosh": "Acosh",
    "atanh": "Atanh",
    "sgn": "Sign",
    "log1p": "Log1p",
}
REWRITES.update({name: lambda input, op=op: OnnxOp(op, [input]) for name, op in _ONNX_NAMES.items()})

REWRITES.update(
    expm1=lambda input: torch.where(
        input.abs() < 1e-2, input + input * input * (3 + input) / 6, input.exp() - 1
    ),
    exp2=lambda input: (input * math.log(2)).exp(),
    log2=lambda input: input.log() / math.log(2),
    log10=lambda input: input.log() / math.log(10),
    erfc=lambda input: 1 - input.erf(),
    special_ndtr=lambda input: (1 + (input / math.sqrt(2)).erf()) / 2,
    trunc=lambda input: (
        torch.where(input < 0, input.ceil(), input.floor()) if input.is_floating_point() else input
    ),
    frac=lambda input: input - input.trunc(),
    deg2rad=lambda input: input * (math.pi / 180),
    rad2deg=lambda input: input * (180 / math.pi),
    square=lambda input: input * input,
    isposinf=lambda input: input == math.inf,
    isneginf=lambda input: input == -math.inf,
    log_sigmoid=lambda input: -functional.softplus(-input),
    clamp_min=lambda input, min: input.clamp(min=min),
    clamp_max=lambda input, max: input.clamp(max=max),
    atan2=lambda input, other: OnnxOp(f"{GRAPHCORE_DOMAIN}::Atan2", [input, other]),
    logaddexp2=lambda input, other: torch.logaddexp(input * math.log(2), other * math.log(2)) / math.log(2),
    special_entr=lambda input: (-torch.xlogy(input, input)).masked_fill(input < 0, -math.inf),
    bitwise_not=lambda input: input.logical_not() if input.dtype == torch.bool else -1 - input,
    bitwise_left_shift=lambda input, other: input * 2**other,
    bitwise_right_shift=lambda input, other: input // 2**other,
    logical_not=lambda input: OnnxOp("Not", [input]),
    hypot=lambda input, other: (input * input + other * other).sqrt(),
    copysign=lambda input, other: torch.where(torch.as_tensor(other).signbit(), -input.abs(), input.abs()),
    angle=lambda input: ((input < 0) * math.pi).masked_fill(input.isnan(), math.nan),
    ldexp=lambda input, other: input * torch.exp2(other),
    fmax=lambda input, other: torch.where((input >= other) | other.isnan(), input, other),
    fmin=lambda input, other: torch.where((input <= other) | other.isnan(), input, other),
    heaviside=lambda input, values: torch.where(input == 0, values, (input > 0).to(input.dtype)),
    floor_divide=lambda input, other: torch.div(input, other, rounding_mode="floor"),
    __floordiv__=lambda input, other: torch.div(input, other, rounding_mode="floor"),
    __rfloordiv__=lambda input, other: torch.div(_like(other, input), input, rounding_mode="floor"),
    addcdiv=lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2,
    addcmul=lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2,
    threshold=lambda input, threshold, value: torch.where(input <= threshold, _like(value, input), input),
    masked_fill=lambda input, mask, value: torch.where(mask.bool(), _like(value, input), input),
    isfinite=lambda input: ~(input.isinf() | input.isnan()),
    hardshrink=lambda input, lambd=0.5: input.masked_fill(input.abs() <= lambd, 0),
    softshrink=lambda input, lambd=0.5: (input - input.sign() * lambd).masked_fill(input.abs() <= lambd, 0),
    glu=lambda input, dim=-1: input.chunk(2, dim)[0] * input.chunk(2, dim)[1].sigmoid(),
    fill=lambda input, value: _like(value, input).expand(input.shape).clone(),
)


def _like(value: Any, model: Tensor) -> Tensor:
    return torch.as_tensor(value, dtype=model.dtype)


def _bitwise(op: str, input: Tensor, other: Any) -> OnnxOp:
    return OnnxOp(op if input.dtype == torch.bool else f"Bitwise{op}", [input, _like(other, input)])


REWRITES.update({f"bitwise_{op.lower()}": partial(_bitwise, op) for op in ("And", "Or", "Xor")})


@rewrites("full")
def full(size: Any, fill_value: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if not isinstance(fill_value, Tensor):
        return NotImplemented
    return fill_value.detach().to(dtype or fill_value.dtype).expand(size).clone()


@rewrites("full_like")
def full_like(input: Tensor, fill_value: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return full(input.shape, fill_value, dtype or input.dtype)


@rewrites("linspace")
def linspace(start: Any, end: Any, steps: int, **_: Any) -> Tensor:
    start, end = (torch.as_tensor(bound).detach().float() for bound in (start, end))
    return start.lerp(end, torch.arange(steps) / max(steps - 1, 1))


@rewrites("logspace")
def logspace(start: Any, end: Any, steps: int, base: float = 10.0, **_: Any) -> Tensor:
    return base ** linspace(start, end, steps)


@rewrites("signbit")
def signbit(input: Tensor) -> Tensor:
    """Only its reciprocal tells -0 from 0."""
    x = input.detach()
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@rewrites("_to_copy")
@in_fp32
def round_to_bfloat16(input: Tensor, **_: Any) -> OnnxOp:
    """An IPU has no such type, so the result is fp32, with the 8 bits that Veltkamp's splitting leaves."""
    input = input.float()
    x = input.detach().masked_fill(input.isinf(), 0)
    scale = torch.where(x.abs() > 1, 2.0**-17, 1.0)  # so that the product cannot overflow
    x = x * scale
    spread = x * (2**16 + 1)
    return OnnxOp("Add", [input, (spread - (spread - x) - x) / scale])


@rewrites("tensor")
def tensor(data: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """`torch.tensor` copies values out of the tensors that it is given, and leaves their gradients behind."""
    if isinstance(data, Tensor):
        return data.detach().to(dtype or data.dtype).clone()
    if not isinstance(data, (list, tuple)):
        return torch.tensor(data, dtype=dtype)
    items = [item.squeeze() if isinstance(item, Tensor) else item for item in data]
    return torch.stack([tensor(item, dtype) for item in items])


@rewrites("as_tensor", "asarray")
def as_tensor(data: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return data.to(dtype or data.dtype) if isinstance(data, Tensor) else tensor(data, dtype)


@rewrites("new_tensor")
def new_tensor(input: Tensor, data: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return tensor(data, dtype or input.dtype)


@rewrites("clamp", "clip")
def clamp(input: Tensor, min: Any = None, max: Any = None) -> Any:
    if not isinstance(min, Tensor) and not isinstance(max, Tensor):
        return NotImplemented
    if min is not None:
        input = torch.where(input < min, min, input)
    return input if max is None else torch.where(input > max, max, input)


@rewrites("hardtanh")
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    """Unlike clamp, it has no gradient at its bounds. ReLU6 is lowered that way as it is."""
    if (min_val, max_val) == (0, 6) or not input.requires_grad:
        return NotImplemented
    return input.masked_fill(input <= min_val, min_val).masked_fill(input >= max_val, max_val)


@rewrites("gelu")
def gelu(input: Tensor, approximate: str = "none") -> OnnxOp:
    return OnnxOp("Gelu", [input], {"approximate": approximate})


@rewrites("softplus")
def softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Tensor | OnnxOp:
    # From 20 on, the curve and the straight line that replaces it are equal in fp32.
    if beta == 1 and threshold >= 20:
        return OnnxOp("Softplus", [input])
    scaled = input * beta
    return torch.where(scaled > threshold, input, functional.softplus(scaled) / beta)


@rewrites("lerp")
def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    weight, span = _like(weight, input), end - input
    return torch.where(weight < 0.5, input + weight * span, end - span * (1 - weight))


@rewrites("rrelu")
def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None
) -> Tensor:
    if not training:
        return functional.leaky_relu(input, (lower + upper) / 2)
    return torch.where(input > 0, input, input * (torch.rand(input.shape) * (upper - lower) + lower))


@rewrites("logaddexp")
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    is_larger = input > other
    high, low = torch.where(is_larger, input, other), torch.where(is_larger, other, input)
    return high + functional.softplus(low - high.masked_fill(high.isinf(), 0))


@rewrites("xlogy")
def xlogy(input: Any, other: Any) -> Tensor:
    input, other = torch.as_tensor(input), torch.as_tensor(other)
    return input * torch.where((input == 0) & (other <= 0), 1.0, other).log()


@rewrites("logit")
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    input = input if eps is None else input.clamp(eps, 1 - eps)
    return (input / (1 - input)).log()


@rewrites("round")
def round_to_decimals(input: Tensor, decimals: int | None = None) -> Any:
    if decimals is None or not input.is_floating_point():
        return NotImplemented if input.is_floating_point() else input
    return (input * 10.0**decimals).round() / 10.0**decimals


@rewrites("fake_quantize_per_tensor_affine")
def fake_quantize(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    """Within the range the gradient goes straight through."""
    scale, zero_point = (_like(value, input).detach() for value in (scale, zero_point))
    level = (input.detach() * scale.reciprocal()).round() + zero_point
    through = (input - input.detach()).masked_fill((level < quant_min) | (level > quant_max), 0)
    return (level.clamp(quant_min, quant_max) - zero_point) * scale + through


@rewrites("fake_quantize_per_channel_affine")
def fake_quantize_channels(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    shape = along(input, axis)
    return fake_quantize(input, scale.reshape(shape), zero_point.reshape(shape), quant_min, quant_max)


@rewrites("sinc")
def sinc(input: Tensor) -> Tensor:
    angle = math.pi * input.masked_fill(input == 0, 1)
    return (angle.sin() / angle).masked_fill(input == 0, 1)


@rewrites("isclose")
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    close = (input == other) | (((input - other).abs() <= atol + rtol * other.abs()) & other.isfinite())
    return close | (input.isnan() & other.isnan()) if equal_nan else close


@rewrites("nan_to_num")
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not input.is_floating_point():
        return input.clone()
    limits = torch.finfo(torch.float32)
    input = input.masked_fill(input.isnan(), nan or 0.0)
    input = input.masked_fill(input == math.inf, limits.max if posinf is None else posinf)
    return input.masked_fill(input == -math.inf, limits.min if neginf is None else neginf)


@rewrites("Tensor.where")
def where(input: Tensor, condition: Tensor, other: Any) -> Tensor:
    return torch.where(condition, input, other)
