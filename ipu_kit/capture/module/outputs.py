"""Names for the tensors in whatever a model returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch


def named_outputs(result: Any) -> dict[str, torch.Tensor]:
    """The model's own names, with nested ones joined by `_`; else `output`, or `output_0`, `output_1`..."""
    named: dict[str, torch.Tensor] = {}
    for path, tensor in _leaves(result, ()):
        if not path or isinstance(path[0], int):
            path = ("output", *path)
        named[unused_name("_".join(map(str, path)), named)] = tensor
    return named


def unused_name(name: str, taken: Any) -> str:
    while name in taken:
        name += "_"
    return name


def _leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    else:
        for key, item in _children(value):
            yield from _leaves(item, (*path, key))


def _children(value: Any) -> list[tuple[str | int, Any]]:
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, (tuple, list)):
        return list(zip(getattr(value, "_fields", range(len(value))), value))
    return []
