"""The one reader and writer of YAML, for strategies and jobs."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import Any

import yaml

from ipu_kit.errors import ConfigError, near_matches
from ipu_kit.strategy.validation import shown, validation_problems
from ipu_kit.strategy.yaml_text import file_error, read_text, syntax_advice
from ipu_kit.strategy.yaml_tree import SCALARS, Tree, TreeBuilder

__all__ = ["Document", "dump_yaml", "parse_yaml", "read_yaml", "select_config", "validation_problems"]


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
