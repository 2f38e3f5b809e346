"""`dotted.key=value` arguments, each read as the type of the field that it sets."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, List, Literal, Tuple, get_args, get_origin

from ipu_kit.config.validation import alternatives, child_type, field_types
from ipu_kit.config.yaml import parse_yaml
from ipu_kit.errors import ConfigError
from ipu_kit.job.schema import Job

KeyPath = Tuple[Any, ...]

_MOST_COMPONENTS = 64
# Setting one key of a group takes the others out of the file's section.
_RIVALS = {
    "train": ("epochs", "steps"),
    "schedule": ("warmup_steps", "warmup_ratio"),
    "data": ("builtin", "factory"),
}


def apply_overrides(job: dict[str, Any], overrides: Sequence[str]) -> tuple[list[KeyPath], list[str]]:
    """Edit the plain data of a job. Returns the key paths that were set, and what could not be applied."""
    paths: list[KeyPath] = []
    faults = []
    for override in overrides:
        try:
            path, value = _parse(override)
            holder = _assign(job, path, value)
        except ConfigError as error:
            faults.append(str(error))
            continue
        if len(path) == 2 and path[1] in _RIVALS.get(path[0], ()) and value is not None:
            for rival in _RIVALS[path[0]]:
                if rival != path[1] and (path[0], rival) not in paths:
                    holder.pop(rival, None)
        paths.append(path)
    return paths, faults


def _parse(override: str) -> tuple[KeyPath, Any]:
    key, equals, text = override.partition("=")
    parts = key.strip().split(".")
    if not (equals and all(parts) and len(parts) <= _MOST_COMPONENTS):
        raise ConfigError(f"{override!r} is no override. Write it like train.epochs=3, with no spaces.")
    path, types = _resolve(parts, is_mapping=text.lstrip().startswith("{"))
    if path[0] == "optimizer" and path[-1] == "betas":
        types = [List[float]]  # Its type is the optimizer's to know, not the schema's.
    return path, _value(key, text, types)


def _resolve(parts: list[str], is_mapping: bool) -> tuple[KeyPath, list[Any]]:
    """The keys that `parts` spell, some of which hold dots themselves, and the types of the last one."""
    path: list[Any] = []
    types = [Job]
    while parts:
        count = max((_key_length(type_, parts, is_mapping) for type_ in types), default=1)
        key: Any = ".".join(parts[:count])
        if key.isdecimal() and any(get_origin(type_) is list for type_ in types):
            key = int(key)
        path.append(key)
        types = [member for type_ in types for member in alternatives(child_type(type_, key))]
        parts = parts[count:]
    return tuple(path), types


def _key_length(type_: Any, parts: list[str], is_mapping: bool) -> int:
    """How many of `parts` make up the next key within `type_`."""
    if get_origin(type_) is not dict:
        fields = field_types(type_)
        return next((count for count in range(len(parts), 1, -1) if ".".join(parts[:count]) in fields), 1)
    item = get_args(type_)[1]
    settings = field_types(item)
    if not settings:
        return 1 if item is Any else len(parts)
    # A pattern, then a setting: `blocks.2` and `ipu`. The pattern may hold a setting's name too.
    starts = [index for index, part in enumerate(parts) if index and part in settings]
    if starts and not (is_mapping and not _holds_mapping(settings[parts[starts[-1]]])):
        return starts[-1]
    return len(parts) if is_mapping else max(1, len(parts) - 1)


def _holds_mapping(type_: Any) -> bool:
    return any(get_origin(member) is dict or field_types(member) for member in alternatives(type_))


def _value(key: str, text: str, types: list[Any]) -> Any:
    is_structure = text.lstrip().startswith(("{", "["))
    is_text = all(map(_is_text, types)) or (not is_structure and all(map(_has_shorthand, types)))
    if types and is_text and not re.fullmatch(r"null|~|'.*'|\".*\"", text):
        return text
    takes_list = any(get_origin(type_) is list for type_ in types)
    if takes_list and not is_structure and text not in ("null", "~") and ("," in text or len(types) == 1):
        text = f"[{text}]"
    elif not is_structure and not text.startswith(("'", '"')) and re.search(r"^[*&!%@`|>#]|:\s|\s#", text):
        return text  # YAML would read these as markup, and a pattern such as **.bias is plain text.
    return parse_yaml(text, key).data


def _is_text(type_: Any) -> bool:
    return type_ is str or (get_origin(type_) is Literal and all(isinstance(a, str) for a in get_args(type_)))


def _has_shorthand(type_: Any) -> bool:
    return bool(getattr(type_, "shorthand", None))


def _assign(job: dict[str, Any], path: KeyPath, value: Any) -> Any:
    """Set `path`, and return the mapping or list that holds its last key."""
    holder: Any = job
    types = [Job]
    for depth, key in enumerate(path):
        key = _own_key(holder, key, ".".join(map(str, path[:depth])))
        if depth == len(path) - 1:
            holder[key] = value
            break
        types = [member for type_ in types for member in alternatives(child_type(type_, path[depth]))]
        child = holder[key] if isinstance(holder, list) else holder.get(key)
        if isinstance(child, str) and types and _has_shorthand(types[0]):
            child = {types[0].shorthand: child}
        holder[key] = holder = {} if child is None else child
    return holder


def _own_key(holder: Any, key: Any, place: str) -> Any:
    """`key` as `holder` spells it: an index of a list, or a key that the file wrote as a number."""
    if isinstance(holder, dict):
        return next((own for own in holder if str(own) == str(key)), key)
    if not isinstance(holder, list):
        raise ConfigError(f"{place} is {holder!r}, which has no key {key!r}. Set {place} as a whole.")
    if not (str(key).isdecimal() and int(key) < len(holder)):
        raise ConfigError(
            f"{place} is a list of {len(holder)}, which has no item {key!r}. They count from 0."
        )
    return int(key)
