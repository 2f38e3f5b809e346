"""Persistent memory: weights, constants, gradients and optimizer state, each charged to its first reader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from ipu_kit.graph.ir import Graph, Node, TensorType
from ipu_kit.graph.updates import updates
from ipu_kit.optim.conversions import popart_dtype, popart_slots
from ipu_kit.plan.loads import Load
from ipu_kit.plan.setup import Setup


def add_variables(graph: Graph, setup: Setup, loads: Mapping[Node, Load]) -> None:
    readers = {name: node for node in reversed(graph.nodes) for name in node.inputs}
    state_names = {tensor: name for name, entry in graph.state.items() for tensor in entry.layout.tensors}
    locations = {kind: setup.location(kind) for kind in ("weight", "accumulator", "optimizerState")}

    updated = updates(graph)

    def charge(load: Load, field: str, kind: str, tensor: TensorType) -> None:
        on_chip, off_chip = locations[kind].split(tensor)
        setattr(load, field, getattr(load, field) + on_chip)
        load.off_chip += off_chip
        # State is updated shard by shard, but a weight or a gradient is needed whole.
        load.temporaries += off_chip if kind == "optimizerState" else tensor.nbytes - on_chip

    for name, weight in graph.weights.items():
        if name not in readers:
            continue
        load, tensor = loads[readers[name]], graph.types[name]
        charge(load, "weights", "weight", tensor)
        load.cache += tensor.nbytes if name in updated else 0
        if not (weight.trainable and setup.training):
            continue
        load.operators += 1
        if setup.accumulating:
            is_half = setup.state_settings.accum_type == "FLOAT16"
            charge(
                load,
                "gradients",
                "accumulator",
                TensorType(np.dtype("f2" if is_half else "f4"), tensor.shape),
            )
            load.temporaries += tensor.nbytes
        else:
            load.gradients += tensor.nbytes
        for state in _optimizer_state(setup, state_names.get(name, name), tensor):
            charge(load, "optimizer_state", "optimizerState", state)
    _add_constants(graph, loads)


def _optimizer_state(setup: Setup, name: str, weight: TensorType) -> Iterator[TensorType]:
    spec, settings = setup.optimizer, setup.state_settings
    if spec is not None:
        for prefix, is_scalar in popart_slots(spec, name, settings).items():
            yield TensorType(popart_dtype(spec, prefix, settings), () if is_scalar else weight.shape)


def _add_constants(graph: Graph, loads: Mapping[Node, Load]) -> None:
    """Every IPU that reads a constant has a copy. Equal ones, such as each layer's mask, need only one."""
    contents = {
        name: (value.shape, value.dtype, hash(value.tobytes())) for name, value in graph.constants.items()
    }
    held = set()
    for node in graph.nodes:
        for name in node.inputs:
            if name in contents and (contents[name], node.placement.ipu) not in held:
                held.add((contents[name], node.placement.ipu))
                loads[node].constants += graph.types[name].nbytes
