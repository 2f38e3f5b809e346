"""Compiler hints: operators that change how a model is compiled and not its results. Each becomes a scope setting."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from ipu_kit.graph.ir import Graph, Node, Scope
from ipu_kit.poptorch._impl import TRACE, scope
from ipu_kit.poptorch._utils import flattenTensorStructure
from ipu_kit.poptorch.enums import MatMulSerializationMode, MultiConvPlanType, OverlapMode
from ipu_kit.poptorch.ops import check_arguments
from ipu_kit.poptorch.poptorch_core import Error, require, require_type

_MARK = "poptorch_mark"
_PROPORTION = "available_memory_proportion"
_PLANNED = ("Conv", "ConvTranspose", "Gather", "GatherElements", "Gemm", "MatMul", "ScatterElements")
_VIEWS = ("Cast", "Identity", "Reshape")


def _marked(tensor: Tensor, **settings: Any) -> Tensor:
    """The product stands for the mark in the captured graph, where a copy or a view would leave no node."""
    if not TRACE.get() or not tensor.is_floating_point():
        return tensor
    with scope(_MARK, **settings):
        return tensor * 1.0


def recomputationCheckpoint(*tensors: Any) -> Any:
    if len(tensors) == 1 and isinstance(tensors[0], (tuple, list)):
        return type(tensors[0])(map(recomputationCheckpoint, tensors[0]))
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise ValueError("poptorch.recomputationCheckpoint takes only tensors.")
    marked = tuple(_marked(tensor, recompute=True) for tensor in tensors)
    return marked[0] if len(marked) == 1 else marked


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    check_arguments("set_available_memory", Tensor, tensor=tensor)
    return _marked(tensor, available_memory_proportion=available_memory_proportion)


def with_marks_applied(graph: Graph, *, uses_checkpoints: bool) -> Graph:
    """Each mark's setting moves to the operator that it is for. A checkpoint does not turn recomputation on."""
    producers, changed = graph.producers(), {}
    for mark in (node for node in graph.nodes if node.scope.name == _MARK):
        settings = mark.scope.settings
        changed[mark] = replace(mark, op="Identity", inputs=mark.inputs[:1], scope=mark.scope.chain()[-2])
        node: Node | None = mark
        while node is not None and not _takes(node, settings):
            node = producers.get(node.inputs[0]) if node.inputs else None
        if node is not None and (uses_checkpoints or _PROPORTION in settings):
            changed[node] = replace(node, scope=Scope("", changed.get(node, node).scope, settings))
    return replace(graph, nodes=[changed.get(node, node) for node in graph.nodes])


def _takes(node: Node, settings: Mapping[str, Any]) -> bool:
    return (
        node.op in _PLANNED if _PROPORTION in settings else node.op not in _VIEWS and node.scope.name != _MARK
    )


def serializedMatMul(
    lhs: Tensor, rhs: Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> Tensor:
    require_type(mode, MatMulSerializationMode, "mode")
    require_type(factor, int, "factor")
    require_type(keep_precision, bool, "keep_precision")
    if not TRACE.get() or mode is MatMulSerializationMode.Disabled or factor < 2:
        return torch.matmul(lhs, rhs)
    sizes = {
        "input_channels": lhs.shape[-2:-1],
        "reducing_dim": lhs.shape[-1:],
        "output_channels": rhs.shape[1:][-1:],
    }
    if (size := sizes[mode.value].numel()) % factor:
        raise Error(
            f"poptorch.serializedMatMul: the factor {factor} does not divide the {mode.value}, {size}."
        )
    has_weight = any(isinstance(each, torch.nn.Parameter) for each in (rhs, rhs._base))
    with scope(serialize={"factor": factor, "mode": mode.value} if has_weight else None):
        return torch.matmul(lhs, rhs)


def _overlapped(side: str, tensors: Any, mode: OverlapMode) -> Any:
    if (trace := TRACE.get()) and mode != OverlapMode.NoOverlap:
        trace.overlapped[side] += flattenTensorStructure(tensors)
    return tensors


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    return _overlapped("input", input_tensors, mode)


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    return _overlapped("output", output_tensors, mode)


class NameScope:
    def __init__(self, name: str) -> None:
        require_type(name, str, "NameScope")
        self.name = name

    def __enter__(self) -> None:
        self._scope = scope(self.name)
        self._scope.__enter__()

    def __exit__(self, *_: object) -> None:
        self._scope.__exit__(None, None, None)


class Attribute:
    """Attributes of PopART's operators, such as those that steer outlining. The emulator reads none."""

    def __init__(self, **kwargs: dict[str, str]) -> None:
        for name, entries in kwargs.items():
            require_type(entries, dict, name)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


def _is_all(value: Any, kind: type) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return value is None or (bool(items) and all(isinstance(item, kind) for item in items))


class MultiConv:
    """Its settings are checked. They steer Poplar's planner, so the convolutions run as usual."""

    def availableMemoryProportions(self, value: Any) -> Self:
        require(_is_all(value, float), f"The proportions are floats, not {value!r}.")
        return self

    def partialsTypes(self, value: Any) -> Self:
        if not {*(value if isinstance(value, (list, tuple)) else [value])} <= {torch.half, torch.float}:
            raise ValueError(f"Partial sums are torch.float or torch.half, not {value!r}.")
        return self

    def enableConvDithering(self, value: Any) -> Self:
        if not _is_all(value, bool):
            raise ValueError(f"enableConvDithering takes bools, not {value!r}.")
        return self

    def planType(self, value: MultiConvPlanType | None) -> Self:
        require(value is None or isinstance(value, MultiConvPlanType), f"{value!r} is no MultiConvPlanType.")
        return self

    def perConvReservedTiles(self, value: int) -> Self:
        require_type(value, int, "perConvReservedTiles")
        return self

    def cycleBackOff(self, value: float) -> Self:
        require_type(value, float, "cycleBackOff")
        return self

    def __enter__(self) -> None:
        if trace := TRACE.get():
            if trace.convolutions is not None:
                raise Error("One poptorch.MultiConv cannot be inside another.")
            trace.convolutions = 0

    def __exit__(self, error: object, *_: object) -> None:
        if (trace := TRACE.get()) and not error:
            if not trace.convolutions:
                raise Error("This poptorch.MultiConv holds no convolution.")
            trace.convolutions = None
