"""Disjoint sets."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Groups(Generic[Item]):
    """Every item starts alone."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        """The item that stands for the group."""
        path = []
        while item in self._parents:
            path.append(item)
            item = self._parents[item]
        self._parents.update(dict.fromkeys(path, item))
        return item

    def join(self, first: Item, second: Item) -> None:
        first, second = self.find(first), self.find(second)
        if first != second:
            self._parents[second] = first
