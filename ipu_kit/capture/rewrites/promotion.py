"""torch's promotion of types and of ranks, as explicit casts and reshapes. ONNX has neither."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.tensors import map_tensors, tensors_in


def _names(functions: str, operators: str = "") -> frozenset[str]:
    dunders = [f"__{side}{name}__" for name in operators.split() for side in ("", "r")]
    return frozenset([*functions.split(), *dunders])


_COMMON = _names(
    "add sub rsub mul pow remainder fmod floor_divide eq ne lt le gt ge maximum minimum max min fmax fmin "
    "clamp clip clamp_min clamp_max bitwise_and bitwise_or bitwise_xor outer",
    "add sub mul pow mod floordiv eq ne lt le gt ge",
)
_FLOAT = _names(
    "div true_divide atan2 sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh "
    "tanh asinh acosh atanh sigmoid erf erfc reciprocal deg2rad rad2deg sinc logit logsumexp",
    "div truediv",
)
_LISTS = _names("cat stack")
_BOOL = _names("any all logical_and logical_or logical_xor logical_not")
_COUNTS = _names("sum cumsum prod cumprod")
_ALONG_AN_AXIS = _names(
    "gather scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce topk softmax log_softmax"
)


def scalars_as_vectors(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments with an axis for each 0-d tensor, if the function works along one and there are any."""
    if name not in _ALONG_AN_AXIS:
        return None
    tensors = list(tensors_in((args, kwargs)))[: 2 if name == "index_fill" else None]  # not its value
    scalars = {id(tensor) for tensor in tensors if not tensor.dim()}
    return map_tensors(lambda x: x.reshape(1) if id(x) in scalars else x, (args, kwargs)) if scalars else None


def promoted(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments, with tensors cast to the type that the function computes in."""
    if name == "where" and len(args) == 3:
        dtype = torch.result_type(*args[1:])
        return (args[0].bool(), *(torch.as_tensor(choice, dtype=dtype) for choice in args[1:])), kwargs
    target = _computation_type(name, args, kwargs)
    if target is None:
        return args, kwargs
    return map_tensors(lambda tensor: tensor if tensor.dtype == target else tensor.to(target), (args, kwargs))


def _computation_type(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    if name in _BOOL:
        return torch.bool
    if name in ("softmax", "log_softmax"):
        return kwargs.get("dtype") or next((arg for arg in args if isinstance(arg, torch.dtype)), None)
    if name in _LISTS:
        return reduce(torch.promote_types, [tensor.dtype for tensor in tensors_in((args, kwargs))])
    if name in _COUNTS and args and not args[0].is_floating_point():
        return kwargs.get("dtype") or torch.int64
    if name not in _COMMON and name not in _FLOAT:
        return None
    named = [value for key, value in kwargs.items() if key in ("input", "other", "exponent", "min", "max")]
    operands = [value for value in [*args, *named] if isinstance(value, (Tensor, int, float))]
    if name in ("max", "min"):  # a number is their axis
        operands = list(tensors_in(operands))
    dtype = reduce(
        torch.promote_types, [torch.result_type(operands[0], other) for other in operands[1:] or operands]
    )
    needs_float = name in _FLOAT and not kwargs.get("rounding_mode")
    return torch.float32 if needs_float and not (dtype.is_floating_point or dtype.is_complex) else dtype
