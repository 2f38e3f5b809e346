"""Decompositions: torch functions spelt with simpler ones, or kept whole as one ONNX operator.

A rewrite takes the function's own arguments. It returns the result, an OnnxOp, or NotImplemented to leave the
call to its ATen operators and `trace/aten.py`. It also serves an ATen operator of its name that has no entry
there. It runs only if an argument varies, and the torch functions that it calls are captured in their turn, so
those on constants cost nothing in the graph.
"""

# Each module adds its entries to the table.
from ipu_kit.capture.rewrites import (  # noqa: F401
    convolution,
    elementwise,
    layers,
    linear_algebra,
    losses,
    movement,
    ordering,
    recurrent,
    reductions,
    resampling,
    sampling,
    special,
)
from ipu_kit.capture.rewrites.promotion import promoted, scalars_as_vectors
from ipu_kit.capture.rewrites.refusals import way_round
from ipu_kit.capture.rewrites.table import IN_FP32, OnnxOp, Output, find_rewrite

__all__ = ["IN_FP32", "OnnxOp", "Output", "find_rewrite", "promoted", "scalars_as_vectors", "way_round"]
