"""Runs ONNX graphs as PopART would, on PyTorch.

`load_graph` does what a session's constructor does to a model, and `compile_graph` what `prepareDevice` does.
Each raises that step's refusals. The resulting `Program` runs one replica over a group of micro-batches.
"""

from ipu_kit.emulator.engine.custom import register_custom_op
from ipu_kit.emulator.engine.half import round_to_half, round_to_half_
from ipu_kit.emulator.engine.inference import infer_node
from ipu_kit.emulator.engine.loading import load_graph
from ipu_kit.emulator.engine.model import (
    GRADIENT_PREFIX,
    GradientObserver,
    Graph,
    GraphOptions,
    GroupResult,
    Node,
    Progress,
    TensorType,
)
from ipu_kit.emulator.engine.program import Program, compile_graph
from ipu_kit.emulator.engine.randomness import derive_seed
from ipu_kit.emulator.engine.storage_types import isolated, storage_dtype, to_numpy, to_torch

__all__ = [
    "GRADIENT_PREFIX",
    "GradientObserver",
    "Graph",
    "GraphOptions",
    "GroupResult",
    "Node",
    "Program",
    "Progress",
    "TensorType",
    "compile_graph",
    "derive_seed",
    "infer_node",
    "isolated",
    "load_graph",
    "register_custom_op",
    "round_to_half",
    "round_to_half_",
    "storage_dtype",
    "to_numpy",
    "to_torch",
]
