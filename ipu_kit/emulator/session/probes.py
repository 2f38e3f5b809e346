"""Anchors on what the weight update reads and writes, which is outside the engine's graph."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Callable

import numpy as np

from ipu_kit import spec
from ipu_kit.emulator.data_flow import DataFlow
from ipu_kit.emulator.engine import GRADIENT_PREFIX, Graph, TensorType
from ipu_kit.emulator.enums import AnchorReturnTypeId
from ipu_kit.emulator.session import loss_scaling
from ipu_kit.emulator.session.variables import Variables
from ipu_kit.emulator.tensor_info import type_name
from ipu_kit.emulator.updates import ACCUMULATOR_PREFIX, Updater

_FINAL_SCALE = "finalLossScale"
_NORM_PREFIX = "GlobalNorm___"
_UPDATED_PREFIX = "UpdatedVar___"
_INTERNAL_PREFIXES = (*set(spec.reserved_prefixes()) - {GRADIENT_PREFIX}, _FINAL_SCALE, _NORM_PREFIX)


@dataclass(frozen=True)
class Probe:
    type: TensorType
    read: Callable[[], object]  # after an update; one value, or one for each replica


def computed_for(anchor: str) -> str | None:
    """The tensor of the graph that an anchor needs, if any. An accumulator is a running sum of gradients."""
    if anchor.startswith(ACCUMULATOR_PREFIX) and anchor != loss_scaling.COUNTS:
        return anchor.replace(ACCUMULATOR_PREFIX, GRADIENT_PREFIX, 1)
    return None if anchor.startswith(_INTERNAL_PREFIXES) else anchor


def find_probes(
    graph: Graph, variables: Variables, updater: Updater, data_flow: DataFlow, scaled_automatically: bool
) -> dict[str, Probe]:
    single, loss = np.dtype("float32"), graph.types[str(graph.loss)].dtype
    finals = {name for name in data_flow.anchors() if data_flow.art(name).id() is AnchorReturnTypeId.Final}
    probes = {
        f"{_NORM_PREFIX}{group}": Probe(TensorType(single, ()), partial(updater.last_norm, group))
        for group in range(len(updater.clipping))
        # With accumulation, any other anchor is copied before the update, or in a pipeline just once for each.
        if f"{_NORM_PREFIX}{group}" in finals or not updater.reduction.accumulating
    }
    if scaled_automatically:
        probes[_FINAL_SCALE] = Probe(TensorType(single, ()), lambda: updater.last_loss_scale)
    if updater.compiled["constant loss scaling"] is False:
        scale = TensorType(single if scaled_automatically else loss, ())
        probes[f"lossScaling_{type_name(loss)}"] = Probe(scale, lambda: updater.loss_scale)
    for dtype in {graph.types[name].dtype for name in graph.trained}:
        for prefix in updater.streamed_scalars():
            probe = Probe(TensorType(dtype, ()), partial(updater.streamed_scalar, prefix))
            probes[f"{prefix}___default___{type_name(dtype)}"] = probe
    # Variables are copied to the host last in a micro-batch. Accumulation puts the update after that, but
    # still before the end of the step, when Final anchors are copied.
    for name, variable in variables.by_name.items():
        if variable.role == "accumulator":
            if name in finals:
                probes[name] = Probe(variable.type, lambda: 0)
        elif name in finals or not updater.reduction.accumulating:
            probes[name] = Probe(variable.type, partial(variables.on_each_replica, name))
    if not updater.reduction.accumulating:
        probes.update({f"{_UPDATED_PREFIX}{name}": probes[name] for name in graph.trained})
    return probes
