"""Nested inputs and outputs: the tensors in tuples, lists, dicts and dataclasses, under flat names."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from ipu_kit.errors import ModelError


def leaves(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Each tensor or array in `value`, after its keys and indices."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        yield path, value
    else:
        for key, item in _children(value).items():
            yield from leaves(item, (*path, key))


def flat_name(path: tuple[str | int, ...]) -> str:
    return "_".join(map(str, path))


def flattened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors and arrays in `arguments`, as `batch_mask` for `batch["mask"]`."""
    flat = {}
    for path, leaf in leaves(arguments):
        if flat_name(path) in flat:
            raise ModelError(f"Two inputs would both be named {flat_name(path)!r}. Rename one of them.")
        flat[flat_name(path)] = leaf
    return flat


def filled(value: Any, tensors: Mapping[str, Any], path: tuple[str | int, ...] = ()) -> Any:
    """`value` with `tensors` in the places that `flattened` names. What holds a tensor is copied, not changed."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return tensors.get(flat_name(path), value)
    if next(leaves(value), None) is None:
        return value
    items = {key: filled(item, tensors, (*path, key)) for key, item in _children(value).items()}
    if isinstance(value, (tuple, list)):
        return type(value)(*items.values()) if hasattr(value, "_fields") else type(value)(items.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return items
    result = copy.copy(value)
    for key, item in items.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # The dataclass may be frozen.
    return result


def _children(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, (tuple, list)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value))
    return {}
