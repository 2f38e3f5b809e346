"""ONNX's quantized operators. PopART has no kernels for them, so they compute in 32 bits."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipu_kit.graph.dtypes import FLOAT32, INT32, from_code, limits
from ipu_kit.graph.lowering.convolution import conv
from ipu_kit.graph.lowering.rules import Site, rule
from ipu_kit.graph.lowering.value import Value

_WHOLE_BYTES = "integers of 8 bits or more"
_FLOAT_SUMS = "sums in float32, which is exact up to 2^24"


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or a zero point, in a shape that broadcasts with `x`."""
    if parameter.size == 1:
        return parameter.reshape([])
    if block_size:
        return parameter.take(axis, np.arange(x.shape[axis]) // block_size)
    return parameter.along(axis, x.rank) if parameter.rank == 1 else parameter


def _centered(x: Value, zero: Value | None, axis: int, block_size: int = 0) -> Value:
    return x.cast(INT32) - (_spread(zero, x, axis, block_size).cast(INT32) if zero else 0)


def _saturated(x: Value, zero: Value | None, dtype: np.dtype) -> Value:
    shifted = x.cast(FLOAT32).round() + (zero.cast(FLOAT32) if zero else 0)
    return shifted.clip(*limits(dtype)).cast(dtype)


@rule("QuantizeLinear", note=_WHOLE_BYTES)
def quantize(
    site: Site,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = from_code(output_dtype) if output_dtype else zero.dtype if zero else np.dtype(np.uint8)
    working = from_code(precision) if precision else scale.dtype if scale.is_float else FLOAT32
    scaled = x.cast(working) / _spread(scale, x, axis, block_size).cast(working)
    return _saturated(scaled, zero and _spread(zero, x, axis, block_size), dtype)


@rule("DequantizeLinear", note=_WHOLE_BYTES)
def dequantize(
    site: Site,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    y = _centered(x, zero, axis, block_size).cast(FLOAT32) * _spread(scale, x, axis, block_size).cast(FLOAT32)
    return y.cast(from_code(output_dtype) if output_dtype else scale.dtype)


@rule("MatMulInteger")
def matmul_integer(
    site: Site, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    return _centered(a, a_zero, -2) @ _centered(b, b_zero, -1)


@rule("QLinearMatMul")
def quantized_matmul(site: Site, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    factor = _spread(a_scale, a, -2).cast(FLOAT32) * b_scale.cast(FLOAT32) / scale.cast(FLOAT32)
    return _saturated(matmul_integer(site, a, b, a_zero, b_zero).cast(FLOAT32) * factor, zero, zero.dtype)


@rule("ConvInteger", note=_FLOAT_SUMS)
def conv_integer(
    site: Site, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attrs: Any
) -> Value:
    sums = conv(site, _centered(x, x_zero, 1).cast(FLOAT32), _centered(w, w_zero, 0).cast(FLOAT32), **attrs)
    return sums.round().cast(INT32)


@rule("QLinearConv", note=_FLOAT_SUMS)
def quantized_conv(site: Site, *inputs: Value, **attrs: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = conv_integer(site, x, w, x_zero, w_zero, **attrs) + (bias[0].along(1, x.rank) if bias else 0)
    return _saturated(sums.cast(FLOAT32) * (x_scale * _spread(w_scale, x, 1) / scale), zero, zero.dtype)
