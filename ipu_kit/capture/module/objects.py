"""Snapshots of Python objects: what one holds, however deeply, and how to undo what a trace does to that."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor

_CONTAINERS = (dict, list, set, deque)
_LEAVES = (Tensor, np.ndarray, str, int, float, type(None), type, Enum, types.ModuleType, types.FunctionType)
# Other threads use these packages' objects, which hold no state of a model.
_INFRASTRUCTURE = frozenset(["asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading"])
_MOST_PARTS = 5000  # beyond this it is a data set, a tokenizer or a trainer that the model merely refers to


def parts(value: Any, excluded: Collection[int] = ()) -> list[Any]:
    """`value` and all that it holds, without the objects whose ids are `excluded`.

    Of something very large, it is just the outermost layer.
    """
    found, seen = [value], {id(value)}
    for holder in found:
        for member in [] if id(holder) in excluded else _members(holder):
            if isinstance(member, _LEAVES) or id(member) not in seen:
                seen.add(id(member))
                found.append(member)
        if len(found) > _MOST_PARTS:
            return [value, *(member for member in _members(value) if isinstance(member, _LEAVES))]
    return found


def _members(holder: Any) -> list[Any]:
    if isinstance(holder, _LEAVES) or type(holder).__module__.partition(".")[0] in _INFRASTRUCTURE:
        return []
    if isinstance(holder, (*_CONTAINERS, tuple)):
        return [*holder, *dict.values(holder)] if isinstance(holder, dict) else list(holder)
    own = [vars(holder)] if hasattr(holder, "__dict__") and not isinstance(holder, types.MethodType) else []
    return [*own, *_slots(holder).values()]


def _slots(holder: Any) -> dict[Any, Any]:
    """The values that are set, by their descriptors."""
    if isinstance(holder, _LEAVES):
        return {}
    return {
        slot: getattr(holder, name)
        for owner in type(holder).__mro__
        if "__slots__" in vars(owner)
        for name, slot in vars(owner).items()
        if isinstance(slot, types.MemberDescriptorType) and hasattr(holder, name)
    }


def same_objects(old: Collection[Any], new: Collection[Any]) -> bool:
    return len(old) == len(new) and all(first is second for first, second in zip(old, new))


@contextmanager
def preserved(holders: Iterable[Any]) -> Iterator[None]:
    """Undo what a block does to the members of each of `holders`."""
    distinct = {id(holder): holder for holder in holders if not isinstance(holder, _LEAVES)}.values()
    containers = [(holder, _members(holder)) for holder in distinct if isinstance(holder, _CONTAINERS)]
    slotted = [(holder, _slots(holder)) for holder in distinct if not isinstance(holder, _CONTAINERS)]
    try:
        yield
    finally:
        for container, members in containers:
            _restore(container, members)
        for holder, saved in slotted:
            for slot in _slots(holder).keys() - saved.keys():
                slot.__delete__(holder)
            for slot, value in saved.items():
                slot.__set__(holder, value)


def _restore(container: Any, members: list[Any]) -> None:
    # Containers that forward left alone are not written to, since some subclasses forbid it.
    if same_objects(members, _members(container)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(members, members[len(members) // 2 :]):
            container[key] = value
    elif isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)
