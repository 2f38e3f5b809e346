"""The checked types that options and scope settings are made of."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Callable

from pydantic import ConfigDict, Field, ValidationError, WrapValidator
from typing_extensions import Annotated

from ipu_kit.config.validation import shown

STRICT = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)
INT32_MAX = 2**31 - 1
MAX_IPUS = 65536
_DEEPEST_OPTION = 8

Count = Annotated[int, Field(ge=1, le=INT32_MAX)]
Index = Annotated[int, Field(ge=0, lt=MAX_IPUS)]
IpuCount = Annotated[int, Field(ge=1, le=MAX_IPUS)]
Positive = Annotated[float, Field(gt=0)]
Proportion = Annotated[float, Field(gt=0, le=1)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


def expecting(what: str) -> WrapValidator:
    """Report one error for a union, in place of one for each of its members."""

    def check(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {what}, got {shown(value)}") from None

    return WrapValidator(check)


def plain(value: Any, depth: int = 0) -> Any:
    """A copy of `value` in built-in types: NumPy numbers and arrays, tuples, paths and mappings converted."""
    if depth > _DEEPEST_OPTION:
        return value
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=str)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and not callable(value):
        return value.tolist()
    return value
