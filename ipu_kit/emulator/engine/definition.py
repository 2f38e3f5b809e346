"""How an operator is defined: one function that checks a node, and returns its output types and its kernel."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping, NoReturn, Sequence

import numpy as np

from ipu_kit.emulator.engine.model import Graph, GraphOptions, Node, TensorType
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.spec import GRAPHCORE_DOMAIN, ONNX_DOMAIN

FUSED_DOMAIN = "ipu_kit.fused"

_REQUIRED: Any = object()


class Stacking(enum.Enum):
    """How a kernel runs several micro-batches at once, stacked on a new leading axis."""

    LOOP = enum.auto()  # it cannot: call it once for each
    BROADCAST = enum.auto()  # it broadcasts its inputs against each other
    ROWS = enum.auto()  # it treats the rows of its first input independently
    FIRST = enum.auto()  # it accepts the leading axis on its first input, and on no other
    ALL = enum.auto()  # it accepts the leading axis if every input has it
    OWN = enum.auto()  # it was built for exactly the inputs in `Call.stacked`


@dataclass
class Kernel:
    """`run` takes the node's inputs in their storage types, None for a blank one, and returns one tensor per type."""

    run: Callable[..., Any]
    types: Sequence[TensorType]
    stacking: Stacking = Stacking.LOOP
    exact: bool = False  # it only moves or selects values, so they need no rounding
    view: bool = False  # it usually allocates nothing
    random: bool = False  # `run` takes one seed per micro-batch before the inputs
    no_gradient: Sequence[int] = ()  # float inputs that get none
    statistics: Mapping[int, int] = field(default_factory=dict)  # inputs, and the outputs that replace them
    gradient_refusal: str = ""  # why PopART raises at construction if a gradient arrives here
    device_refusal: str = ""  # why PopART raises in prepareDevice
    device_gradient_refusal: str = ""  # why it raises there if the gradient is needed


@dataclass
class Call:
    """A node, as its operator's definition sees it."""

    node: Node
    types: Sequence[TensorType | None]  # one per input
    options: GraphOptions
    training: bool = False
    known: Callable[[str], np.ndarray | None] = lambda name: None  # a tensor's value at construction
    lead: tuple[int, ...] = ()  # `(n,)` when n micro-batches are stacked
    stacked: frozenset[int] = frozenset()  # the inputs that then have the leading axis

    def refuse(self, reason: str) -> NoReturn:
        raise popart_exception(f"{self.node}: {reason}")

    def require(self, condition: object, reason: str) -> None:
        if not condition:
            self.refuse(reason)

    def has(self, index: int) -> bool:
        return index in self.node.static_inputs or (index < len(self.types) and self.types[index] is not None)

    def input(self, index: int = 0) -> TensorType:
        found = self.types[index] if index < len(self.types) else None
        if found is None:
            self.refuse(f"input {index} is missing")
        return found

    def inputs(self) -> list[TensorType]:
        return [self.input(index) for index in range(max(len(self.types), 1))]

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self.node.attributes.get(name, default)
        self.require(value is not _REQUIRED, f"the attribute '{name}' is missing")
        return value

    def choice(self, name: str, allowed: Sequence[Any], default: Any = _REQUIRED) -> Any:
        value = self.attribute(name, default)
        self.require(value in allowed, f"'{name}' is {value!r}, and PopART takes only {list(allowed)}")
        return value

    def forbid(self, *names: str) -> None:
        for name in names:
            self.require(name not in self.node.attributes, f"PopART does not take the attribute '{name}'")

    def static(self, index: int, role: str) -> np.ndarray:
        """The value of an input that PopART reads at construction."""
        if index not in self.node.static_inputs:
            self.require(self.has(index), f"the input '{role}' is missing")
            name = self.node.inputs[index]
            value = self.known(name)
            if value is None:
                self.refuse(
                    f"the input '{role}' must be known when the session is constructed, and '{name}' is not. "
                    "Make it a Constant, or compute it only with operators that PopART folds."
                )
            self.node.static_inputs[index] = value
        return self.node.static_inputs[index]

    def static_ints(self, index: int, role: str) -> list[int]:
        value = self.static(index, role)
        self.require(value.dtype.kind in "iu", f"the input '{role}' must hold integers, not {value.dtype}")
        return value.reshape(-1).tolist()

    def static_float(self, index: int, role: str) -> float:
        value = self.static(index, role)
        self.require(value.dtype == np.float32, f"the input '{role}' must be float32, not {value.dtype}")
        return value.item()

    def axis(self, axis: int, rank: int) -> int:
        """An axis counted from the front."""
        self.require(-rank <= axis < rank, f"axis {axis} is outside [{-rank}, {rank - 1}], for rank {rank}")
        return axis % rank

    def same_dtype(self, *types: TensorType) -> None:
        listed = ", ".join(map(str, types))
        self.require(len({each.dtype for each in types}) == 1, f"the inputs differ in type: {listed}")

    def float_input(self, index: int = 0) -> TensorType:
        found = self.input(index)
        self.require(found.is_float, f"input {index} must be floating point, and is {found}")
        return found

    def index_input(self, index: int) -> TensorType:
        found = self.input(index)
        self.require(found.dtype.kind in "iu", f"input {index} must hold integers, and is {found}")
        return found

    def broadcast(self, *shapes: Sequence[int]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(*map(tuple, shapes))
        except ValueError:
            self.refuse(f"the shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast")


def call_of(graph: Graph, node: Node) -> Call:
    return Call(node, [graph.types.get(name) for name in node.inputs], graph.options, graph.training)


Definition = Callable[[Call], Kernel]

DEFINITIONS: dict[tuple[str, str], Definition] = {}


def _registrar(domain: str) -> Callable[..., Callable[[Definition], Definition]]:
    def for_ops(*ops: str) -> Callable[[Definition], Definition]:
        def register(definition: Definition) -> Definition:
            DEFINITIONS.update({(domain, op): definition for op in ops})
            return definition

        return register

    return for_ops


onnx_op = _registrar(ONNX_DOMAIN)
graphcore_op = _registrar(GRAPHCORE_DOMAIN)
fused_op = _registrar(FUSED_DOMAIN)
