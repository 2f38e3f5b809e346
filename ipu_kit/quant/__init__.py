"""Weight-only quantisation to int8 and int4."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipu_kit.lazy import lazy_exports

if TYPE_CHECKING:
    from ipu_kit.quant.functional import weight_dequantize, weight_only_linear, weight_quantize
    from ipu_kit.quant.report import QuantizedLayer, quantization_report

__all__ = [
    "QuantizedLayer",
    "quantization_report",
    "weight_dequantize",
    "weight_only_linear",
    "weight_quantize",
]

_HOMES = {
    "QuantizedLayer": "report",
    "quantization_report": "report",
    "weight_dequantize": "functional",
    "weight_only_linear": "functional",
    "weight_quantize": "functional",
}
__getattr__ = lazy_exports(__name__, _HOMES)
