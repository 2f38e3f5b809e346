"""Storage types: the torch dtype in which each device dtype is held.

FLOAT16 travels as float32 holding only values that float16 can represent: half arithmetic on a CPU is slow,
or missing. Unsigned types that torch lacks travel in the next wider signed type.
"""

from __future__ import annotations

from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import ContextManager, Iterator

import numpy as np
import torch

_WIDENED = {"float16": "float32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}


@lru_cache(maxsize=None)
def _storage_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(_WIDENED.get(dtype.name, dtype.name))


def storage_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, _storage_type(dtype).name)


def to_torch(array: np.ndarray) -> torch.Tensor:
    """A contiguous copy of `array` in its storage type, safe to update in place in any autograd mode."""
    with torch.inference_mode(False):
        return torch.from_numpy(np.array(array, dtype=_storage_type(array.dtype), order="C"))


def borrow(array: np.ndarray) -> torch.Tensor:
    """`array` in its storage type, for reading only. Shares the array's memory where torch allows it."""
    flags = array.flags
    if not (flags.writeable and flags.c_contiguous and flags.aligned) or min(array.strides, default=0) < 0:
        return to_torch(array)
    if array.dtype == np.float16:
        return torch.from_numpy(array).float()
    return torch.from_numpy(array.astype(_storage_type(array.dtype), copy=False))


def to_numpy(tensor: torch.Tensor, dtype: np.dtype) -> np.ndarray:
    """The value of a stored tensor as `dtype`. Shares the tensor's memory where it can."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if dtype == np.float16:
        return tensor.half().numpy()
    return tensor.numpy().astype(dtype, copy=False)


def without_autocast() -> ContextManager[object]:
    # Entering an autocast context costs as much as a small operator, so it is avoided where it changes nothing.
    return torch.autocast("cpu", enabled=False) if torch._C._is_any_autocast_enabled() else nullcontext()


@contextmanager
def isolated() -> Iterator[None]:
    """Run with gradients off, whatever inference mode or autocast the caller has switched on."""
    leave_inference = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
    with leave_inference, torch.set_grad_enabled(False), without_autocast():
        yield
