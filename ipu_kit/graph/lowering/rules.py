"""The table of operators, and what a rule may ask about the node that it lowers.

A rule takes a `Site`, the node's inputs by position (None if omitted) and its attributes by keyword, so an
attribute that a later opset turned into an input is one parameter. An attribute that the rule does not name is
refused. It returns a tensor, or a tuple of them if there are several outputs. A list is an ONNX sequence.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Callable, Protocol, TypeVar

import numpy as np
import numpy.typing as npt
from onnx import NodeProto

from ipu_kit.graph.dtypes import Unsupported
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Node
from ipu_kit.graph.lowering.compile_time import evaluate
from ipu_kit.graph.lowering.value import Value

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    attributes: frozenset[str] | None  # None if it takes any
    note: str  # its limits, for the manual


RULES: dict[str, Rule] = {}


def rule(*ops: str, note: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        signature = inspect.getfullargspec(function)
        attributes = None if signature.varkw else frozenset(signature.args[1:] + signature.kwonlyargs)
        RULES.update(dict.fromkeys(ops, Rule(function, attributes, note)))
        return function

    return register


class Context(Protocol):
    """What a rule may ask of the walk that applies it."""

    emitter: Emitter
    opset: int

    def is_read(self, name: str) -> bool: ...

    def run_body(
        self,
        nodes: Iterable[NodeProto],
        arguments: dict[str, Any],
        outputs: Sequence[str],
        opset: int | None = None,
    ) -> list[Any]: ...


@dataclass(frozen=True)
class Site:
    node: Node
    walk: Context

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def opset(self) -> int:
        return self.walk.opset

    @property
    def training(self) -> bool:
        return self.walk.emitter.graph.training

    def wants(self, output: int) -> bool:
        """Whether anything reads this output."""
        return output < len(self.node.outputs) and self.walk.is_read(self.node.outputs[output])

    def constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Value:
        return self.value(self.walk.emitter.constant(np.asarray(value, dtype)))

    def value(self, name: str) -> Value:
        return Value(self.walk.emitter, name)


def known(value: Value, role: str) -> np.ndarray:
    """The value of a tensor that must be known at compile time."""
    return evaluate(value.emitter, value.name, role)


def ints(value: Value | Sequence[int] | None, role: str) -> list[int]:
    """A list of integers, from an attribute or from the input that replaced it; empty if there is neither."""
    return [int(item) for item in (known(value, role).ravel() if isinstance(value, Value) else value or ())]


def number(value: Value | float, role: str) -> Any:
    return known(value, role).item() if isinstance(value, Value) else value


def choice(name: str, value: Any, options: Sequence[Any]) -> None:
    if value not in options:
        raise Unsupported(f"{name}={value!r} is not supported.", f"Use {' or '.join(map(repr, options))}.")
