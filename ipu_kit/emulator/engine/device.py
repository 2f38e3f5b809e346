"""What PopART refuses only in `prepareDevice`, when it lowers the graph to Poplar."""

from __future__ import annotations

from typing import Mapping

import numpy as np

from ipu_kit.emulator.engine.definition import Kernel
from ipu_kit.emulator.engine.model import Graph, Node
from ipu_kit.emulator.exceptions import popart_exception

_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32"}


def check_for_device(graph: Graph, kernels: Mapping[Node, Kernel]) -> None:
    casts = [node.outputs[0] for node in graph.nodes if node.op == "Cast"]
    roles = {"input": graph.streams, "variable": graph.variables, "anchor": graph.anchors, "cast": casts}
    for role, names in roles.items():
        for name in names:
            _check_width(role, name, graph.types[name].dtype)
    for name, value in graph.constants.items():
        _check_constant(name, value, graph.options.narrow_constants)
    for node, kernel in kernels.items():
        differentiated = not graph.differentiated.isdisjoint(node.reads)
        differentiated = differentiated and not graph.differentiated.isdisjoint(node.writes)
        if reason := kernel.device_refusal or (kernel.device_gradient_refusal if differentiated else ""):
            raise popart_exception(f"{node}: {reason}")


def _check_width(role: str, name: str, dtype: np.dtype) -> None:
    if dtype.name in _NARROWER:
        raise popart_exception(
            f"The {role} '{name}' is {dtype.name}, and an IPU has no 64-bit types. Use {_NARROWER[dtype.name]}."
        )


def _check_constant(name: str, value: np.ndarray, narrow: bool) -> None:
    if not narrow or value.dtype.kind == "f":
        _check_width("constant", name, value.dtype)
    elif value.dtype.name in _NARROWER and not np.array_equal(
        value.astype(_NARROWER[value.dtype.name]), value
    ):
        raise popart_exception(f"The constant '{name}' holds a value that does not fit in 32 bits.")
