"""Torch functions that stand in for users' C++ operators."""

from __future__ import annotations

from typing import Any, Callable

_FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {}


def register_custom_op(domain: str, op: str, function: Callable[..., Any]) -> None:
    """Run nodes of type `domain::op` as `function(*tensors, **attributes)`, which returns a tensor or several.

    Output types come from one call on zeros, and gradients from autograd. A later registration replaces this.
    """
    _FUNCTIONS[domain, op] = function
