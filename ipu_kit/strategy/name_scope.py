"""Named blocks and placement, written in a model's own code."""

from __future__ import annotations

import functools
import json
import types
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Callable, TypeVar, cast

from ipu_kit.config.validation import shown
from ipu_kit.errors import ConfigError
from ipu_kit.strategy.scope_patterns import split_path
from ipu_kit.strategy.scope_recorder import ACTIVE_RECORDER
from ipu_kit.strategy.scope_settings import validate_settings

# Followed by a scope's path, it is the key of that scope's settings among a node's outline attributes.
BUILDER_KEY_PREFIX = "ipu_kit:"

CallableT = TypeVar("CallableT", bound=Callable[..., Any])


class NameScopeHelper:
    """A `with` block that appends `name` to the scope path and gives its operators `settings`.

    It does nothing in eager PyTorch. Around a PopART Builder's calls, pass `builder`.
    """

    def __init__(self, name: str = "", *, builder: Any = None, **settings: Any) -> None:
        if not isinstance(name, str):
            raise ConfigError(f"A scope's name must be text, got {shown(name)}.")
        self.name = name
        self.settings = validate_settings(settings)
        self._components = split_path(name)
        self._builder = builder
        self._open: list[ExitStack] = []
        if builder is None:
            return
        if not hasattr(builder, "nameScope"):
            raise ConfigError(f"builder must be a PopART Builder, got {shown(builder)}.")
        if self.settings and not self._components:
            raise ConfigError("A Builder keeps settings under the scope's name, so give this scope one.")

    def __enter__(self) -> NameScopeHelper:
        with ExitStack() as stack:
            if self._builder is None:
                self._enter_recorder(stack)
            else:
                self._enter_builder(stack)
            self._open.append(stack.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.pop().close()

    def _enter_recorder(self, stack: ExitStack) -> None:
        recorder = ACTIVE_RECORDER.get()
        if recorder is None or not (self._components or self.settings):
            return
        names = self._components or ("",)
        for depth, name in enumerate(names, 1):
            recorder.enter(name, self.settings if depth == len(names) else {})
            stack.callback(recorder.exit)

    def _enter_builder(self, stack: ExitStack) -> None:
        for name in self._components:
            stack.enter_context(self._builder.nameScope(name))
        if self.settings:
            # Nested outline attributes merge, and the outer value wins, so each scope needs its own key.
            key = BUILDER_KEY_PREFIX + self._builder.getNameScope().strip("/")
            stack.enter_context(self._builder.outlineAttributes({key: json.dumps(self.settings)}))


def ipu_shard_guard(index: int | None = -1, stage: int | None = -1) -> NameScopeHelper:
    """A `with` block that cuts to IPU `index` and pipeline stage `stage`. -1 means not given."""
    return NameScopeHelper(**_cut(index, stage))


def set_ipu_shard(call_func: CallableT, index: int | None = -1, stage: int | None = -1) -> CallableT:
    """Make every call of a function or a torch module run under `ipu_shard_guard(index, stage)`.

    A module is changed in place and returned, with its class and its state-dict names as they were.
    """
    settings = _cut(index, stage)
    if not callable(call_func) or isinstance(call_func, type):
        raise ConfigError(f"set_ipu_shard takes a function or a module instance, got {shown(call_func)}.")
    if not hasattr(call_func, "named_modules"):
        return cast(CallableT, _PlacedCall(call_func, settings))
    module: Any = call_func
    module.forward = _PlacedCall(_own_forward(module), settings)
    return call_func


def _cut(index: Any, stage: Any) -> dict[str, Any]:
    given = {"ipu": index, "stage": stage}
    return validate_settings({name: value for name, value in given.items() if value != -1})


def _own_forward(module: Any) -> Callable[..., Any]:
    """The module's forward without any earlier placement, in a form that follows it through a deep copy."""
    if "forward" in vars(module):
        return module.forward.__wrapped__ if isinstance(module.forward, _PlacedCall) else module.forward
    forward = type(module).forward
    if forward.__name__ == "_forward_unimplemented":
        raise ConfigError(
            f"A {type(module).__name__} is never called, so set_ipu_shard cannot place it. "
            "Place its first child instead: the cut lasts until the next one."
        )
    return functools.partial(forward, module)


class _PlacedCall:
    """A class rather than a closure, so that a model that holds one can be copied and pickled."""

    __wrapped__: Callable[..., Any]

    def __init__(self, call: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, call, updated=())
        self._settings = settings

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE_RECORDER.get() is None:
            return self.__wrapped__(*args, **kwargs)
        with NameScopeHelper(**self._settings):
            return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)
