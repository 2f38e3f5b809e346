"""Torch functions that the exporter lacks or gets wrong, spelt with ones that it has.

A rewrite takes the function's own arguments. It returns the result, an OnnxOp, or NotImplemented to leave the
call to the exporter. It runs only if an argument varies, and the torch functions that it calls are captured in
their turn, so those on constants cost nothing in the graph.
"""

# Each module adds its entries to the table.
from ipu_kit.capture.rewrites import (  # noqa: F401
    convolution,
    elementwise,
    layers,
    losses,
    movement,
    recurrent,
    reductions,
    resampling,
    sampling,
)
from ipu_kit.capture.rewrites.promotion import promoted
from ipu_kit.capture.rewrites.table import OnnxOp, find_rewrite

__all__ = ["OnnxOp", "find_rewrite", "promoted"]
