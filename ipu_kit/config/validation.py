"""Turns pydantic's errors into problems that name the key, its line and the nearest valid spelling."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Callable, Literal, Protocol

from pydantic import BaseModel, ValidationError
from typing_extensions import Annotated, get_args, get_origin, get_type_hints, is_typeddict

from ipu_kit.errors import ConfigError, Problem, near_matches, raise_problems

_MOST_ERRORS = 50  # near matches are slow, and a file of nonsense should be refused quickly
_MOST_KEYS_LISTED = 12
_EXPECTED = {
    "bool_type": "true or false",
    "callable_type": "a function",
    "dict_type": "a mapping of keys to values",
    "finite_number": "a finite number",
    "float_type": "a number",
    "greater_than": "more than {gt:g}",
    "greater_than_equal": "at least {ge}",
    "int_type": "a whole number",
    "less_than": "less than {lt}",
    "less_than_equal": "at most {le}",
    "list_type": "a list",
    "literal_error": "{expected}",
    "model_type": "a mapping of keys to values",
    "string_too_short": "text that is not empty",
    "string_type": "text",
    "too_short": "at least {min_length} item(s)",
}
_QUOTED_SCALAR = re.compile(r"true|false|-?\d+(\.\d*)?(e-?\d+)?", re.IGNORECASE)
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlevel = 3


def shown(value: Any) -> str:
    """A user's value, short enough for a message."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge number"
    return "nothing" if value is None else _SHORT.repr(value)


def check_entries(entries: Iterable[tuple[Any, Any]], check: Callable[[Any, Any], Any]) -> dict[Any, Any]:
    """`check(key, value)` for each entry of a mapping. Its ValueErrors are raised together, each at its key."""
    checked = {}
    details: list[Any] = []
    for key, value in entries:
        try:
            checked[key] = check(key, value)
        except ValidationError as error:
            details += [{**detail, "loc": (str(key), *detail["loc"])} for detail in error.errors()]
        except ValueError as error:
            details.append(
                {"type": "value_error", "loc": (str(key),), "input": None, "ctx": {"error": error}}
            )
        if len(details) > _MOST_ERRORS:
            break
    if details:
        raise ValidationError.from_exception_data("options", details)
    return checked


class Sourced(Protocol):
    """Data that knows where each of its keys was written."""

    def source_of(self, key_path: Sequence[Any]) -> str: ...


def validation_problems(error: ValidationError, model: Any, document: Sourced | None = None) -> list[Problem]:
    """One problem for each error that validating against `model` gave, with its line in `document`.

    A model may have a class attribute `KEY_HINTS`, which maps keys that it refuses to what to do instead.
    """
    problems = []
    for detail in error.errors()[:_MOST_ERRORS]:
        path, owners, types = _locate(model, detail["loc"], unknown_last=detail["type"] == "extra_forbidden")
        source = document.source_of(path) if document else ""
        problems.append(Problem("config", _describe(detail, path, owners, types), source=source))
    if error.error_count() > _MOST_ERRORS:
        problems.append(Problem("config", f"Only the first {_MOST_ERRORS} problems are listed."))
    return list(dict.fromkeys(problems))


@contextmanager
def reported(model: Any, document: Sourced | None = None) -> Iterator[None]:
    """Raise one ConfigError for all that validation against `model` finds inside the block."""
    try:
        yield
    except ValidationError as error:
        try:
            raise_problems(validation_problems(error, model, document))
        except ConfigError as config_error:
            raise config_error from None  # keeps pydantic's own report out of the traceback


def _describe(detail: Mapping[str, Any], path: Sequence[Any], owners: list[Any], types: list[Any]) -> str:
    kind, value, context = detail["type"], detail["input"], detail.get("ctx", {})
    name = ".".join(map(str, path))
    if kind == "extra_forbidden":
        return _unknown_key(name, str(path[-1]), owners)
    if kind == "missing":
        return f"{name} is required."
    if kind == "value_error":
        text = str(context["error"])
    elif kind in _EXPECTED:
        text = f"expected {_EXPECTED[kind].format(**context)}, got {shown(value)}"
    else:
        text = f"{detail['msg'][:1].lower()}{detail['msg'][1:]}, got {shown(value)}"
    if not text.endswith((".", "?")):
        text += "."
    choices = [arg for type_ in types if get_origin(type_) is Literal for arg in get_args(type_)]
    if isinstance(value, str) and _QUOTED_SCALAR.fullmatch(value):
        if kind != "literal_error" or value.lower() in (str(choice).lower() for choice in choices):
            text += " That is text: remove the quotes."
    elif kind == "literal_error" and isinstance(value, str):
        text += near_matches(value.lower(), map(str, choices))
    return f"{name}: {text}" if name else text


def _unknown_key(name: str, key: str, owners: list[Any]) -> str:
    for owner in owners:
        if key in getattr(owner, "KEY_HINTS", {}):
            return f"{name} is not an option here: {owner.KEY_HINTS[key]}."
    known = [field for owner in owners for field in field_types(owner)]
    advice = " Put a space after the colon." if ":" in key else near_matches(key, known)
    if not advice and 0 < len(known) <= _MOST_KEYS_LISTED:
        advice = f" The keys are {', '.join(known)}."
    return f"unknown key {name!r}.{advice}"


def _locate(model: Any, loc: Sequence[Any], unknown_last: bool) -> tuple[list[Any], list[Any], list[Any]]:
    """The key path in `loc`, without pydantic's labels, and the types that hold and describe its last key."""
    path: list[Any] = []
    owners: list[Any] = []
    types = alternatives(model)
    for position, part in enumerate(loc, 1):
        children = [member for type_ in types for member in alternatives(child_type(type_, part))]
        is_label = part == "[key]" or (not children and len(types) > 1)
        if not is_label or (unknown_last and position == len(loc)):
            path.append(part)
            owners, types = types, children
    return path, owners, types


def alternatives(type_: Any) -> list[Any]:
    """The alternatives of a type, with None and annotations taken off."""
    origin = get_origin(type_)
    if origin is Annotated:
        return alternatives(get_args(type_)[0])
    if origin is not None and "Union" in str(origin):
        return [member for argument in get_args(type_) for member in alternatives(argument)]
    return [] if type_ in (None, type(None)) else [type_]


def child_type(type_: Any, key: Any) -> Any:
    """The type of `type_[key]`, or None if it has no such key."""
    origin = get_origin(type_)
    if origin is dict or (origin is list and isinstance(key, int)):
        return get_args(type_)[-1]
    return field_types(type_).get(key)


def field_types(type_: Any) -> dict[str, Any]:
    """The keys of a model or a TypedDict, with their types; empty for any other type."""
    if get_origin(type_) is None and isinstance(type_, type) and issubclass(type_, BaseModel):
        return {field.alias or name: field.annotation for name, field in type_.model_fields.items()}
    return get_type_hints(type_) if is_typeddict(type_) else {}
