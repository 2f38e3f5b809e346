from __future__ import annotations

from typing import Mapping

import numpy as np
import onnx

from ipu_kit.emulator.engine.model import TensorType


def infer_node(
    proto: onnx.NodeProto,
    opsets: Mapping[str, int],
    types: Mapping[str, TensorType],
    values: Mapping[str, np.ndarray],
) -> tuple[dict[str, TensorType], dict[str, np.ndarray]]:
    """The types of a node's outputs, and the values of those that fold, as the Builder reports them.

    `opsets` maps domains ("" or "ai.onnx", "ai.graphcore") to versions. `values` holds what is known of the
    inputs: initializers and earlier results. Both results are empty if the types cannot be known yet.
    """
    raise NotImplementedError
