"""Buffers that forward writes or replaces. Each becomes a variable that the graph updates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ipu_kit.capture.dataflow import Dataflow
from ipu_kit.capture.module.state import Slot
from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.updates import UPDATE
from ipu_kit.spec import GRAPHCORE_DOMAIN


def final_values(slots: Iterable[Slot]) -> dict[Slot, Tensor]:
    """What each written buffer holds once forward has returned."""
    return {slot: _replacement(slot) if _fits(slot) else slot.stand_in for slot in slots if slot.is_written}


def note_replacements(slots: Iterable[Slot], flow: Dataflow) -> None:
    """Find `self.total = self.total + x`. An unsaved buffer that was not read first is only a cache."""
    for slot in slots:
        if slot.may_be_written and _fits(slot) and (slot.persistent or flow.memory(slot.stand_in).read):
            old, new = slot.stand_in, _replacement(slot)
            if not old.is_set_to(new) and (flow.varies(new) or not torch.equal(old, new)):
                slot.was_written = True


def kept_stand_ins(slots: Iterable[Slot]) -> list[Tensor]:
    """Those whose replacement the device will keep."""
    return [slot.stand_in for slot in slots if slot.is_written and _fits(slot)]


def _replacement(slot: Slot) -> Tensor:
    table, key = slot.places[0]
    return table[key]


def _fits(slot: Slot) -> bool:
    """Whether all the buffer's names now stand for one tensor, of the shape and type that it had."""
    first, *others = [table.get(key) for table, key in slot.places] or [None]
    same = isinstance(first, Tensor) and (first.shape, first.dtype) == (
        slot.stand_in.shape,
        slot.stand_in.dtype,
    )
    return same and all(other is first for other in others)


def add_updates(graph: Graph, new_values: Mapping[str, str]) -> None:
    """Each update follows the node that makes its value, and so stays in that scope."""
    variables = {value: variable for variable, value in new_values.items()}
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        for value in filter(variables.__contains__, node.outputs):
            inputs, outputs = (variables[value], value), (f"{variables[value]}@updated",)
            nodes.append(Node(UPDATE, inputs, outputs, {}, GRAPHCORE_DOMAIN, node.scope, node.source))
        trains = node.op == "BatchNormalization" and len(node.outputs) > 1
        if trains and not new_values.keys().isdisjoint(node.inputs[3:]):
            message = "Both this layer and forward itself write to its running statistics."
            graph.problems.append(node.problem("capture", message, "Leave them to the layer."))
    graph.nodes = nodes
