"""The patterns TiedGather and TiedGatherAccumulate, for an embedding table that a matmul reads as well."""

from __future__ import annotations

from typing import Mapping, NamedTuple

from ipu_kit.emulator.engine import Graph, Node
from ipu_kit.emulator.enums import WeightDecayMode
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception, popart_internal_exception
from ipu_kit.emulator.optimizers import Optimizer
from ipu_kit.emulator.pipeline.operators import disabled_for
from ipu_kit.emulator.session.serialization import Slices


class Lookup(NamedTuple):
    table: str
    pieces: int  # it is serialised as the matmul is


def tied_lookups(graph: Graph) -> dict[Node, Lookup]:
    """The Gathers that add their gradient straight to the accumulator."""
    roots = {
        name: name for name in graph.trained
    }  # PopART looks for a table through any operator with one input
    for node in graph.nodes:
        if len(node.reads) == 1 and node.reads[0] in roots:
            roots.update(dict.fromkeys(node.writes, roots[node.reads[0]]))
    transposed = {
        node.outputs[0]: roots[node.inputs[0]]
        for node in graph.nodes
        if node.op == "Transpose" and node.inputs[0] in roots
    }
    pieces: dict[str, int] = {}
    for node in graph.nodes:
        if node.op == "MatMul" and node.inputs[1] in transposed:
            mode = node.attributes.get("__serialize_matmul_mode", "none")
            factor = 1 if mode == "none" else node.attributes.get("__serialize_matmul_factor", 1)
            if factor == 1 or mode == "output_channels":
                pieces.setdefault(transposed[node.inputs[1]], factor)
    tables = {
        node: roots.get(node.inputs[0], "")
        for node in graph.nodes
        if node.op == "Gather"
        and not node.attributes.get("axis", 0)
        and "TiedGather" not in disabled_for(graph, node)
    }
    return {node: Lookup(table, pieces[table]) for node, table in tables.items() if table in pieces}


def check_tied_lookups(graph: Graph, sliced: Mapping[str, Slices], optimizer: Optimizer) -> None:
    lookups = tied_lookups(graph)
    settings = optimizer._structure
    for node, (table, _) in lookups.items():
        if "TiedGatherAccumulate" in disabled_for(graph, node):
            raise NotEmulatedError(
                "TiedGather without TiedGatherAccumulate, which loses the lookup's gradient,"
            )
        # PopART looks for the accumulator from the update backwards, through a few kinds of operator only.
        is_found = {
            "Adam": settings.get("weight_decay_mode") is WeightDecayMode.Decay,
            "SGD": not optimizer._of(table).values.get("nesterov"),
        }.get(settings["family"], False)
        accumulators = (len(sliced[table].names) if table in sliced else 1) if is_found else 0
        gathers = sum(lookup.pieces for lookup in lookups.values() if lookup.table == table)
        if accumulators != gathers:
            raise popart_internal_exception(
                f"TiedGatherAccumulate finds {accumulators} accumulators for the {gathers} lookups in '{table}'. "
                "It needs one lookup, and SGD without nesterov or Adam with decoupled weight decay."
            )
    if len(lookups) > 1:
        raise popart_exception(
            "TiedGatherAccumulate takes one table only, as it gives each result the same name."
        )
