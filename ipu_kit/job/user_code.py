"""Finds and calls the functions that a job names, and reports their failures by file and line."""

from __future__ import annotations

import copy
import hashlib
import importlib
import importlib.util
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

from ipu_kit.errors import ConfigError, IpuKitError, ModelError, near_matches

_LIBRARY_FOLDERS = (
    "<",
    str(Path(__file__).parents[1]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
)


def call_factory(key: str, reference: str, args: Mapping[str, Any]) -> Any:
    """Call `file.py:function` or `module:function`, which the job's section `key` names."""
    function = find_function(f"{key}.factory", reference)
    _check_arguments(key, function, args)
    with blamed_on(f"{key}.factory"):
        return function(**copy.deepcopy(dict(args)))


def optional_module(name: str, needed_by: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(
            f"{needed_by} needs {name.partition('.')[0]} ({error}). Install ipu_kit's `{extra}` extra, or export a "
            "bundle on a machine that has it."
        ) from None


@contextmanager
def blamed_on(culprit: str) -> Iterator[None]:
    """Turn whatever the user's code raises into a ModelError."""
    try:
        yield
    except IpuKitError:
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(f"{culprit} failed{_place(error)} with {type(error).__name__}: {error}") from error


def _place(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""


def find_function(key: str, reference: str) -> Callable[..., Any]:
    home, _, name = reference.rpartition(":")
    with blamed_on(f"{key}: loading {home}"):
        found: Any = _load_file(Path(home)) if home.endswith(".py") else _import(key, home)
    for part in name.split("."):
        if not hasattr(found, part):
            raise ConfigError(f"{key}: {home} has no {name!r}.{near_matches(part, dir(found))}")
        found = getattr(found, part)
    if not callable(found):
        raise ConfigError(f"{key}: {name!r} in {home} cannot be called. Name a function or a class.")
    return found


def _import(key: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"{key}: there is no module {name!r}. Install it, or name a file, as in model.py:build."
        ) from None


def _load_file(path: Path) -> ModuleType:
    # As when the file runs as a script, it can import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    name = _module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _module_name(path: Path) -> str:
    """The file's own name, by which a spawned worker can import it, unless another module has that name."""
    holder = sys.modules.get(path.stem)
    if holder is None or getattr(holder, "__file__", None) == str(path):
        return path.stem
    return f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _check_arguments(key: str, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # Native functions have no signature.
        return
    try:
        signature.bind(**args)
    except TypeError as error:
        known = signature.parameters
        hints = "".join(near_matches(name, known) for name in args if name not in known)
        raise ConfigError(
            f"{key}.args do not fit the factory: {error}. It takes {', '.join(known) or 'none'}.{hints}"
        ) from None
