"""The variables that a PopART session is expected to hold: weights, optimizer state and the loss scale."""

from __future__ import annotations

from ipu_kit.graph.ir import TensorType
from ipu_kit.prepare.prepared import Prepared, state_variables

LOSS_SCALE_FACTOR = "lossScaleUpdateFactor"


def expected_variables(prepared: Prepared) -> dict[str, TensorType]:
    graph = prepared.graph
    variables = {**{name: graph.types[name] for name in graph.weights}, **state_variables(prepared)}
    if graph.loss is not None and graph.training and prepared.strategy.loss_scaling == "auto":
        variables[LOSS_SCALE_FACTOR] = TensorType(graph.types[graph.loss].dtype, ())
    return variables
