"""Helpers for torch tensors: nested arguments, conversion to and from NumPy, and temporary patches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ipu_kit.errors import IpuKitError, ModelError


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` inside plain tuples, lists and dicts."""
    if type(value) in (tuple, list):
        return type(value)([map_leaves(function, item) for item in value])
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).rpartition(".")[2]


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """A view of the tensor where NumPy has its dtype; bfloat16 is widened to float32."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def lazy_zeros(like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """CPU zeros with the shape and strides of `like`, which take no memory until they are written."""
    result = torch.empty(0, dtype=dtype or like.dtype, device="cpu")
    if like.numel() == 0:
        return result.new_empty(like.shape)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride()))
    memory = torch.from_numpy(np.zeros(extent * result.element_size(), np.uint8))
    return result.set_(memory.untyped_storage(), 0, like.shape, like.stride())


class _WatchedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class _WatchedParameter(torch.nn.Parameter):
    pass


# torch's errors name the classes of their arguments.
_WatchedTensor.__name__, _WatchedParameter.__name__ = "Tensor", "Parameter"
_WATCHED: dict[type, Any] = (
    {torch.Tensor: _WatchedTensor, torch.nn.Parameter: _WatchedParameter} if torch.__version__ < "2.2" else {}
)


def watched(tensor: torch.Tensor) -> torch.Tensor:
    """The same object. torch 2.0 shows plain indexing to a mode only for subclasses, so there it becomes one."""
    if type(tensor) in _WATCHED:
        tensor.__class__ = _WATCHED[type(tensor)]
    return tensor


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


@contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes for the length of a block. What a class only inherited, it inherits again afterwards."""
    inherited = {name for name in attributes if isinstance(owner, type) and name not in vars(owner)}
    previous = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in previous.items():
            if name in inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


def is_device(value: object) -> bool:
    """Code that was written for PopTorch names the device "ipu", which torch alone cannot use."""
    return isinstance(value, torch.device) or (isinstance(value, str) and value.partition(":")[0] == "ipu")
