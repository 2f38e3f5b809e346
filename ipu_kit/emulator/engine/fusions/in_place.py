"""Buffer donation: a variable that is about to be replaced is written in place, not copied twice in each run.

This is what keeps the cost of writing one token to a KV cache independent of the cache's size.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Collection, Mapping

import torch
from torch import Tensor

from ipu_kit.emulator.engine.definition import Call, Kernel, fused_op
from ipu_kit.emulator.engine.fusions.rewriter import fused
from ipu_kit.emulator.engine.model import Graph, Node
from ipu_kit.emulator.engine.ops.indexing import gather

_COPYING = ("Gather", "ScatterReduce")


@fused_op("Reorder")
def reorder(call: Call) -> Kernel:
    """A Gather of as many rows as there are, which copies nothing if they stay where they are."""
    copying, unmoved = gather(call).run, list(range(call.input(0).shape[0]))
    return Kernel(
        lambda x, rows: x if rows.tolist() == unmoved else copying(x, rows), [call.input(0)], exact=True
    )


@fused_op("WriteRows")
def write_rows(call: Call) -> Kernel:
    return Kernel(lambda new, rows, x: x.index_copy_(0, rows.long(), new), [call.input(2)], exact=True)


@fused_op("WriteWhere")
def write_where(call: Call) -> Kernel:
    def run(chosen: Tensor, new: Tensor, x: Tensor) -> Tensor:
        return torch.where(chosen, new, x, out=x) if chosen.any() else x

    return Kernel(run, [call.input(2)], exact=True)


def donate_variables(graph: Graph, keep: Collection[str]) -> Graph:
    readers = defaultdict(list)
    for node in graph.nodes if graph.updated and not graph.training else ():
        for name in node.reads:
            readers[name].append(node)
    replaced: dict[Node, Node] = {}
    for variable in graph.updated:
        replaced.update(_donate(graph, variable, readers, keep))
    return replace(graph, nodes=[replaced.get(node, node) for node in graph.nodes])


def _donate(
    graph: Graph, variable: str, readers: Mapping[str, list[Node]], keep: Collection[str]
) -> dict[Node, Node]:
    """The last reader of the old value may overwrite it, if those before it have made copies."""
    aliases, others, replaced = [variable], [], {}
    for name in aliases:
        for node in readers[name]:
            reorders = node.op == "Gather" and _keeps_rows(graph, node)
            if node.inputs[0] == name and (reorders or node.op == "Reshape"):
                aliases.append(node.outputs[0])
                replaced[node] = fused("Reorder", node, node.inputs) if reorders else node
            elif node.op != "CopyVarUpdate" or node.inputs[1] == name:
                others.append(node)
    if not others or any(name in keep for name in aliases):
        return {}
    *earlier, last = sorted(others, key=graph.nodes.index)
    op = _writing_op(graph, last)
    if not op or last.inputs[2] not in aliases or any(node.op not in _COPYING for node in earlier):
        return {}
    return {**replaced, last: fused(op, last, last.inputs)}


def _keeps_rows(graph: Graph, node: Node) -> bool:
    data, indices = (graph.types[name].shape for name in node.inputs[:2])
    return node.attributes.get("axis", 0) == 0 and indices == data[:1]


def _writing_op(graph: Graph, node: Node) -> str:
    if len(node.inputs) != 3 or graph.types[node.inputs[2]] != graph.types[node.outputs[0]]:
        return ""
    settings = [node.attributes.get(name) for name in ("reduction", "axis")]
    if node.op == "ScatterReduce" and settings == ["none", 0] and _keeps_rows(graph, node):
        return "WriteRows"
    return "WriteWhere" if node.op == "Where" else ""
