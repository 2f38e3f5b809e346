"""Which torch tensor carries a device tensor.

FLOAT16 travels as float32 holding only values that float16 can represent: half arithmetic on a CPU is slow,
or missing. Unsigned types that torch lacks travel in the next wider signed type.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

import numpy as np
import torch

_WIDENED = {"float16": "float32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}


def _carrier_name(dtype: np.dtype) -> str:
    return _WIDENED.get(dtype.name, dtype.name)


def carrier_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, _carrier_name(dtype))


def to_torch(array: np.ndarray) -> torch.Tensor:
    """A contiguous copy of `array` in its carrier type, safe to update in place in any autograd mode."""
    copy = np.array(array, dtype=_carrier_name(array.dtype), order="C")
    with torch.inference_mode(False):
        return torch.from_numpy(copy)


def to_numpy(tensor: torch.Tensor, dtype: np.dtype) -> np.ndarray:
    """The value of a carrier as `dtype`. Shares the tensor's memory where it can."""
    tensor = tensor.detach()
    if dtype == np.float16:
        return tensor.half().numpy()
    return tensor.numpy().astype(dtype, copy=False)


@contextmanager
def isolated() -> Iterator[None]:
    """Run with gradients off, whatever inference mode or autocast the caller has switched on."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield
