"""Torch functions that the exporter lacks or gets wrong, spelt with ones that it has.

A rewrite takes the function's own arguments. It returns the result, an OnnxOp, or NotImplemented to leave the
call to the exporter.
"""

from ipu_kit.capture.rewrites import convolution, layers, losses
from ipu_kit.capture.rewrites.table import REWRITES, OnnxOp, Refusal

__all__ = ["REWRITES", "OnnxOp", "Refusal", "convolution", "layers", "losses"]
