"""What quantisation saved and cost, layer by layer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ipu_kit.graph.ir import Graph
from ipu_kit.graph.relayout import Nested
from ipu_kit.graph.state import Layout
from ipu_kit.quant.layout import Quantized


@dataclass(frozen=True)
class QuantizedLayer:
    name: str  # of the weight, as in the state dict
    bits: int
    group_size: int  # -1 for one scale per output channel
    bytes_before: int  # as floats on the device
    bytes_after: int  # integers and scales
    relative_error: float | None  # |w - dequantised| / |w| at the build; None if the weight has no values

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def quantization_report(graph: Graph) -> list[QuantizedLayer]:
    """One entry for each quantised weight, in the state dict's order."""
    report = []
    for name, entry in graph.state.items():
        blocks = list(_quantized_blocks(entry.layout))
        if blocks:
            before = sum(block.type.size * graph.types[block.tensors[1]].dtype.itemsize for block in blocks)
            after = sum(graph.types[tensor].nbytes for block in blocks for tensor in block.tensors)
            first = blocks[0]
            report.append(QuantizedLayer(name, first.bits, first.group_size, before, after, _error(blocks)))
    return report


def _quantized_blocks(layout: Layout) -> Iterator[Quantized]:
    if isinstance(layout, Quantized):
        yield layout
    elif isinstance(layout, Nested):
        for inner in layout.inner.values():
            yield from _quantized_blocks(inner)


def _error(blocks: list[Quantized]) -> float | None:
    norms = [block.norms for block in blocks if block.norms]
    if not norms:
        return None
    error, weight = (math.hypot(*column) for column in zip(*norms))
    return error / weight if weight else 0.0
