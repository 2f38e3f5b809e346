"""Builds a graph of PopART's operators node by node, typing every tensor and folding constants on the way."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt

from ipu_kit import spec
from ipu_kit.graph import folding
from ipu_kit.graph.dtypes import INT64, Unsupported, clamp, first_overflow, narrow, to_code
from ipu_kit.graph.ir import Graph, Node, Placement, TensorType
from ipu_kit.graph.prune import prune
from ipu_kit.graph.shapes import Operands, broadcast, infer_types, normal_axis, resolve_shape

# A result above this many bytes is folded only if its inputs are as large: constants stay in tile memory.
FOLD_LIMIT = 1 << 16
_SHARED_CONSTANT_SIZE = 64


class Emitter:
    """Starts from a copy of `graph` without its nodes. A malformed operator raises `Unsupported`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.copy()
        self.graph.nodes = []
        self.origin = Node("", (), ())
        self._taken = {*graph.types, *(name for node in graph.nodes for name in node.outputs)}
        self._numbers = itertools.count()
        self._producers: dict[str, Node] = {}
        self._wide: dict[str, np.ndarray] = {}  # narrowed constants as they were, for folding
        self._shared: dict[tuple[Any, ...], str] = {}

    def at(self, node: Node) -> Emitter:
        """New nodes take the scope, source, settings and placement of `node`."""
        self.origin = node
        return self

    def type(self, name: str) -> TensorType:
        return self.graph.types[name]

    def producer(self, name: str) -> Node | None:
        return self._producers.get(name)

    def value(self, name: str) -> np.ndarray | None:
        """A constant's value before any narrowing; None for other tensors."""
        return self._wide.get(name, self.graph.constants.get(name))

    def fresh(self, stem: str) -> str:
        """A tensor name that is not in use."""
        while (name := f"{stem}:{next(self._numbers)}") in self._taken or name in self.graph.types:
            pass
        return name

    def keep(self, node: Node) -> None:
        """Appends a node as it is."""
        self.graph.nodes.append(node)
        self._producers.update(dict.fromkeys(filter(None, node.outputs), node))

    def constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike | None = None, *, name: str = "") -> str:
        """A constant, narrowed to 32 bits unless `dtype` is int64. Small ones without a name are shared."""
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
        stored = array if dtype is not None and array.dtype == INT64 else clamp(array)
        if not name and array.size <= _SHARED_CONSTANT_SIZE:
            key = (array.dtype, stored.dtype, array.shape, array.tobytes())
            if key in self._shared:
                return self._shared[key]
            name = self._shared[key] = self.fresh("Constant")
        name = name or self.fresh("Constant")
        self.graph.constants[name], self.graph.types[name] = stored, TensorType.of(stored)
        if stored is not array:
            self._wide[name] = array
        return name

    def op(
        self,
        op: str,
        inputs: Sequence[str],
        *,
        domain: str = "",
        outputs: Sequence[str] | None = None,
        placement: Placement | None = None,
        **attrs: Any,
    ) -> str:
        """Appends one of PopART's operators, or folds it, and returns the name of its first output."""
        return self.multi_op(op, inputs, outputs or 1, domain=domain, placement=placement, **attrs)[0]

    def multi_op(
        self,
        op: str,
        inputs: Sequence[str],
        outputs: int | Sequence[str],
        /,
        *,
        domain: str = "",
        placement: Placement | None = None,
        **attrs: Any,
    ) -> list[str]:
        """Like `op`, for a number of outputs or for named ones. Attributes that are None are left out."""
        if not spec.limits(op):
            raise Unsupported(f"It needs {op}, whose limits on an IPU are not known.")
        names = [""] * outputs if isinstance(outputs, int) else list(outputs)
        attrs = {key: value for key, value in attrs.items() if value is not None}
        inputs = [self._operand(op, index, name) for index, name in enumerate(inputs)]
        operands = self.operands(inputs, attrs)
        types = infer_types(op, domain, operands, len(names))
        values = _folded(op, domain, operands, types)
        if values is not None:
            return [self.constant(value, name=name) for value, name in zip(values, names)]
        for name in inputs:
            self.check_fits(name)
        names = [name or self.fresh(op) for name in names]
        self.graph.types.update(zip(names, types))
        origin = self.origin
        where = (origin.scope, origin.source, origin.settings, placement or origin.placement)
        self.keep(Node(op, tuple(inputs), tuple(names), attrs, domain, *where, origin.scopes_before))
        return names

    def operands(self, inputs: Sequence[str], attrs: Any) -> Operands:
        types = [self.type(name) if name else None for name in inputs]
        return Operands(types, [self.value(name) for name in inputs], attrs)

    def check_fits(self, name: str) -> None:
        """Refuses a constant that is about to reach the device with values that narrowing has spoiled."""
        if name in self._wide and (value := first_overflow(self._wide[name])) is not None:
            message = (
                f"The constant {value} does not fit {self.type(name).dtype}; an IPU has no 64-bit types."
            )
            raise Unsupported(message, "Keep the values within 32 bits.", "dtype")

    def identity(self, x: str, name: str = "") -> str:
        """A node that copies `x`, even if it is a constant, so that the result can be anchored."""
        self.check_fits(x)
        name = name or self.fresh("Identity")
        self.graph.types[name] = self.type(x)
        self.keep(replace(self.origin, op="Identity", inputs=(x,), outputs=(name,), attrs={}, domain=""))
        return name

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        """One entry of `shape` may be -1. Like those below, it adds no node if there is nothing to do."""
        shape = resolve_shape(self.type(x), shape, zero_copies=False)
        if shape == self.type(x).shape:
            return x
        if 0 in shape:
            return self.constant(np.zeros(shape, self.type(x).dtype))
        return self.op("Reshape", [x, self.constant(shape, INT64)])

    def transpose(self, x: str, perm: Sequence[int]) -> str:
        unchanged = list(perm) == list(range(len(self.type(x).shape)))
        return x if unchanged else self.op("Transpose", [x], perm=list(perm))

    def slice(self, x: str, axis: int, start: int, end: int) -> str:
        shape = self.type(x).shape
        axis = normal_axis(axis, len(shape))
        taken = range(shape[axis])[start:end]
        if len(taken) == shape[axis]:
            return x
        return self.op("Slice", [x, *(self.constant([n], INT64) for n in (taken.start, taken.stop, axis))])

    def concat(self, parts: Sequence[str], axis: int) -> str:
        parts = [part for part in parts if self.type(part).size] or parts
        axis = normal_axis(axis, len(self.type(parts[0]).shape))
        return parts[0] if len(parts) == 1 else self.op("Concat", parts, axis=axis)

    def expand(self, x: str, shape: Sequence[int]) -> str:
        shape = broadcast(self.type(x).shape, shape)
        return x if shape == self.type(x).shape else self.op("Expand", [x, self.constant(shape, INT64)])

    def cast(self, x: str, dtype: npt.DTypeLike) -> str:
        """To `dtype`, or to the 32-bit type that stands in for it."""
        value = self.value(x)
        if value is not None and value.dtype != dtype and narrow(dtype) != dtype:
            with np.errstate(invalid="ignore"):
                return self.constant(value.astype(dtype))
        return x if self.type(x).dtype == narrow(dtype) else self.op("Cast", [x], to=to_code(narrow(dtype)))

    def detach(self, x: str) -> str:
        return self.op("Detach", [x], domain=spec.GRAPHCORE_DOMAIN)

    def adopt(self, start: int, source: Node, results: Sequence[str]) -> list[str]:
        """Makes the nodes from `start` on stand for `source`: they get its attributes for PopART, and its names
        for those of `results` that they made. Returns what each result is now called.
        """
        made = self.graph.nodes[start:]
        fresh = {name for node in made for name in node.outputs}
        names: dict[str, str] = {}
        for result, name in zip(results, source.outputs):
            if name and result in fresh:
                names.setdefault(result, name)
        self.graph.types.update({new: self.graph.types[old] for old, new in names.items()})
        extra = {name: value for name, value in source.attrs.items() if name.startswith("__")}
        del self.graph.nodes[start:]
        for node in made:
            inputs, outputs = (
                tuple(names.get(name, name) for name in side) for side in (node.inputs, node.outputs)
            )
            self.keep(replace(node, inputs=inputs, outputs=outputs, attrs={**extra, **node.attrs}))
        return [names.get(result, result) for result in results]

    def finish(self) -> Graph:
        """The graph, without the nodes, constants and weights that no output needs."""
        return prune(self.graph)

    def _operand(self, op: str, index: int, name: str) -> str:
        """`name`, or the same constant in the integer width that this input takes."""
        value = self.value(name)
        if value is None or value.dtype.kind != "i":
            return name
        wanted = spec.input_types(op, index) == ("int64",)
        if wanted == (self.type(name).dtype == INT64):
            return name
        return self.constant(value, INT64 if wanted else None)


def _folded(op: str, domain: str, operands: Operands, types: list[TensorType]) -> list[np.ndarray] | None:
    if types and not any(type_.size for type_ in types):
        return [np.zeros(type_.shape, type_.dtype) for type_ in types]
    if any(type_ and value is None for type_, value in zip(operands.types, operands.values)):
        return None
    room = max(FOLD_LIMIT, sum(type_.nbytes for type_ in operands.given))
    if not folding.can_fold(op, domain) or types[0].nbytes > room:
        return None
    return folding.fold(op, domain, operands, types)
