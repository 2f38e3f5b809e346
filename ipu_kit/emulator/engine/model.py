"""The static graph that the engine runs, and what goes into and comes out of a run."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, Iterable, Sequence

import numpy as np

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike

GRADIENT_PREFIX = "Gradient___"

Progress = Callable[[int, int], None]
"""Called with the units of work done and their total."""

GradientObserver = Callable[[str, "torch.Tensor"], None]
"""Called with a tensor's name and its loss-scaled gradient, of one micro-batch or of several stacked."""


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> TensorType:
        return cls(array.dtype, tuple(array.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def storage_bytes(self) -> int:
        return self.size * (4 if self.is_half else self.dtype.itemsize)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_half(self) -> bool:
        return self.dtype == np.float16

    def with_shape(self, shape: Iterable[int]) -> TensorType:
        return TensorType(self.dtype, tuple(int(size) for size in shape))

    def with_dtype(self, dtype: DTypeLike) -> TensorType:
        return TensorType(np.dtype(dtype), self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


@dataclass(eq=False)
class Node:
    """One operator. An omitted input or output is the empty string."""

    op: str
    domain: str  # "ai.onnx", "ai.graphcore" or a custom operator's
    opset: int  # the version of `domain` that the model imports
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]  # int, float, str, np.ndarray or a list; includes `__ipu_number` and its kin
    index: int = 0  # position in the ONNX graph
    # Inputs that are read once, at construction, such as a Reshape's shape. They are blank in `inputs`.
    static_inputs: dict[int, np.ndarray] = field(default_factory=dict)
    static_names: dict[int, str] = field(default_factory=dict)  # what they were called

    @property
    def reads(self) -> list[str]:
        return [name for name in self.inputs if name]

    @property
    def writes(self) -> list[str]:
        return [name for name in self.outputs if name]

    def __str__(self) -> str:
        return f"{self.op} '{self.name or next(iter(self.writes), '')}'"


def ancestors(nodes: Sequence[Node], tensors: Iterable[str]) -> list[Node]:
    """The nodes that the tensors depend on, in their order."""
    needed, kept = set(tensors), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.writes):
            kept.append(node)
            needed.update(node.reads)
    return kept[::-1]


@dataclass(frozen=True)
class GraphOptions:
    """The session options and patterns that the engine obeys, with PopART's defaults."""

    constant_weights: bool = True  # read in inference only
    strict_op_versions: bool = True
    narrow_constants: bool = True  # enableSupportedDataTypeCasting
    stochastic_rounding: bool = False
    floating_point_checks: bool = False
    stable_norm: bool = False  # enableStableNorm
    strided_group_norm: bool = False  # groupNormStridedChannelGrouping
    prune: bool = True  # enablePrune
    disabled_patterns: frozenset[str] = frozenset()


@dataclass(eq=False)
class Graph:
    """A model after constant folding and pruning. Every shape is one micro-batch's on one replica."""

    nodes: list[Node]  # in program order
    types: dict[str, TensorType]  # every surviving tensor, and `Gradient___t` for each t that has a gradient
    streams: tuple[str, ...]  # the inputs that the host must feed
    unused_streams: tuple[str, ...]  # inputs of the model that nothing reads
    constants: dict[str, np.ndarray]
    variables: dict[str, np.ndarray]  # initial values, read-only
    trained: tuple[str, ...]  # the variables that get a gradient
    statistics: dict[str, str]  # each variable that the graph updates, and its new value's name
    differentiated: frozenset[str]  # the forward tensors that get a gradient
    anchors: tuple[str, ...]
    loss: str | None  # None in inference
    random: bool  # has a random operator, or rounds stochastically
    options: GraphOptions

    @property
    def training(self) -> bool:
        return self.loss is not None

    @property
    def updated(self) -> list[str]:
        """The variables that a CopyVarUpdate replaces in each micro-batch."""
        return [node.inputs[0] for node in self.nodes if node.op == "CopyVarUpdate"]


@dataclass
class GroupResult:
    """What one replica computed over a group of micro-batches."""

    # Shape [micro-batches, *tensor], in the tensor's own dtype. May alias an input or a variable: copy it out.
    anchors: dict[str, np.ndarray]
    # For each trained variable, the float32 sum over the group, loss scale included. Each is contiguous,
    # shares no memory with another, and is the caller's to overwrite.
    gradients: dict[str, torch.Tensor]
