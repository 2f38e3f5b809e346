from __future__ import annotations

from typing import Mapping, Sequence

import onnx

from ipu_kit.emulator.engine.model import Graph, GraphOptions, TensorType


def load_graph(
    model: onnx.ModelProto,
    anchors: Sequence[str],
    *,
    loss: str | None = None,
    input_types: Mapping[str, TensorType] | None = None,
    options: GraphOptions | None = None,
) -> Graph:
    """Fold, type and prune a model, for training if `loss` is given.

    `input_types` is the session's InputShapeInfo. An entry for an initializer gives the shape that the graph
    sees, where the stored value has a leading axis of replica groups. External data must be loaded already.
    """
    raise NotImplementedError
