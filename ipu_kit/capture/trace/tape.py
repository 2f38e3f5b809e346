"""The tape: the ONNX nodes of a trace in program order, and the value that each tensor is bound to.

Nodes wait here until forward has returned, since only then are the scopes complete and the dead nodes known.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ipu_kit.capture.float_types import FloatTypes
from ipu_kit.capture.sites import Link, ScopeTracker, source_line
from ipu_kit.capture.tensors import to_array
from ipu_kit.graph.ir import Graph, Node, Scope, TensorType
from ipu_kit.graph.onnx_import import safe_name
from ipu_kit.graph.precision import OWN_PRECISION

OPSET = 17
_REFUSED = "refused"  # the domain of a node that is a problem if an output depends on it


def tensor_type(dtype: torch.dtype, shape: Sequence[int]) -> TensorType:
    return TensorType(to_array(torch.empty(0, dtype=dtype)).dtype, tuple(shape))


@dataclass(frozen=True)
class ValueType:
    """A dtype and a shape, behind the methods that a `symbolic` method expects of a type."""

    element: torch.dtype = torch.float32
    shape: tuple[int, ...] = ()

    def dtype(self) -> torch.dtype:
        return self.element

    def scalarType(self) -> str:
        return torch.empty(0, dtype=self.element).type().rpartition(".")[2][: -len("Tensor")]

    def sizes(self) -> list[int]:
        return list(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def with_dtype(self, dtype: torch.dtype) -> ValueType:
        return replace(self, element=dtype)

    def with_sizes(self, sizes: Sequence[int]) -> ValueType:
        return replace(self, shape=tuple(sizes))


@dataclass(eq=False)
class Value:
    """A tensor of the graph. Its type is that of the first real tensor that is bound to it."""

    name: str = ""  # inputs and weights have theirs from the start
    array: np.ndarray | None = None  # a constant's
    declared: ValueType | None = None

    def type(self) -> ValueType:
        return self.declared or ValueType()

    def setType(self, declared: ValueType) -> Value:
        self.declared = declared
        return self


@dataclass(frozen=True)
class _Entry:
    op: str
    domain: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attrs: Mapping[str, Any]
    link: Link
    source: str
    scopes_before: int


@dataclass
class Tape:
    """Also the graph `g` that an autograd Function's `symbolic` method is given."""

    tracker: ScopeTracker
    float_types: FloatTypes
    opset: int = OPSET
    _entries: list[_Entry] = field(default_factory=list)
    _values: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def value(self, tensor: Tensor) -> Value | None:
        return self._values.get(tensor)

    def bind(self, tensor: Tensor, value: Value) -> None:
        """Binding a tensor anew changes no data."""
        if value.declared is None and not tensor.is_quantized:
            value.declared = ValueType(tensor.dtype, tuple(tensor.shape))
        self._values[tensor] = value

    def constant(self, tensor: Tensor) -> Value:
        """A copy, because forward may write to the tensor later."""
        return Value(array=to_array(tensor.resolve_conj().resolve_neg()).copy())

    def emit(
        self, op: str, inputs: Sequence[Value | None], attrs: Mapping[str, Any], outputs: int = 1
    ) -> list[Value]:
        """Append a node at the present scope and source line. `op` is "Name" or "domain::Name"."""
        domain, _, op = op.rpartition("::")
        results = [Value() for _ in range(outputs)]
        domain = "" if domain == "onnx" else domain
        place = self.tracker.current, source_line(), self.tracker.entries
        if self.float_types.precision:
            attrs = {**attrs, OWN_PRECISION: self.float_types.precision}
        self._entries.append(_Entry(op, domain, inputs, results, attrs, *place))
        return results

    def refuse(self, results: Sequence[Tensor], inputs: Sequence[Value], message: str, fix: str) -> None:
        """Bind `results` to a problem, which is reported only if an output depends on one of them."""
        values = self.emit(f"{_REFUSED}::Refused", inputs, {"message": message, "fix": fix}, len(results))
        for tensor, value in zip(results, values):
            self.bind(tensor, value)

    def op(self, op: str, /, *inputs: Value | Tensor | None, outputs: int = 1, **attrs: Any) -> Any:
        """`g.op`, whose attribute names end in a letter for their type, as in `alpha_f`."""
        typed = {name[:-2]: _attribute(name, value) for name, value in attrs.items() if value is not None}
        if op == "Constant" and "value" in typed:
            return Value(array=typed["value"])
        if not all(item is None or isinstance(item, (Value, Tensor)) for item in inputs):
            raise TypeError(f"the inputs of {op} must be tensors; pass numbers as attributes")
        values = [self.constant(item) if isinstance(item, Tensor) else item for item in inputs]
        results = self.emit(op, values, typed, outputs)
        return results[0] if outputs == 1 else tuple(results)

    def add_to(self, graph: Graph, outputs: Sequence[Value], scopes: Mapping[Link, Scope]) -> list[str]:
        """Add what `outputs` depend on to `graph`, and return a tensor of its own for each."""
        for number, entry in enumerate(self._live(outputs)):
            scope = scopes[entry.link]
            stem = safe_name("/".join([*scope.path, f"{entry.op}:{number}"]))
            for position, value in enumerate(entry.outputs):
                value.name = f"{stem}.{position}" if position else stem
                if entry.domain and value.declared:
                    graph.types[value.name] = tensor_type(value.declared.element, value.declared.shape)
            inputs = [_name_in(graph, value) for value in entry.inputs]
            while inputs and not inputs[-1]:
                inputs.pop()
            names = tuple(value.name for value in entry.outputs)
            node = Node(entry.op, tuple(inputs), names, entry.attrs, entry.domain, scope, entry.source)
            _add_node(graph, replace(node, scopes_before=entry.scopes_before))
        return _distinct_outputs(graph, [_name_in(graph, value) for value in outputs])

    def _live(self, outputs: Sequence[Value]) -> list[_Entry]:
        needed: set[Value | None] = set(outputs)
        live = []
        for entry in reversed(self._entries):
            if not needed.isdisjoint(entry.outputs):
                needed.update(entry.inputs)
                live.append(entry)
        return live[::-1]


_ATTRIBUTE_TYPES: dict[str, Any] = {"_i": int, "_f": float, "_s": str, "_t": to_array}


def _attribute(name: str, value: Any) -> Any:
    if name[-2:] not in _ATTRIBUTE_TYPES:
        raise ValueError(f"the attribute {name!r} must end in {', '.join(_ATTRIBUTE_TYPES)}, for its type")
    convert = _ATTRIBUTE_TYPES[name[-2:]]
    return [convert(item) for item in value] if isinstance(value, (list, tuple)) else convert(value)


def _name_in(graph: Graph, value: Value | None) -> str:
    """A constant joins the graph when it is first read."""
    if value is None:
        return ""
    if value.array is not None and not value.name:
        value.name = f"Constant:c{len(graph.constants)}"
        graph.constants[value.name], graph.types[value.name] = value.array, TensorType.of(value.array)
    return value.name


def _add_node(graph: Graph, node: Node) -> None:
    if node.domain != _REFUSED:
        graph.nodes.append(node)
        return
    problem = node.problem("operator", node.attrs["message"], node.attrs["fix"])
    if problem not in graph.problems:
        graph.problems.append(problem)
    # Zeros stand in for its results, so that the operators after it are still checked.
    for name in node.outputs:
        type_ = graph.types.setdefault(name, tensor_type(torch.float32, ()))
        graph.constants[name] = np.zeros(type_.shape, type_.dtype)


def _distinct_outputs(graph: Graph, tensors: Sequence[str]) -> list[str]:
    unclaimed = graph.producers()
    last_scope = graph.nodes[-1].scope if graph.nodes else graph.scopes[0]
    distinct = []
    for position, tensor in enumerate(tensors):
        if unclaimed.pop(tensor, None) is None:
            copy = f"Identity:output{position}"
            graph.nodes.append(Node("Identity", (tensor,), (copy,), scope=last_scope))
            tensor = copy
        distinct.append(tensor)
    return distinct
