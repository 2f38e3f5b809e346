"""Rewrites ONNX, up to the newest opset, as the operators that PopART runs.

`walk` visits the nodes. Each of the other modules adds one family of operators to the table in `rules`.
"""

from ipu_kit.graph.lowering import (  # noqa: F401
    activations,
    control,
    convolution,
    creation,
    elementwise,
    functions,
    indexing,
    linear,
    losses,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shaping,
    spectral,
)
from ipu_kit.graph.lowering.walk import lower, lower_node

__all__ = ["lower", "lower_node"]
