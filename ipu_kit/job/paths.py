"""Makes a job's paths absolute, and notices those that lead nowhere."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ipu_kit.errors import near_matches
from ipu_kit.job.overrides import KeyPath

# `*` is any key. A "file" or "folder" must exist, and so must "rows", which are either, and "code", which is a
# factory. A "name" may be a folder. An "input" is checked by the command that reads it.
_PATH_KEYS = {
    "model.onnx": "file",
    "model.bundle": "folder",
    "model.hf": "name",
    "generate.tokenizer": "name",
    "data.tokenizer": "name",
    "data.train": "rows",
    "data.eval": "rows",
    "data.*.file": "rows",
    "data.collate_fn": "code",
    "data.collate_fn.function": "code",
    "train.metrics.*.factory": "code",
    "train.init_from": "input",
    "data.*.factory": "code",
    "*.factory": "code",
    "train.output_dir": "output",
    "*.cache_path": "output",
    "*.profile_dir": "output",
    "*.dump_dir": "output",
    "*.custom_ops.*.library": "name",
}
_EXISTS: dict[str, Callable[[Any], bool]] = {
    "file": os.path.isfile,
    "rows": lambda path: os.path.isfile(path) or os.path.isdir(path),
    "code": os.path.isfile,
    "folder": os.path.isdir,
}


def anchor_paths(job: dict[str, Any], folder: Path, typed: Sequence[KeyPath]) -> dict[KeyPath, str]:
    """Edit the plain data of a job that lies in `folder`. Returns what is wrong, by key path.

    The key paths in `typed` come from the command line. They start from the current folder, as the shell's
    completion does, unless they are inputs that only `folder` has.
    """
    faults = {}
    for pattern, kind in _PATH_KEYS.items():
        for key_path, holder in _find(job, pattern.split(".")):
            text = holder[key_path[-1]]
            name, colon, function = text.rpartition(":") if kind == "code" else (text, "", "")
            if "args" in key_path or (kind == "code" and not name.endswith(".py")):
                continue
            if not name or "\0" in name:
                faults[key_path] = f"{name!r} is not a path."
                continue
            is_typed = any(key_path[: len(path)] == path for path in typed)
            starts = [Path.cwd(), folder] if is_typed else [folder]
            places = [os.path.abspath(start / os.path.expanduser(name)) for start in starts]
            found = next((place for place in places if os.path.exists(place) and kind != "output"), None)
            if found or kind != "name":
                holder[key_path[-1]] = (found or places[0]) + colon + function
            if kind in _EXISTS and not (found and _EXISTS[kind](found)):
                faults[key_path] = _not_there([Path(place) for place in places], kind)
    return faults


def _find(holder: Any, pattern: list[str], above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The key paths that match `pattern` and hold text, each with the mapping that has its last key."""
    if not isinstance(holder, (dict, list)):
        return
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if pattern[0] not in ("*", key):
            continue
        if len(pattern) > 1:
            yield from _find(value, pattern[1:], (*above, key))
        elif isinstance(value, str):
            yield (*above, key), holder


def _not_there(places: list[Path], kind: str) -> str:
    name, neighbours = places[0].name, set()
    for place in places:
        with suppress(OSError):
            neighbours.update(os.listdir(place.parent))
    hint = near_matches(name, sorted(neighbours - {name}))
    tried = " or ".join(map(str, dict.fromkeys(places)))
    return f"there is no {'folder' if kind == 'folder' else 'file'} {tried}.{hint}"
