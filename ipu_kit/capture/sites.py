"""Where in the model each operator runs: its scope and its line of source."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath
from types import FrameType
from typing import Any

import torch

from ipu_kit.graph.ir import Scope
from ipu_kit.strategy.scope_recorder import ACTIVE_RECORDER

_TORCH = os.path.dirname(torch.__file__) + os.sep
_CAPTURE = os.path.dirname(__file__) + os.sep
_ENTRY = os.path.join(_CAPTURE, "torch_module.py")


def model_frames() -> Iterator[FrameType]:
    """The frames of the running forward or loss, innermost first, torch's own included."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != _ENTRY:
        if not frame.f_code.co_filename.startswith(_CAPTURE):
            yield frame
        frame = frame.f_back


def is_torch_file(filename: str) -> bool:
    return filename.startswith(_TORCH)


def is_library_file(filename: str) -> bool:
    return is_torch_file(filename) or not {"site-packages", "dist-packages"}.isdisjoint(
        PurePath(filename).parts
    )


def is_model_file(filename: str) -> bool:
    return not filename.startswith((_TORCH, _CAPTURE)) and filename != contextlib.__file__


def source_line() -> str:
    """The innermost line of the model that is not torch's; empty for a model made of stock layers alone."""
    frame = next((frame for frame in model_frames() if is_model_file(frame.f_code.co_filename)), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def forward_line(module: torch.nn.Module) -> str:
    """Where the module's forward begins."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


@dataclass(eq=False)
class Link:
    """A Scope in the making."""

    name: str = ""
    parent: Link | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    module_path: tuple[str, ...] | None = None
    entered: bool = True  # False for a container, such as a ModuleList, that is only passed through
    last_child: Link | None = None

    def __str__(self) -> str:
        return ".".join(filter(None, [str(self.parent or ""), self.name]))


@dataclass(frozen=True)
class _Entry:
    link: Link
    module_path: tuple[str, ...]  # of the innermost module
    module: torch.nn.Module | None = None


class ScopeTracker:
    """Records entries into modules, through hooks, and into named blocks, as the active scope recorder."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._root = root
        self._modules = {
            tuple(path.split(".")) if path else (): module
            for path, module in root.named_modules(remove_duplicate=False)
        }
        self._paths: dict[int, list[tuple[str, ...]]] = defaultdict(list)
        for path, module in self._modules.items():
            self._paths[id(module)].append(path)
        self._calls: Counter[tuple[str, ...]] = Counter()
        self._links = [Link(module_path=())]
        self._stack = [_Entry(self._links[0], ())]

    @property
    def current(self) -> Link:
        return self._stack[-1].link

    @property
    def entries(self) -> int:
        """How many scopes have been entered so far."""
        return len(self._links)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as cleanup:
            for module in self._root.modules():
                if module is not self._root:
                    cleanup.enter_context(module.register_forward_pre_hook(self._enter_module, prepend=True))
                    cleanup.enter_context(module.register_forward_hook(self._exit_module))
            cleanup.callback(ACTIVE_RECORDER.reset, ACTIVE_RECORDER.set(self))
            yield

    def enter(self, name: str, settings: Mapping[str, Any]) -> None:
        link = self.current
        for component in name.replace("/", ".").split("."):
            link = self._add(Link(component, link))
        link.settings = dict(settings)
        self._stack.append(_Entry(link, self._stack[-1].module_path))

    def exit(self) -> None:
        self._leave(None)

    def _enter_module(self, module: torch.nn.Module, _: Any) -> None:
        outer = self._stack[-1].module_path
        # Of a shared module's paths, the nearest to the caller; among equals each takes its turn.
        path = min(self._paths[id(module)], key=lambda path: (-_shared(path[:-1], outer), self._calls[path]))
        self._calls[path] += 1
        link = self.current
        for depth in range(_shared(path[:-1], outer) + 1, len(path)):
            link = self._container(link, path[:depth])
        self._stack.append(_Entry(self._add(Link(path[-1], link, module_path=path)), path, module))

    def _exit_module(self, module: torch.nn.Module, *_: Any) -> None:
        self._leave(module)

    def _leave(self, module: torch.nn.Module | None) -> None:
        # Inner modules are still on the stack if they raised an error that the model caught.
        while len(self._stack) > 1 and self._stack.pop().module is not module:
            pass

    def _container(self, parent: Link, path: tuple[str, ...]) -> Link:
        """A loop over a ModuleList enters it once, not once for each layer."""
        last = parent.last_child
        if last is not None and not last.entered and last.module_path == path:
            return last
        return self._add(Link(path[-1], parent, module_path=path, entered=False))

    def _add(self, link: Link) -> Link:
        if link.parent is not None and link.module_path is not None:
            link.parent.last_child = link
        self._links.append(link)
        return link

    def scopes(self) -> dict[Link, Scope]:
        """The finished scopes, in the order of entry."""
        visited = {link.module_path for link in self._links}
        scopes: dict[Link, Scope] = {}
        for link in self._links:
            paths: tuple[tuple[str, ...], ...] = ()
            if link.module_path is not None:
                aliases = self._paths[id(self._modules[link.module_path])]
                paths = (link.module_path, *(path for path in aliases if path not in visited))
            parent = None if link.parent is None else scopes[link.parent]
            scopes[link] = Scope(link.name, parent, link.settings, paths)
        return scopes

    def idle_paths(self) -> list[tuple[str, ...]]:
        used = {id(self._modules[link.module_path]) for link in self._links if link.module_path is not None}
        return [path for path, module in self._modules.items() if id(module) not in used]


def _shared(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    """The length of their common beginning."""
    differences = (depth for depth, (one, other) in enumerate(zip(first, second)) if one != other)
    return next(differences, min(len(first), len(second)))
