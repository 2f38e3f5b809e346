"""One intercepted call of a torch function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.tensors import tensors_in


@dataclass(frozen=True)
class Call:
    func: Callable[..., Any]
    name: str  # shared by the function, the method and their aliases
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def with_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return replace(self, args=args, kwargs=kwargs)

    @cached_property
    def operands(self) -> list[Tensor]:
        return list(tensors_in((self.args, self.kwargs)))


def words(text: str) -> frozenset[str]:
    """A set of function names."""
    return frozenset(text.split())


_ALIASES = {
    "H": "T",
    "mH": "mT",
    "adjoint": "mT",
    "concat": "cat",
    "concatenate": "cat",
    "row_stack": "vstack",
    "multiply": "mul",
    "divide": "div",
    "subtract": "sub",
    "fix": "trunc",
    "less": "lt",
    "__lt__": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
    "arcsinh": "asinh",
    "arccosh": "acosh",
    "arctanh": "atanh",
    "data": "detach",
    "__and__": "bitwise_and",
    "__rand__": "bitwise_and",
    "__or__": "bitwise_or",
    "__ror__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__rxor__": "bitwise_xor",
    "__invert__": "bitwise_not",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "linalg_matmul": "matmul",
    "__matmul__": "matmul",
    **{f"special_{name}": name for name in words("expm1 exp2 erfc sinc xlogy log1p logit")},
}


def name_of(func: Any) -> str:
    if func is Tensor.where:
        return "Tensor.where"  # its arguments come in another order than the function's
    name = getattr(func, "__name__", "")
    if name == "__set__":
        return f"set {func.__self__.__name__}"
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
    if isinstance(func, torch._ops.OpOverload):
        name = name.partition(".")[0]
    return _ALIASES.get(name, name)
