"""Weight-only quantisation to int8 and int4."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
