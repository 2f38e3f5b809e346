"""What PopART refuses only in `prepareDevice`, when it lowers the graph to Poplar."""

from __future__ import annotations

import numpy as np

from ipu_kit.emulator.engine.definition import Kernel
from ipu_kit.emulator.engine.model import Graph, Node
from ipu_kit.emulator.exceptions import popart_exception, poplar_exception
from ipu_kit.spec import input_types, limits, operator

_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32"}

# Operators, and gradients by input, that have no lowering of their own: a pattern must replace them.
_PATTERNS = {
    "ConvTranspose": "ConvTranspose",
    "Cosh": "CoshOp",
    "RandomNormalLike": "RandomNormalLikeOpPattern",
    "RandomUniformLike": "RandomUniformLikeOpPattern",
    "Upsample": "UpsampleToResize",
}
_GRADIENT_PATTERNS = {
    **{(op, 0): f"{op}GradOp" for op in ["Cos", "Exp", "Expm1", "Log", "Log1p", "Reciprocal", "Sin", "Sqrt"]},
    **{(op, index): f"{op}Arg{index}GradOp" for op in ["Atan2", "Div", "Pow"] for index in (0, 1)},
    ("ConvTranspose", 1): "ConvFlipWeightsGradOp",
    ("Fmod", 0): "FmodArg0GradOp",
    ("Mul", 0): "MulArgGradOp",
    ("Mul", 1): "MulArgGradOp",
    ("Sub", 1): "SubtractArg1GradOp",
}


def check_tensors(graph: Graph) -> None:
    casts = [node.outputs[0] for node in graph.nodes if node.op == "Cast"]
    roles = {"input": graph.streams, "variable": graph.variables, "anchor": graph.anchors, "cast": casts}
    for role, names in roles.items():
        for name in names:
            _check_width(role, name, graph.types[name].dtype)
    for name, value in graph.constants.items():
        _check_constant(name, value, graph.options.narrow_constants)


def check_node(graph: Graph, node: Node, kernel: Kernel) -> None:
    backward = not graph.differentiated.isdisjoint(node.writes)
    differentiated = [i for i, name in enumerate(node.inputs) if backward and name in graph.differentiated]
    if reason := kernel.device_refusal or (kernel.device_gradient_refusal if differentiated else ""):
        raise popart_exception(f"{node}: {reason}")
    if operator(node.op, node.domain) is None:
        return
    _check_element_types(graph, node)
    required = limits(node.op).get("needs_gradient")
    if differentiated and required is not None and node.outputs[required] not in graph.differentiated:
        raise popart_exception(
            f"{node}: its backward pass reads the gradient of output {required}, which has none."
        )
    needed = [_PATTERNS.get(node.op), *(_GRADIENT_PATTERNS.get((node.op, i)) for i in differentiated)]
    if pattern := next((each for each in needed if each in graph.options.disabled_patterns), None):
        raise popart_exception(f"{node}: PopART can lower it only with the pattern {pattern}, which is off.")


def _check_element_types(graph: Graph, node: Node) -> None:
    for index, name in enumerate(node.inputs if limits(node.op) else ()):
        dtype = graph.types[name].dtype.name if name else ""
        if name and _NARROWER.get(dtype, dtype) not in (allowed := input_types(node.op, index)):
            raise poplar_exception(
                f"{node}: an IPU has no arithmetic on {dtype} for its input {index}. Cast it to {' or '.join(allowed)}."
            )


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
