"""Builds plain data from PyYAML's parser events, within limits, and remembers each key's line.

PyYAML's own constructor is not used: it has no limits, lets a repeated key win, and follows YAML 1.1,
where `6e-5` is text, `010` is eight and `1:30` is ninety.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Callable

import yaml

from ipu_kit.errors import ConfigError, near_matches
from ipu_kit.strategy.yaml_text import file_error, lookalike_advice

MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded

_STANDARD_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]{0,99}"
SCALARS: tuple[tuple[str, re.Pattern[str], Callable[[str], Any]], ...] = tuple(
    (tag, re.compile(f"(?:{pattern})\\Z"), convert)
    for tag, pattern, convert in (
        ("null", "~|null|Null|NULL|", lambda text: None),
        ("bool", "true|True|TRUE|yes|Yes|YES|on|On|ON", lambda text: True),
        ("bool", "false|False|FALSE|no|No|NO|off|Off|OFF", lambda text: False),
        ("int", f"[-+]?{_DIGITS}", lambda text: int(text.replace("_", ""))),
        ("int", "0x[0-9a-fA-F]{1,64}", lambda text: int(text, 16)),
        (
            "float",
            rf"[-+]?(?:{_DIGITS}(?:\.[0-9_]*)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?",
            lambda text: float(text.replace("_", "")),
        ),
        ("float", r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)", lambda text: float(text.replace(".", ""))),
    )
)


@dataclass(frozen=True)
class Tree:
    """A scalar, a list of trees or a dict of them. Aliases share trees, so its size is counted, not built."""

    value: Any
    line: int  # in a mapping, that of its key
    size: int = 1
    depth: int = 0

    def child(self, key: Any) -> Tree | None:
        if isinstance(self.value, list):
            return self.value[key] if key in range(len(self.value)) else None
        children = self.value.items() if isinstance(self.value, dict) else ()
        return next((child for name, child in children if str(name) == str(key)), None)

    def to_data(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.to_data() for key, child in self.value.items()}
        return [child.to_data() for child in self.value] if isinstance(self.value, list) else self.value


class TreeBuilder:
    def __init__(self, text: str, name: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, Loader=yaml.SafeLoader)
        self._name = name
        self._anchors: dict[str, Tree] = {}
        self._values = 0

    def build(self) -> Tree:
        """The only document that is not empty. Raises ConfigError, or PyYAML's error for bad syntax."""
        root = Tree(None, 1)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                tree = self._tree(next(self._events), 0)
                if root.value is not None and tree.value is not None:
                    raise self._error(event, "a second YAML document starts here.", "Remove the '---' line.")
                root = root if tree.value is None else tree
        return root

    def _error(self, event: Any, message: str, fix: str = "") -> ConfigError:
        return file_error(f"{self._name}:{_line(event)}", message, fix)

    def _tree(self, event: Any, depth: int) -> Tree:
        if isinstance(event, yaml.AliasEvent):
            tree = self._aliased(event)
            self._count(event, tree.size, depth + tree.depth)
            return tree
        self._count(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            tree = Tree(self._scalar(event), _line(event))
        else:
            self._tag(event, ("map", "seq"))
            read = self._mapping if isinstance(event, yaml.MappingStartEvent) else self._sequence
            tree = _collection(read(depth + 1), _line(event))
        if event.anchor:
            self._anchors[event.anchor] = tree
        return tree

    def _count(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise self._error(event, f"the nesting is too deep: the limit is {MAX_DEPTH} levels.")
        if self._values > MAX_VALUES:
            raise self._error(
                event, f"with its aliases expanded, this passes the limit of {MAX_VALUES:,} values."
            )

    def _aliased(self, event: Any) -> Tree:
        if event.anchor not in self._anchors:
            raise self._error(
                event,
                f"the alias *{event.anchor} has no complete &{event.anchor} anchor above it."
                + near_matches(event.anchor, self._anchors),
                "Define the anchor first; or, if this is a scope pattern, put it in quotes.",
            )
        return self._anchors[event.anchor]

    def _tag(self, event: Any, allowed: tuple[str, ...]) -> str | None:
        tag = event.tag and event.tag.replace(_STANDARD_TAG, "!!")
        if tag and tag not in [f"!!{name}" for name in allowed]:
            raise self._error(event, f"the tag {tag} is not allowed: a config is plain data.", "Remove it.")
        return tag and tag[len("!!") :]

    def _scalar(self, event: Any) -> Any:
        tag = self._tag(event, ("str", "int", "float", "bool", "null"))
        advice = None if event.style else lookalike_advice(event.value)
        if advice:
            raise self._error(event, *advice)
        if tag == "str" or (event.style and not tag):
            return event.value
        for kind, pattern, convert in SCALARS:
            if tag in (None, kind) and pattern.match(event.value):
                return convert(event.value)
        if tag:
            raise self._error(event, f"{event.value[:80]!r} is not a valid !!{tag}.")
        return event.value

    def _items(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield event

    def _sequence(self, depth: int) -> list[Tree]:
        return [self._tree(event, depth) for event in self._items()]

    def _mapping(self, depth: int) -> dict[Any, Tree]:
        own: dict[Any, Tree] = {}
        merged: dict[Any, Tree] = {}
        lines: dict[str, int] = {}
        for event in self._items():
            key = self._key(event, depth)
            value = self._tree(next(self._events), depth)
            if str(key) in lines:
                fix = "Merge several anchors as <<: [*a, *b]." if key == "<<" else "Keep one of them."
                raise self._error(
                    event, f"the key {key!r} is repeated; it is also on line {lines[str(key)]}.", fix
                )
            lines[str(key)] = _line(event)
            if key == "<<":
                merged = self._merged(event, value)
            else:
                own[key] = replace(value, line=_line(event))
        return {**merged, **own}

    def _key(self, event: Any, depth: int) -> Any:
        """Text as it was written, so that the scopes `1.10` and `on` survive; only `7` becomes a number."""
        key = self._tree(event, depth).value
        if isinstance(key, (dict, list)):
            raise self._error(event, "a key must be text, not a list or a mapping.", "Put it in quotes.")
        text = getattr(event, "value", key)
        return key if type(key) is int and str(key) == text else text

    def _merged(self, event: Any, value: Tree) -> dict[Any, Tree]:
        merged: dict[Any, Tree] = {}
        for source in value.value if isinstance(value.value, list) else [value]:
            if not isinstance(source.value, dict):
                raise self._error(event, "<< merges a mapping or a list of mappings, as in <<: *defaults.")
            for key, child in source.value.items():
                merged.setdefault(key, child)
        return merged


def _line(event: Any) -> int:
    return event.start_mark.line + 1


def _collection(value: Any, line: int) -> Tree:
    children = list(value.values() if isinstance(value, dict) else value)
    depth = 1 + max((child.depth for child in children), default=0)
    return Tree(value, line, 1 + sum(child.size for child in children), depth)
