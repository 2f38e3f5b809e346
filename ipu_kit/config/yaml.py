"""The one reader and writer of YAML, for strategies and jobs.

It builds plain data from PyYAML's parser events, within limits, and remembers each key's line. PyYAML's own
constructor has no limits, lets a repeated key win, and follows YAML 1.1, where `6e-5` is text, `010` is eight
and `1:30` is ninety.
"""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Callable

import yaml

from ipu_kit.config.validation import shown
from ipu_kit.errors import ConfigError, Problem, near_matches

MAX_BYTES = 256 * 1024

_LOOKALIKES = (
    ("[\u00a0\u2000-\u200a\u202f\u3000]", "a non-breaking or wide space", "Type an ordinary space instead."),
    ("[\u200b\u2060\ufeff]", "an invisible character (a zero-width space or byte-order mark)", "Delete it."),
    ("(?<!\\w)[\u2018\u2019\u201c-\u201e]", "a curly (smart) quote", "Type a straight quote instead."),
    ("[\u2013\u2212](?=\\d)", "a typographic dash or minus", "Type a plain '-' instead."),
)


def file_error(source: str, message: str, fix: str = "") -> ConfigError:
    problem = Problem("config", message, fix, source=source)
    return ConfigError(str(problem), [problem])


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a config file in UTF-8 or UTF-16, with line feeds for line ends."""
    if not isinstance(path, (str, os.PathLike)):
        raise file_error("", f"Expected the path of a file, got a {type(path).__name__}.")
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise file_error("", f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from None
    if len(raw) > MAX_BYTES:
        raise file_error(name, f"the file is too large: a config may have {MAX_BYTES // 1024} KiB.")
    encoding = _encoding(raw)
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise file_error(
            f"{name}:{line}", "the encoding is not UTF-8 or UTF-16.", "Save it as UTF-8."
        ) from None


def _encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in raw[:2]:
        return "utf-16-be" if raw[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def lookalike_advice(text: str) -> tuple[str, str] | None:
    """(message, fix) if `text` holds a character that only looks like YAML's syntax."""
    if not text.isascii():
        for pattern, what, fix in _LOOKALIKES:
            if re.search(pattern, text):
                return f"this line has {what}.", fix
    return None


def syntax_advice(line: str) -> tuple[str, str] | None:
    """(message, fix) for the usual reasons why a line does not parse."""
    code = re.split(r"(?:^|\s)#", line)[0]
    if "\t" in code or line.lstrip(" ").startswith("\t") or "\t#" in line:
        return "this line has a tab, which YAML does not allow here.", "Use spaces."
    pattern = re.search(r"(?:^\s*|[{,]\s*)(\*[\w-]*[*./][^\s:]*|\*)\s*:", code)
    if pattern:
        return "YAML reads a leading * as an alias.", f'Put the pattern in quotes: "{pattern[1]}".'
    return lookalike_advice(code)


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


class Document:
    """Plain `data` in which nothing is shared, so that it is safe to edit, and the lines it came from."""

    def __init__(self, name: str, tree: Tree) -> None:
        self.name = name
        self.data = tree.to_data()
        self._tree = tree

    def line_of(self, key_path: Sequence[Any]) -> int:
        """The line of a key, or else of the nearest key above it in `key_path` that the file has."""
        tree = self._tree
        for key in key_path:
            child = tree.child(key)
            if child is None:
                break
            tree = child
        return tree.line

    def source_of(self, key_path: Sequence[Any]) -> str:
        return f"{self.name}:{self.line_of(key_path)}"

    def section(self, key: Any) -> Document:
        """What a top-level key holds in the file, as a document; its data is None if the key is absent."""
        return Document(self.name, self._tree.child(key) or Tree(None, self._tree.line))


def read_yaml(path: str | os.PathLike[str]) -> Document:
    return parse_yaml(read_text(path), os.fspath(path))


def parse_yaml(text: str, name: str) -> Document:
    """Parse `text`, which messages call `name`."""
    try:
        return Document(name, TreeBuilder(text, name).build())
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        message = f"this line has the control character U+{error.character:04X}."
        raise file_error(f"{name}:{line}", message, "Delete it, and save the file as plain text.") from None
    except (ValueError, OverflowError):  # PyYAML passes any \U escape to chr()
        raise file_error(
            name, "an escape in double quotes is not a character.", "Use single quotes."
        ) from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> ConfigError:
    lines = text.split("\n")
    numbers = [min(mark.line, len(lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark]
    # The parser often stumbles one line after the cause.
    for number in (*numbers, max(numbers[0] - 1, 0)):
        advice = syntax_advice(lines[number])
        if advice:
            return file_error(f"{name}:{number + 1}", *advice)
    context = f" ({error.context}, from line {numbers[-1] + 1})" if error.context else ""
    fix = "Check the indentation, brackets and quotes, and that a space follows each colon."
    if "escape" in str(error.problem):
        fix = "Put text with backslashes in single quotes."
    return file_error(f"{name}:{numbers[0] + 1}", f"not valid YAML: {error.problem}{context}.", fix)


def select_config(document: Document, name: str | None, known_keys: Collection[str]) -> Document:
    """The config called `name`; or, without a name, the file itself, unless it holds named configs.

    `known_keys` are a config's top-level keys, by which the two kinds of file are told apart. The result's
    data is a dict.
    """
    data = _as_mapping(document).data
    named = {
        str(key): key
        for key, value in data.items()
        if key not in known_keys and isinstance(value, dict) and (name or any(k in known_keys for k in value))
    }
    if name is not None:
        if str(name) not in named:
            choices = f"Its configs are {', '.join(named)}." if named else "It has no named configs."
            raise file_error(
                document.name, f"no config is called {name!r}.{near_matches(name, named)} {choices}"
            )
        return document.section(named[str(name)])
    if named and not any(key in known_keys for key in data if key != "format_version"):
        message = f"this file holds named configs: {', '.join(named)}."
        raise file_error(document.name, message, "Choose one, with --config NAME or config='NAME'.")
    return document


def _as_mapping(document: Document) -> Document:
    if document.data is None:
        raise file_error(document.name, "the file is empty.")
    if not isinstance(document.data, dict):
        raise file_error(document.source_of([]), f"expected 'key: value' lines, got {shown(document.data)}.")
    return document


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that our reader, unlike YAML 1.1, takes for a number, and writes no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _tag, _pattern, _ in SCALARS:
    _Dumper.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", _pattern, None)


def dump_yaml(data: Any) -> str:
    """YAML that `parse_yaml` reads back as `data`, keys in their order."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False)
