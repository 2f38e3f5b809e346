"""For each function that writes to a tensor, one that returns the new contents instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.trace.call import words

# These change a tensor's shape or autograd state, and leave its memory alone.
METADATA_WRITES = words("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ detach_")

_OPERATORS = {
    "__iadd__": "add_",
    "__isub__": "sub_",
    "__imul__": "mul_",
    "__idiv__": "div_",
    "__itruediv__": "div_",
    "__ifloordiv__": "floor_divide_",
    "__imod__": "remainder_",
    "__ipow__": "pow_",
    "__iand__": "bitwise_and_",
    "__ior__": "bitwise_or_",
    "__ixor__": "bitwise_xor_",
    "__ilshift__": "bitwise_left_shift_",
    "__irshift__": "bitwise_right_shift_",
}


def _uniform(x: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Any = None, **named: float) -> Tensor:
    low, high = named.get("from", a), named.get("to", b)
    return torch.rand(x.shape) * (high - low) + low


def _bernoulli(x: Tensor, p: float | Tensor = 0.5, *, generator: Any = None) -> Tensor:
    return torch.rand(x.shape) < p


def _exponential(x: Tensor, lambd: float = 1.0, *, generator: Any = None) -> Tensor:
    # Never zero, since callers take its logarithm.
    return (torch.log(1 - torch.rand(x.shape)) / -lambd).clamp(min=torch.finfo(torch.float32).tiny)


_NEW_CONTENTS: dict[str, Callable[..., Tensor]] = {
    "copy_": lambda x, src, non_blocking=False: src,
    "fill_": lambda x, value: torch.as_tensor(value, dtype=x.dtype),
    "zero_": lambda x: x.new_zeros(()),
    "fill_diagonal_": lambda x, fill_value: x.masked_fill(
        torch.zeros(x.shape, dtype=torch.bool).fill_diagonal_(True), fill_value
    ),
    "uniform_": _uniform,
    "normal_": lambda x, mean=0.0, std=1.0, *, generator=None: torch.randn(x.shape) * std + mean,
    "bernoulli_": _bernoulli,
    "exponential_": _exponential,
}
RANDOM_WRITES = words(
    "uniform_ normal_ bernoulli_ exponential_ random_ geometric_ cauchy_ log_normal_ dropout_ "
    "feature_dropout_ alpha_dropout_ feature_alpha_dropout_"
)


def writes_first_argument(name: str) -> bool:
    return name in _OPERATORS or (name.endswith("_") and not name.endswith("__"))


def out_of_place(name: str) -> Callable[..., Tensor] | None:
    name = _OPERATORS.get(name, name)
    if name in _NEW_CONTENTS:
        return _NEW_CONTENTS[name]
    owners = (Tensor, torch, torch._C._nn)
    return next((getattr(owner, name[:-1]) for owner in owners if hasattr(owner, name[:-1])), None)
