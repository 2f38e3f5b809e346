"""The table of rewrites, by the name of the function or method."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar

from torch import Tensor

Rewrite = TypeVar("Rewrite", bound="Callable[..., Any]")

REWRITES: dict[str, Callable[..., Any]] = {}
IN_FP32: set[Callable[..., Any]] = set()
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


@dataclass(frozen=True, eq=False)
class OnnxOp:
    """An ONNX operator, which stands for its first output.

    An input is a tensor, another OnnxOp or Output, a list of integers, or None if it is omitted.
    """

    op: str
    inputs: Sequence[Any]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    outputs: int = 1

    def output(self, index: int) -> Output:
        return Output(self, index)


@dataclass(frozen=True)
class Output:
    node: OnnxOp
    index: int


def rewrites(*names: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(names, function))
        return function

    return register


def in_fp32(function: Rewrite) -> Rewrite:
    """Marks a rewrite whose steps would overflow or cancel in fp16, so that they stay fp32 in any model."""
    IN_FP32.add(function)
    return function


def per_axis(sizes: int | Sequence[int], rank: int) -> list[int]:
    """A size for each spatial axis, from torch's one-or-many form."""
    listed = [int(size) for size in sizes] if isinstance(sizes, Sequence) else [int(sizes)]
    return listed * rank if len(listed) == 1 else listed


def along(input: Tensor, dim: int) -> list[int]:
    """The shape in which a vector broadcasts along `dim`."""
    return [-1, *[1] * (input.dim() - 1 - dim % input.dim())]


def find_rewrite(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> partial[Any] | None:
    """The rewrite of a call, given its arguments, if there is one that takes them."""
    if name not in REWRITES:
        return None
    kwargs = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "out"}
    try:
        _signature(name).bind(*args, **kwargs)
    except TypeError:
        return None
    return partial(REWRITES[name], *args, **kwargs)


@lru_cache(maxsize=None)
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(REWRITES[name])
