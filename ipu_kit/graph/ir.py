"""The graph that capture produces and that every pass takes and returns.

A pass leaves its argument as it was: it builds on `graph.copy()`, and replaces nodes instead of editing them.
What it cannot handle it appends to `problems`, and it carries on, so that `check` can list everything at once.
"""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ipu_kit.errors import Problem, ProblemKind
from ipu_kit.graph.state import StateEntry

# It begins the name of a port that the session feeds or reads itself, and that the user never sees.
INTERNAL_PORT = "@"
GUARD_PORT = f"{INTERNAL_PORT}guard "  # and a number: an output that is 0 if the run went the example's way
WRITTEN_PORT = f"{INTERNAL_PORT}written "  # and an input's name: an output with what forward left in it


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> TensorType:
        return cls(array.dtype, array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"


@dataclass(frozen=True, eq=False)
class Scope:
    """One entry into a module or a named block. A module that is called twice has two.

    Each link adds at most one component to its parent's path, so `encoder.layer.3` is three links below the
    root. A link with no name only carries settings, as `ipu_shard_guard` makes.
    """

    name: str = ""
    parent: Scope | None = None
    # Those given in code, as validated by `strategy.scope_settings`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # The module's `named_modules()` paths. Patterns match these as well as `path`, from which they differ
    # inside a named block and for a shared module.
    module_paths: tuple[tuple[str, ...], ...] = ()

    def chain(self) -> list[Scope]:
        """The links from the root down to this one."""
        return [self] if self.parent is None else [*self.parent.chain(), self]

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(link.name for link in self.chain() if link.name)

    def __str__(self) -> str:
        return ".".join(self.path)


@dataclass(frozen=True)
class Placement:
    ipu: int = 0  # within one replica
    stage: int | None = None
    chunk_id: int | None = None


@dataclass(frozen=True, eq=False)
class Node:
    """One operator. An omitted optional input or output is the empty string.

    Attribute values are int, float, str, NumPy arrays or lists of the first three. PopART's own attributes,
    such as `__available_memory`, are among them; its IPU and stage attributes are written from `placement`.
    """

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    scope: Scope = field(default_factory=Scope)
    source: str = ""  # file:line, where known
    # The scope settings in force here, cuts aside. Filled by `scope_settings.resolve_settings`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    placement: Placement = Placement()
    # How many of the graph's `scopes` had been entered by then, where known. It orders the empty ones.
    scopes_before: int = 0

    def problem(self, kind: ProblemKind, message: str, fix: str = "") -> Problem:
        return Problem(kind, message, fix, str(self.scope), self.source)


@dataclass(frozen=True)
class Port:
    """An input or an output as the user sees it."""

    name: str
    tensor: str
    host_dtype: str  # the model's own, such as "int64" or "bfloat16"; the tensor's may be narrower

    @property
    def is_internal(self) -> bool:
        return self.name.startswith(INTERNAL_PORT)


@dataclass(frozen=True)
class Weight:
    """An initializer."""

    # May share memory with the user's model, so never write to it. It may be wider than the tensor's type, to
    # which it is cast on export. None if the model is on the meta device.
    value: np.ndarray | None
    trainable: bool


@dataclass
class Graph:
    """One micro-batch of the model. Every tensor is an input, a constant, a weight or a node's output."""

    nodes: list[Node] = field(default_factory=list)  # in program order
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    # Inputs, constants and weights always have a type. After lowering, so does every other tensor, except
    # downstream of a problem.
    types: dict[str, TensorType] = field(default_factory=dict)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    state: dict[str, StateEntry] = field(default_factory=dict)  # by the model's own names, in its order
    scopes: list[Scope] = field(default_factory=list)  # all that were entered, in order, empty ones too
    # Module paths that were never entered. A pattern that matches only these is no typing mistake.
    idle_paths: list[tuple[str, ...]] = field(default_factory=list)
    opset: int = 17
    training: bool = False
    loss: str | None = None  # a one-element tensor, also among the outputs as "loss"
    # What a run is told if a value guard fails, by the name of its output, in program order.
    guards: dict[str, Problem] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def copy(self) -> Graph:
        """A graph with containers of its own. The nodes and arrays in them are shared."""
        return Graph(**{item.name: copy.copy(getattr(self, item.name)) for item in fields(self)})

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def consumers(self) -> dict[str, list[Node]]:
        """The readers of each tensor, in program order; an empty list for any other name."""
        readers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(filter(None, node.inputs)):
                readers[name].append(node)
        return readers

    def upstream(self, tensors: Iterable[str]) -> set[str]:
        """`tensors`, and all that they are computed from."""
        reached = set(tensors)
        for node in reversed(self.nodes):
            if not reached.isdisjoint(node.outputs):
                reached.update(filter(None, node.inputs))
        return reached

    def downstream(self, tensors: Iterable[str]) -> set[str]:
        """`tensors`, and all that are computed from them."""
        reached = set(tensors)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(filter(None, node.outputs))
        return reached

    def data_nodes(self) -> Iterator[Node]:
        """The nodes that depend on an input, rather than on weights and constants alone."""
        streamed = {port.tensor for port in self.inputs}
        for node in self.nodes:
            if not streamed.isdisjoint(node.inputs):
                streamed.update(filter(None, node.outputs))
                yield node
