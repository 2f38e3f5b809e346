"""Blocks: the marks in a model that place it on IPUs. They do nothing outside a compile."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from ipu_kit.poptorch._impl import TRACE
from ipu_kit.poptorch.poptorch_core import Error


class Block(torch.nn.Module):
    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        super().__init__()
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        if trace := TRACE.get():
            trace.restart_block_names()

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        if trace := TRACE.get():
            trace.begin_block(user_id, ipu_id)

    def __enter__(self) -> None:
        Block.start(self._user_id, self._ipu_id)

    def __exit__(self, *_: object) -> None:
        if trace := TRACE.get():
            trace.end_block()


class _BlockHook:
    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    def __call__(self, *_: object) -> None:
        if trace := TRACE.get():
            name = trace.hook_names.get(id(self)) or self._user_id or trace.next_block_name()
            trace.hook_names[id(self)] = name
            trace.begin_block(name, self._ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class _FunctionBlock(Block):
    def __init__(self, function: Callable[..., Any], user_id: str | None, ipu_id: int | None) -> None:
        super().__init__(user_id, ipu_id)
        self._function = function
        self.register_forward_pre_hook(_BlockHook(user_id, ipu_id))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def _block_hooks(module: torch.nn.Module) -> dict[int, _BlockHook]:
    return {key: hook for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _BlockHook)}


def BeginBlock(layer_to_call: Any, user_id: str | None = None, ipu_id: int | None = None) -> torch.nn.Module:
    """The block begins at each call of the layer, and lasts until the next block."""
    if not callable(layer_to_call):
        raise Error(f"BeginBlock takes a module or a function, not {type(layer_to_call).__name__}.")
    if not isinstance(layer_to_call, torch.nn.Module):
        return _FunctionBlock(layer_to_call, user_id, ipu_id)
    if _block_hooks(layer_to_call):
        raise Error("This module begins a block already. Call poptorch.removeBlocks on it first.")
    layer_to_call.register_forward_pre_hook(_BlockHook(user_id, ipu_id))
    return layer_to_call


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return in_block

    return decorate


def removeBlocks(module: torch.nn.Module) -> None:
    for each in module.modules():
        for key in _block_hooks(each):
            del each._forward_pre_hooks[key]


def module_repr(m: torch.nn.Module) -> str:
    """The module as torch prints it, with each BeginBlock before its layer."""
    lines = m.extra_repr().splitlines()
    lines += (f"({name}): {module_repr(child)}" for name, child in m._modules.items() if child is not None)
    body = "\n".join(lines)
    if len(lines) > 1 or m._modules:
        body = "\n" + textwrap.indent(body, "  ") + "\n"
    return " ".join([*map(repr, _block_hooks(m).values()), f"{m._get_name()}({body})"])
