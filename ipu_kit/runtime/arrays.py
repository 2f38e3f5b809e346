"""Moves values between NumPy and torch, without a copy where none is needed."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ipu_kit.errors import IpuKitError, ModelError

_TORCH_FLOATS = {np.dtype("float16"): torch.float16, np.dtype("float32"): torch.float32}


def numpy_dtype(host_dtype: str) -> np.dtype:
    """NumPy has no bfloat16, so float32 holds it."""
    return np.dtype("float32" if host_dtype == "bfloat16" else host_dtype)


def to_numpy(value: Any, what: str, error: type[IpuKitError] = ModelError) -> np.ndarray:
    try:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError, NotImplementedError) as cause:
        raise error(f"{what} cannot be read as an array: {cause}") from cause
    if array.dtype.kind not in "fiub":
        raise error(
            f"{what} must be an array or a tensor of real numbers, not {type(value).__name__} of {array.dtype}."
        )
    return array


def converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Contiguous and of `dtype`; the same memory if it is that already."""
    array = np.asarray(array, order="C")
    if array.dtype == dtype:
        return array
    if {array.dtype, dtype} == _TORCH_FLOATS.keys() and array.flags.writeable:
        return torch.from_numpy(array).to(_TORCH_FLOATS[dtype]).numpy()  # NumPy's is some 30 times slower.
    return array.astype(dtype)


def to_torch(array: np.ndarray, host_dtype: str) -> torch.Tensor:
    tensor = torch.from_numpy(converted(array, numpy_dtype(host_dtype)))
    return tensor.bfloat16() if host_dtype == "bfloat16" else tensor
