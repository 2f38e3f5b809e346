"""Finding a node's definition, its output types and, where PopART folds it, its value."""

from __future__ import annotations

from collections import ChainMap
from typing import Any, Iterable, Mapping, TypeVar, cast

import numpy as np
import onnx

import ipu_kit.emulator.engine.ops  # noqa: F401  (fills DEFINITIONS)
from ipu_kit.emulator.engine.definition import DEFINITIONS, Call, Kernel
from ipu_kit.emulator.engine.model import GraphOptions, Node, TensorType
from ipu_kit.emulator.engine.protos import read_node, read_opsets
from ipu_kit.emulator.engine.storage_types import borrow, isolated, to_numpy
from ipu_kit.emulator.engine.subgraphs import inlined
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception
from ipu_kit.spec import ONNX_DOMAIN, operator, popart_ops

_T = TypeVar("_T")

HOST_OPS = frozenset({"Constant", "ConstantOfShape", "Shape"})
"""Evaluated at construction whatever their inputs are."""

# PopART rewrites these into operators that it folds.
_FOLDABLE_AFTER_REWRITE = frozenset({"DepthToSpace", "SpaceToDepth", "Mod", "Remainder"})


def infer_node(
    proto: onnx.NodeProto,
    opsets: Mapping[str, int],
    types: Mapping[str, TensorType],
    values: Mapping[str, np.ndarray],
) -> tuple[dict[str, TensorType], dict[str, np.ndarray]]:
    """The types of a node's outputs, and the values of those that fold, as the Builder reports them.

    `opsets` maps domains ("" or "ai.onnx", "ai.graphcore") to versions. `values` holds what is known of the
    inputs: initializers and earlier results. Both results are empty if the types cannot be known yet, or if
    the node is wrong: refusing it is left to the session.
    """
    new_types: dict[str, TensorType] = {}
    new_values: dict[str, np.ndarray] = {}
    all_types, all_values = ChainMap(new_types, cast(Any, types)), ChainMap(new_values, cast(Any, values))
    try:
        for node in (read_node(each, read_opsets(opsets)) for each in inlined(proto)):
            if not all(name in all_types for name in node.reads):
                return {}, {}
            inputs = [all_types.get(name) for name in node.inputs]
            kernel = define(Call(node, inputs, GraphOptions(), known=all_values.get))
            new_types.update(output_types(node, kernel))
            if node.op in HOST_OPS or (is_foldable(node) and all(name in all_values for name in node.reads)):
                new_values[node.outputs[0]] = evaluate(node, kernel, all_values)
    except (popart_exception, NotEmulatedError):
        return {}, {}
    return _only(new_types, proto.output), _only(new_values, proto.output)


def _only(found: dict[str, _T], names: Iterable[str]) -> dict[str, _T]:
    return {name: found[name] for name in names if name in found}


def check_version(node: Node, options: GraphOptions) -> None:
    entry = operator(node.op, node.domain)
    if node.domain != ONNX_DOMAIN or entry is None:
        return
    accepted = entry["model_opsets"]
    if node.opset < accepted[0] or (options.strict_op_versions and node.opset not in accepted):
        raise popart_exception(
            f"{node}: PopART runs it at opsets {accepted[0]} to {accepted[-1]}, and the model's is {node.opset}."
        )


def define(call: Call) -> Kernel:
    node = call.node
    definition = DEFINITIONS.get((node.domain, node.op))
    if definition is None:
        if operator(node.op, node.domain) or node.op in popart_ops()["ai.graphcore_internal"]:
            raise NotEmulatedError(f"The operator {node.op}")
        call.refuse(f"PopART has no operator {node.domain}::{node.op}, and no custom one is registered")
    kernel = definition(call)
    surplus = any(node.outputs[len(kernel.types) :])
    call.require(not surplus, f"it has {len(node.outputs)} outputs, and PopART gives {len(kernel.types)}")
    return kernel


def output_types(node: Node, kernel: Kernel) -> dict[str, TensorType]:
    return {name: each for name, each in zip(node.outputs, kernel.types) if name}


def is_foldable(node: Node) -> bool:
    entry = operator(node.op, node.domain)
    return entry is not None and (entry["const_foldable"] or node.op in _FOLDABLE_AFTER_REWRITE)


def evaluate(node: Node, kernel: Kernel, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """The only output of a foldable node."""
    names = () if node.op in HOST_OPS else node.inputs
    with isolated():
        inputs = [
            borrow(values[name]) if name and index not in node.static_inputs else None
            for index, name in enumerate(names)
        ]
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            return to_numpy(kernel.run(*inputs), kernel.types[0].dtype)
        except (IndexError, RuntimeError) as error:
            raise popart_exception(f"{node}: folding its constant inputs failed: {error}") from error
