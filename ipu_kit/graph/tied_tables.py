"""Weight tying in a pipeline: lets PopART add a lookup's gradient straight to the table's accumulator.

Otherwise the head's share of the gradient, as large as the table, is stashed until the embedding's arrives. PopART's
patterns TiedGather and TiedGatherAccumulate avoid that, but they take any Gather of a matrix that a MatMul also reads,
and fail on most. So every other Gather is shielded from them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from ipu_kit.graph.dtypes import to_code
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.gradients import tensors_with_gradients
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.stages import stage_positions

PATTERNS = ("TiedGather", "TiedGatherAccumulate")
SPARSE = "sparse_gradient"  # the setting that marks a lookup which the patterns are to take
_EXCLUDED = "__exclude_patterns"


def tied_lookups(graph: Graph, accumulator: np.dtype, *, across_stages: bool, only_whole: bool) -> list[Node]:
    """The first lookup in the largest table that a head multiplies by. On a second table the names would clash.

    `across_stages` asks for a head in a later stage, and `only_whole` that the table's other readers share a stage.
    """
    consumers, positions = graph.consumers(), stage_positions(graph)
    with_gradient = tensors_with_gradients(graph)
    found = []
    for table in filter(with_gradient.__contains__, graph.weights):
        type_ = graph.types[table]
        lookups = [node for node in consumers[table] if node.op == "Gather"]
        if not lookups or len(type_.shape) != 2 or type_.dtype.itemsize > accumulator.itemsize:
            continue
        lookup, heads = lookups[0], list(_heads(graph, consumers, table))
        if (
            lookup.attrs.get("axis", 0) == 0
            and heads
            and all(is_plain and node.outputs[0] in with_gradient for node, is_plain in heads)
            and lookup.outputs[0] in with_gradient
            and not (across_stages and all(positions[node] <= positions[lookup] for node, _ in heads))
            and not (
                only_whole and len({positions[node] for node in consumers[table] if node is not lookup}) > 1
            )
        ):
            found.append(lookup)
    return sorted(found, key=lambda lookup: -graph.types[lookup.inputs[0]].size)[:1]


def sparse_readers(graph: Graph) -> set[Node]:
    """The marked lookups and the casts before them, none of which hands its table a gradient."""
    lookups = {node for node in graph.nodes if SPARSE in node.settings}
    producers = graph.producers() if lookups else {}
    return lookups | {producers[node.inputs[0]] for node in lookups if node.inputs[0] in producers}


def _heads(graph: Graph, consumers: Mapping[str, list[Node]], table: str) -> Iterator[tuple[Node, bool]]:
    """The MatMuls that PopART's search can reach, and whether each is a whole product with the transposed table."""
    waiting = [(table, False)]
    while waiting:
        name, is_transposed = waiting.pop()
        for node in consumers[name]:
            if node.op == "MatMul":
                yield (
                    node,
                    is_transposed and node.inputs[1] == name and "__serialize_matmul_mode" not in node.attrs,
                )
            elif node.op != "Gather" and all(each == name or each in graph.constants for each in node.inputs):
                waiting.append((node.outputs[0], node.op == "Transpose"))


def offer_lookups(graph: Graph, lookups: list[Node], accumulator: np.dtype) -> Graph:
    """Leave exactly `lookups` to the patterns."""
    emitter = Emitter(graph)
    for node in graph.nodes:
        if node in lookups:
            # PopLibs adds rows only to a table of their own type.
            table = emitter.at(node).cast(node.inputs[0], accumulator)
            sparse = replace(node, inputs=(table, *node.inputs[1:]), settings={**node.settings, SPARSE: True})
            if table == node.inputs[0]:
                emitter.keep(sparse)
            else:
                rows = emitter.at(sparse).op("Gather", sparse.inputs, **node.attrs)
                code = to_code(graph.types[node.outputs[0]].dtype)
                emitter.at(node).op("Cast", [rows], outputs=node.outputs, to=code)
        elif node.op == "Gather":
            excluded = [*node.attrs.get(_EXCLUDED, ()), PATTERNS[0]]
            emitter.keep(replace(node, attrs={**node.attrs, _EXCLUDED: excluded}))
        else:
            emitter.keep(node)
    return emitter.graph
