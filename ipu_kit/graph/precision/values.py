"""Value analysis: what is known before a run about the numbers in each tensor, and about what they are for."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from ipu_kit.graph import ops
from ipu_kit.graph.dtypes import limits
from ipu_kit.graph.ir import Graph, Node

HALF, FLOAT = np.dtype("float16"), np.dtype("float32")
LARGEST_HALF = 65504.0
SMALLEST_NORMAL_HALF = 2.0**-14
SMALLEST_HALF = 2.0**-24
EXACT_COUNT = 2048  # fp16 holds every whole number up to here
# A finite constant this large stands for infinity, as in an attention mask.
STANDS_FOR_INFINITY = 1e9
_LEAST_MASK = 1e4
_SMALL_WEIGHT = 4096  # elements. Reading every weight in every pass would make the plan slow.

MOVES = ops.VIEWS | ops.MAYBE_VIEWS | {"Cast"}
_SELECTS = MOVES | {"Abs", "Clip", "Gather", "Max", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu", "Where"}
_MASKING = MOVES | {"Add", "Max", "Min", "Sub", "Where"}


def magnitude(value: np.ndarray) -> float:
    """The largest finite one."""
    largest = max(float(value.max(initial=0)), -float(value.min(initial=0)))
    return largest if math.isfinite(largest) else magnitude(value[np.isfinite(value)])


def float_inputs(graph: Graph, node: Node) -> list[int]:
    """The inputs that share the node's float type. Resize's scales and the like stay in fp32."""
    count = 1 if node.op in ("Resize", "Upsample") else len(node.inputs)
    return [index for index, name in enumerate(node.inputs[:count]) if name and graph.types[name].is_float]


class Values:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers, self.consumers = graph.producers(), graph.consumers()
        self.operands = {
            node: [node.inputs[index] for index in float_inputs(graph, node)] for node in graph.nodes
        }
        self.sizes = {
            name: magnitude(value) for name, value in graph.constants.items() if value.dtype.kind == "f"
        }
        # The nodes that put a large constant where only a softmax will see it.
        self.masks: set[Node] = set()
        # The tensors that hold whole numbers only, each with a bound on their magnitude.
        self.bounds: dict[str, float] = {}
        self._find_whole_numbers()

    def scalar(self, name: str) -> float | None:
        """The value of a constant or a frozen weight with one element."""
        weight = self.graph.weights.get(name)
        value = weight.value if weight and not weight.trainable else self.graph.constants.get(name)
        return float(value.item()) if value is not None and value.size == 1 else None

    @cached_property
    def tiny(self) -> set[str]:
        """The constants and buffers below fp16's normal range, and the parameters that it would make zero."""
        found = {name for name, size in self.sizes.items() if 0 < size < SMALLEST_NORMAL_HALF}
        for entry in self.graph.state.values():
            limit = SMALLEST_HALF if entry.is_parameter else SMALLEST_NORMAL_HALF
            for name in filter(self.graph.weights.__contains__, entry.layout.tensors):
                value = self.graph.weights[name].value
                if value is not None and value.size <= _SMALL_WEIGHT and 0 < magnitude(value) < limit:
                    found.add(name)
        return found

    def is_flag(self, name: str) -> bool:
        """Whether it is a few whole numbers, or `1 - mask` for a mask of any integer type."""
        node = self.producers.get(name)
        if name not in self.bounds or self.bounds[name] <= EXACT_COUNT or node is None:
            return self.bounds.get(name, math.inf) <= EXACT_COUNT
        if node.op in MOVES:
            return self.is_flag(node.inputs[0])
        return node.op == "Sub" and 1 in map(self.scalar, node.inputs)

    @cached_property
    def _only_for_softmax(self) -> set[str]:
        """The tensors in which any two very low values have the same effect."""
        found: set[str] = set()
        outputs = {port.tensor for port in self.graph.outputs}

        def absorbs(reader: Node) -> bool:
            by_flags = reader.op == "Mul" and any(map(self._is_cast_bool, reader.inputs))
            passes_on = (reader.op in _MASKING or by_flags) and found.issuperset(reader.outputs)
            is_test = reader.op == "Equal" and not self.sizes.keys().isdisjoint(reader.inputs)
            return reader.op == "Softmax" or passes_on or is_test

        for node in reversed(self.graph.nodes):
            for name in node.outputs:
                if name not in outputs and all(map(absorbs, self.consumers[name])):
                    found.add(name)
        return found

    def _is_cast_bool(self, name: str) -> bool:
        node = self.producers.get(name)
        if self.graph.types[name].dtype == np.bool_:
            return True
        return node is not None and node.op in MOVES and self._is_cast_bool(node.inputs[0])

    def _starts_mask(self, node: Node) -> bool:
        constants = [name for name in self.operands[node] if name in self.sizes]
        if not any(
            self.sizes[name] >= _LEAST_MASK or np.isinf(self.graph.constants[name]).any()
            for name in constants
        ):
            return False
        of_whole_numbers = all(name in self.bounds or name in constants for name in node.inputs)
        is_masking = node.op in _MASKING or (node.op == "Mul" and of_whole_numbers)
        return is_masking and self._only_for_softmax.issuperset(node.outputs)

    def _find_whole_numbers(self) -> None:
        graph, bounds = self.graph, self.bounds
        bounds.update(
            {name: _bound_of_type(type_.dtype) for name, type_ in graph.types.items() if not type_.is_float}
        )
        for name, value in graph.constants.items():
            if name not in self.sizes or (np.isfinite(value).all() and (value == np.rint(value)).all()):
                bounds[name] = self.sizes[name] if name in self.sizes else magnitude(value)
        for node in graph.nodes:
            if self._starts_mask(node):
                self.masks.add(node)
            elif (bound := self._bound(node)) is not None:
                bounds.update({name: min(bound, bounds.get(name, bound)) for name in node.outputs})

    def _bound(self, node: Node) -> float | None:
        several = (
            node.op in ops.BROADCASTING or node.op in ops.PRODUCTS or node.op in ("Clip", "Concat", "Pad")
        )
        names = [name for name in (node.inputs if several else node.inputs[:1]) if name]
        if not names or not all(name in self.bounds for name in names):
            return None
        bounds, source = [self.bounds[name] for name in names], self.graph.types[names[0]]
        if node.op in _SELECTS:
            return max(bounds)
        if node.op in ("Add", "Sub"):
            return sum(bounds)
        if node.op == "Mul":
            return math.prod(max(bound, 1) for bound in bounds)
        if node.op == "ReduceSum":
            return bounds[0] * max(source.size // max(self.graph.types[node.outputs[0]].size, 1), 1)
        if node.op == "CumSum":
            return bounds[0] * max(source.shape, default=1)
        if node.op in ops.MATMULS or node.op in ops.CONVOLUTIONS:
            terms = source.shape[-1] if node.op == "MatMul" else self.graph.types[names[1]].size
            return math.prod(max(bound, 1) for bound in bounds) * terms
        return None


def _bound_of_type(dtype: np.dtype) -> float:
    return float(max(map(abs, limits(dtype))))
