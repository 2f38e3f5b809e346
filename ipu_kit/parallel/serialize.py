"""Serialisation, the pass behind the `serialize` setting: matmuls and embeddings that run in parts, in turn."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ipu_kit.errors import Problem
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.relayout import state_name, unused_settings, weight_behind
from ipu_kit.parallel.mesh import Mesh
from ipu_kit.parallel.propagation import propagate
from ipu_kit.parallel.splitting import split_graph
from ipu_kit.parallel.spmd import WHOLE

_MODE, _FACTOR = "__serialize_matmul_mode", "__serialize_matmul_factor"


def serialize_ops(graph: Graph, *, whole_tied_tables: bool = False) -> Graph:
    """PopART serialises the matmuls. A table is cut into blocks of rows, as if sharded over one IPU.

    With `whole_tied_tables` a trained table with a head stays one variable, and only the head runs in parts. PopART's
    patterns for a tied gradient take one variable, and a pipeline would stash the gradients of the other blocks.
    """
    asking = [node for node in graph.nodes if node.settings.get("serialize")]
    if not asking:
        return graph
    result, producers = graph.copy(), graph.producers()
    lookups = {node: table for node in asking if (table := _table_of(graph, producers, node))}
    matmuls = [node for node in asking if _multiplies_weight(graph, producers, node)]
    result.problems += unused_settings(graph, "serialize", {*lookups, *matmuls}, "linear layer or embedding")
    tables = _block_counts(graph, lookups, result.problems)

    marked = {node: _mark(graph, producers, node, tables, result.problems) for node in matmuls}
    result.nodes = [marked.get(node, node) for node in graph.nodes]
    if whole_tied_tables:
        looked_up = dict.fromkeys(_table_of(graph, producers, node) for node in graph.nodes)
        for table in (table for table in looked_up if table and graph.weights[table].trainable):
            heads = _heads_of(result, table)
            count = max([tables.get(table, 1), *(node.attrs.get(_FACTOR, 1) for node in heads)])
            if heads and count > 1:
                result, tables[table] = _in_parts(result, heads, table, count), 1
    for count in sorted(set(tables.values()) - {1}):
        mesh = Mesh((count,), on_one_ipu=True)
        pins = {table: (0 if n == count else WHOLE, WHOLE) for table, n in tables.items() if n >= count}
        result = split_graph(result, mesh, propagate(result, mesh, pins, pipelined=False))
    return _in_popart_s_form(result)


def _heads_of(graph: Graph, table: str) -> list[Node]:
    """The matmuls with the transposed table; none if any is serialised along another axis than its rows."""
    consumers = graph.consumers()
    views = [node.outputs[0] for node in consumers[table] if node.op == "Transpose"]
    heads = [
        node for view in views for node in consumers[view] if node.op == "MatMul" and node.inputs[1] == view
    ]
    return (
        [] if any(node.attrs.get(_MODE, "output_channels") != "output_channels" for node in heads) else heads
    )


def _in_parts(graph: Graph, heads: list[Node], table: str, count: int) -> Graph:
    emitter, rows = Emitter(graph), graph.types[table].shape[0]
    for node in graph.nodes:
        if node not in heads:
            emitter.keep(node)
            continue
        emitter.at(node)
        attrs = {key: value for key, value in node.attrs.items() if not key.startswith("__serialize")}
        parts = []
        for index in range(count):
            block = emitter.slice(table, 0, rows * index // count, rows * (index + 1) // count)
            parts.append(emitter.op("MatMul", [node.inputs[0], emitter.transpose(block, [1, 0])], **attrs))
        emitter.op("Concat", parts, outputs=node.outputs, axis=len(emitter.type(parts[0]).shape) - 1)
    return emitter.finish()


def _in_popart_s_form(graph: Graph) -> Graph:
    """Give each serialised matmul the operands that PopART's transform needs."""
    emitter, producers = Emitter(graph), graph.producers()
    for node in graph.nodes:
        if _MODE not in node.attrs:
            emitter.keep(node)
            continue
        left, right = node.inputs[:2]
        emitter.at(node)
        found = weight_behind(graph, producers, right)
        if graph.training and found and graph.weights[found[0]].trainable:
            # Where only views lie between the two, PopART updates the weight slice by slice, with optimizer state
            # of other names and shapes. Concat's gradient is a view that it does not look through.
            right = emitter.op("Concat", [right], axis=0, __exclude_patterns=["OpToIdentity"])
        shape = graph.types[left].shape
        if found and len(shape) not in (2, 3):
            rows = emitter.reshape(left, [-1, shape[-1]])
            product = emitter.op(node.op, [rows, right], **node.attrs)
            target = emitter.constant(graph.types[node.outputs[0]].shape, "int64")
            emitter.op("Reshape", [product, target], outputs=node.outputs)
        else:
            emitter.keep(replace(node, inputs=(left, right, *node.inputs[2:])))
    return emitter.graph


def _table_of(graph: Graph, producers: Mapping[str, Node], node: Node) -> str:
    found = node.op == "Gather" and weight_behind(graph, producers, node.inputs[0])
    return found[0] if found and not found[1] and node.attrs.get("axis", 0) % 2 == 0 else ""


def _multiplies_weight(graph: Graph, producers: Mapping[str, Node], node: Node) -> bool:
    return node.op in ("Gemm", "MatMul") and any(weight_behind(graph, producers, x) for x in node.inputs[:2])


def _block_counts(graph: Graph, lookups: Mapping[Node, str], problems: list[Problem]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for node, table in lookups.items():
        count = min(node.settings["serialize"]["factor"], graph.types[table].shape[0])
        if counts.setdefault(table, count) != count:
            problems.append(_tied_factors(graph, node, table, counts[table]))
    return counts


def _mark(
    graph: Graph,
    producers: Mapping[str, Node],
    node: Node,
    tables: Mapping[str, int],
    problems: list[Problem],
) -> Node:
    """The matmul with PopART's attributes for serialisation."""
    factor, mode = node.settings["serialize"]["factor"], node.settings["serialize"]["mode"]
    table, transposed = weight_behind(graph, producers, node.inputs[1]) or ("", False)
    if (
        mode == "output_channels"
        and tables.get(table, 1) > 1
        and transposed != bool(node.attrs.get("transB"))
    ):
        # A tied head is already cut this way, by the blocks of its table.
        if factor != tables[table]:
            problems.append(_tied_factors(graph, node, table, tables[table]))
        return node
    size = _dimensions(graph, node)[mode]
    if size % factor:
        divisors = [n for n in range(2, size + 1) if size % n == 0]
        nearest = sorted(sorted(divisors, key=lambda n: abs(n - factor))[:4])
        fix = (
            f"Use a factor that does, such as {', '.join(map(str, nearest))}."
            if nearest
            else "Use another mode."
        )
        message = f"The `serialize` factor {factor} does not divide this matmul's {mode}, {size}."
        problems.append(node.problem("config", message, fix))
        return node
    # Partial sums of a split reduction would otherwise be added in fp16.
    attrs = {"mode": mode, "factor": factor, "precision": int(mode == "reducing_dim")}
    return replace(node, attrs={**node.attrs, **{f"__serialize_matmul_{key}": attrs[key] for key in attrs}})


def _dimensions(graph: Graph, node: Node) -> dict[str, int]:
    """The size that each mode cuts, in `[input_channels, reducing_dim] @ [.., output_channels]`."""
    left, right = (graph.types[name].shape for name in node.inputs[:2])
    left = left[::-1] if node.attrs.get("transA") else left
    right = right[::-1] if node.attrs.get("transB") else right
    return {
        "input_channels": left[-2] if len(left) > 1 else 1,
        "reducing_dim": left[-1],
        "output_channels": right[-1] if len(right) > 1 else 1,
    }


def _tied_factors(graph: Graph, node: Node, table: str, count: int) -> Problem:
    message = f"The tied weight {state_name(graph, table)!r} is serialised in {count} parts in another scope."
    return node.problem("config", message, f"Use the factor {count} here too.")
