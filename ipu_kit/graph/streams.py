"""What the host must know about the tensors that it streams: their size, and the indices they may hold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ipu_kit.errors import Problem
from ipu_kit.graph import ops
from ipu_kit.graph.ir import Graph, Node, Port, TensorType

# Poplar's host exchange buffer (HEXOPT in PopART's session.hpp). A larger stream fails at the end of a compile.
LARGEST_STREAM_BYTES = 128 * 2**20
_SAME_VALUES = ops.VIEWS | {"Cast"}


def oversized_streams(graph: Graph) -> list[Problem]:
    smaller = "Lower `micro_batch_size` or set `enable_fp16`"
    sides = (
        ("input", graph.inputs, f"{smaller}, or send uint8 and cast it in the model."),
        ("output", graph.outputs, f"{smaller}, reduce it in the model, or leave it out with `outputs`."),
    )
    return [
        Problem(
            "stream",
            f"The {side} {port.name!r} takes {graph.types[port.tensor].nbytes / 2**20:.0f} MiB in each "
            f"micro-batch, and a host stream carries at most {LARGEST_STREAM_BYTES // 2**20} MiB.",
            fix,
        )
        for side, ports, fix in sides
        for port in ports
        if port.tensor in graph.types and graph.types[port.tensor].nbytes > LARGEST_STREAM_BYTES
    ]


def without_empty_outputs(graph: Graph) -> Graph:
    """An empty result needs no stream. PopART wants one anchor, so if none is left it gets a zero."""
    graph = graph.copy()
    graph.outputs = [port for port in graph.outputs if graph.types[port.tensor].size]
    if not graph.outputs:
        zero, anchor = "@zero", "@anchor"
        graph.constants[zero] = np.zeros(1, np.float32)
        graph.types[zero] = graph.types[anchor] = TensorType.of(graph.constants[zero])
        last = graph.nodes[-1]
        graph.nodes.append(
            replace(last, op="Identity", domain="", inputs=(zero,), outputs=(anchor,), attrs={})
        )
        graph.outputs.append(Port(anchor, anchor, "float32"))
    return graph


@dataclass(frozen=True)
class IndexRange:
    """An input picks one of `count` rows or classes. An IPU does not check that, and would read garbage."""

    count: int
    reader: str
    ignored: int | None = None
    lowest: int = 0

    def problem(self, name: str, array: np.ndarray) -> Problem | None:
        """If the input `name` holds a value outside the range."""
        outside = array[((array < self.lowest) | (array >= self.count)) & (array != self.ignored)]
        if not outside.size:
            return None
        allowed = f"{self.lowest} to {self.count - 1}"
        message = f"The input {name!r} holds {outside[0]}, but {self.reader} takes only {allowed}."
        return Problem("data", message, "Check the data against the model's vocabulary or classes.")


def index_ranges(graph: Graph) -> dict[str, list[IndexRange]]:
    """For each integer input, by tensor name, the lookups that read it unchanged."""
    consumers, producers = graph.consumers(), graph.producers()

    def ranges(name: str) -> Iterator[IndexRange]:
        for node in consumers[name]:
            if node.op in _SAME_VALUES and graph.types[node.outputs[0]].dtype.kind in "iu":
                yield from ranges(node.outputs[0])
            elif node.op in ("Gather", "Nll") and node.inputs[1] == name:
                yield _range_of(graph, node)
            elif _counts_from_the_end(node, name, producers):
                yield from (replace(found, lowest=-found.count) for found in ranges(node.outputs[0]))

    return {
        port.tensor: list(dict.fromkeys(ranges(port.tensor)))
        for port in graph.inputs
        if graph.types[port.tensor].dtype.kind in "iu"
    }


def _counts_from_the_end(node: Node, name: str, producers: dict[str, Node]) -> bool:
    """Whether this is the `where(i < 0, i + size, i)` that lowering puts before a Gather."""
    if node.op != "Where" or node.inputs[2] != name:
        return False
    sources = [producers.get(source) for source in node.inputs[:2]]
    return [source and (source.op, source.inputs[0]) for source in sources] == [("Less", name), ("Add", name)]


def _range_of(graph: Graph, node: Node) -> IndexRange:
    shape = graph.types[node.inputs[0]].shape
    if node.op == "Nll":
        return IndexRange(shape[-1], "the loss", node.attrs.get("ignoreIndex"))
    return IndexRange(
        shape[node.attrs.get("axis", 0)], repr(str(node.scope)) if node.scope.path else "the model"
    )
