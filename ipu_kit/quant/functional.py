"""Paddle's three weight-only operators. NumPy arrays in give arrays out; tensors in give tensors out."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np
import torch

from ipu_kit.errors import ConfigError

Array = TypeVar("Array", np.ndarray, torch.Tensor)

PER_CHANNEL = -1
_GROUP_SIZES = (PER_CHANNEL, 64, 128)
_LARGEST = {"weight_only_int8": 127, "weight_only_int4": 7, "int8": 127, "int4": 7}


def weight_quantize(x: Array, algo: str = "weight_only_int8", group_size: int = -1) -> tuple[Array, Array]:
    """Quantise `x`, of shape [inputs, outputs], symmetrically: `x` is about `q * scale`.

    `q` is int8 and has the shape of `x`, for int4 too. `scale` has the dtype of `x`, and one entry per column
    or, with a `group_size` of 64 or 128, per that many rows of each column.
    """
    largest = _largest(algo, "algo")
    weight = _floats(x, "x").detach()
    rows, columns = _matrix_shape(weight, "x")
    group = _rows_per_group(rows, group_size)
    wide = _widen(weight)
    if not wide.isfinite().all():
        raise ConfigError(
            "The weight holds NaN or infinity, so it has no scale. Repair it before quantising."
        )
    groups = torch.nn.functional.pad(wide.abs(), (0, 0, 0, -rows % group)).reshape(-1, group, columns)
    scale = (groups.amax(dim=1) / largest).to(weight.dtype)
    steps = _widen(scale).repeat_interleave(group, dim=0)[:rows]
    ratio = torch.where(steps > 0, wide / steps, torch.zeros_like(wide))
    q = _round_half_away(ratio).clamp(-largest, largest).to(torch.int8).contiguous()
    return _like(x, q), _like(x, scale[0] if group_size == PER_CHANNEL else scale)


def weight_dequantize(q: Array, scale: Array, algo: str = "weight_only_int8", group_size: int = -1) -> Array:
    """The weight that `weight_quantize`'s results stand for, in the dtype of `scale`."""
    scales = _floats(scale, "scale")
    return _like(q, _dequantize(_tensor(q, "q"), scales, _largest(algo, "algo"), group_size).to(scales.dtype))


def weight_only_linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    weight_scale: Array | None = None,
    weight_dtype: str = "int8",
    group_size: int = -1,
) -> Array:
    """`x @ w + bias` in the dtype of `x`, with `weight` and `weight_scale` from `weight_quantize(w)`."""
    if weight_scale is None:
        raise ConfigError("weight_scale is missing. Pass the scale that weight_quantize returned.")
    inputs, scale = _floats(x, "x"), _floats(weight_scale, "weight_scale").detach()
    matrix = _dequantize(_tensor(weight, "weight"), scale, _largest(weight_dtype, "weight_dtype"), group_size)
    if inputs.shape[-1:] != matrix.shape[:1]:
        raise ConfigError(
            f"x of shape {list(inputs.shape)} does not fit a weight of shape {list(matrix.shape)}. "
            "A weight is [inputs, outputs]: transpose that of a torch.nn.Linear before quantising it."
        )
    wide = _widen(inputs)
    result = wide @ matrix.to(wide.dtype)
    if bias is not None:
        offsets = _floats(bias, "bias")
        if offsets.shape != matrix.shape[1:]:
            raise ConfigError(f"bias must have the shape [{matrix.shape[1]}], not {list(offsets.shape)}.")
        result = result + offsets.to(wide.dtype)
    return _like(x, result.to(inputs.dtype))


def _dequantize(q: torch.Tensor, scale: torch.Tensor, largest: int, group_size: int) -> torch.Tensor:
    rows, columns = _matrix_shape(q, "The quantised weight")
    if q.dtype != torch.int8:
        raise ConfigError(f"The quantised weight must be int8, as weight_quantize returns it, not {q.dtype}.")
    if q.max() > largest or q.min() < -largest - 1:
        raise ConfigError("The quantised weight has values beyond int4's range. Was it quantised to int8?")
    group = _rows_per_group(rows, group_size)
    expected = [columns] if group_size == PER_CHANNEL else [math.ceil(rows / group), columns]
    if list(scale.shape) != expected:
        raise ConfigError(
            f"With group_size={group_size}, a weight of shape {[rows, columns]} needs a scale of shape "
            f"{expected}, not {list(scale.shape)}. Pass the group_size that it was quantised with."
        )
    return q * _widen(scale).reshape(-1, columns).repeat_interleave(group, dim=0)[:rows]


def _round_half_away(values: torch.Tensor) -> torch.Tensor:
    # Adding 0.5 would carry the float just below a half over it.
    whole = values.trunc()
    return whole + (2 * (values - whole)).trunc()


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _largest(algo: str, name: str) -> int:
    if not isinstance(algo, str) or algo not in _LARGEST:
        raise ConfigError(f"{name} must be one of {', '.join(_LARGEST)}, not {algo!r}.")
    return _LARGEST[algo]


def _rows_per_group(rows: int, group_size: int) -> int:
    if not isinstance(group_size, (int, np.integer)) or group_size not in _GROUP_SIZES:
        raise ConfigError(f"group_size must be 64, 128 or -1 (one scale per column), not {group_size!r}.")
    return rows if group_size == PER_CHANNEL else int(group_size)


def _matrix_shape(tensor: torch.Tensor, name: str) -> tuple[int, int]:
    if tensor.dim() != 2 or not tensor.numel():
        raise ConfigError(
            f"{name} must be a matrix, [inputs, outputs], but its shape is {list(tensor.shape)}."
        )
    return tensor.shape[0], tensor.shape[1]


def _tensor(value: object, name: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiu":
        raise ConfigError(f"{name} must be a NumPy array of numbers or a tensor, not {type(value).__name__}.")
    # A copy, since torch takes neither read-only arrays nor negative strides.
    return torch.from_numpy(np.array(value, order="C"))


def _floats(value: object, name: str) -> torch.Tensor:
    tensor = _tensor(value, name)
    if not tensor.is_floating_point():
        raise ConfigError(f"{name} must hold floats, not {tensor.dtype}.")
    return tensor


def _like(given: object, result: torch.Tensor) -> Any:
    return result if isinstance(given, torch.Tensor) else result.detach().numpy()
