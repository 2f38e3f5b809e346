"""Inlining: a Call or an If gives way to the nodes of its graphs.

The generated code skips the nodes of a branch that is not taken.
"""

from __future__ import annotations

from typing import Iterator

import onnx
from onnx import helper

from ipu_kit.emulator.engine.definition import FUSED_DOMAIN
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception
from ipu_kit.spec import GRAPHCORE_DOMAIN, ONNX_DOMAIN


def inlined(proto: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node itself or, for a Call or an If, the nodes of its graphs with names of their own."""
    operator = (proto.domain or ONNX_DOMAIN, proto.op_type)
    if operator == (GRAPHCORE_DOMAIN, "Call"):
        callee = _callee(proto)
        names = {formal.name: actual for formal, actual in zip(callee.input, proto.input)}
        yield from _body(proto, callee, callee.name, names)
        for formal, actual in zip(callee.output, proto.output):
            yield _result(proto, "Identity", "", [names.get(formal.name, formal.name)], actual)
    elif operator == (ONNX_DOMAIN, "If"):
        sides = []
        for side in ("then_branch", "else_branch"):
            graph, names = _branch(proto, side), {}
            yield from _body(proto, graph, side, names)
            sides.append([names.get(formal.name, formal.name) for formal in graph.output])
        for actual, *results in zip(proto.output, *sides):
            yield _result(proto, "Branch", FUSED_DOMAIN, [proto.input[0], *results], actual)
    else:
        yield proto


def _placement(proto: onnx.NodeProto) -> dict[str, onnx.AttributeProto]:
    return {each.name: each for each in proto.attribute if each.name.startswith("__")}


def _body(
    proto: onnx.NodeProto, graph: onnx.GraphProto, prefix: str, names: dict[str, str]
) -> Iterator[onnx.NodeProto]:
    """`names` gains the new name of each tensor that the graph makes."""
    # A subgraph runs in its caller's stage, but its nodes name their IPU themselves.
    inherited = {name: each for name, each in _placement(proto).items() if name != "__ipu_number"}
    constants = [helper.make_node("Constant", [], [each.name], value=each) for each in graph.initializer]
    for inner in (each for node in (*constants, *graph.node) for each in inlined(node)):
        names.update({name: f"{proto.output[0]}/{prefix}/{name}" for name in inner.output if name})
        copy = helper.make_node(
            inner.op_type,
            [names.get(name, name) for name in inner.input],
            [names.get(name, name) for name in inner.output],
            inner.name,
            domain=inner.domain,
        )
        copy.attribute.extend({**{each.name: each for each in inner.attribute}, **inherited}.values())
        yield copy


def _result(proto: onnx.NodeProto, op: str, domain: str, inputs: list[str], output: str) -> onnx.NodeProto:
    result = helper.make_node(op, inputs, [output], proto.name, domain=domain)
    result.attribute.extend(_placement(proto).values())
    return result


def _branch(proto: onnx.NodeProto, side: str) -> onnx.GraphProto:
    graph = next((each.g for each in proto.attribute if each.name == side), None)
    if graph is None or len(graph.output) != len(proto.output) or not proto.output:
        raise popart_exception(f"If '{proto.name}' needs a '{side}' with as many outputs as it has itself.")
    for node in graph.node:
        if graph.name and any(graph.name in name for name in node.output):
            raise popart_exception(
                f"PopART loses a tensor whose name contains that of its graph, '{graph.name}'."
            )
        if node.op_type in ("CopyVarUpdate", "If"):
            raise NotEmulatedError(f"The operator {node.op_type} inside an If")
    return graph


def _callee(proto: onnx.NodeProto) -> onnx.GraphProto:
    callee = next((each.g for each in proto.attribute if each.name == "callee"), None)
    if callee is None or not callee.name:
        raise popart_exception(f"Call '{proto.name}' needs the attribute 'callee', a graph with a name.")
    wanted, given = (len(callee.input), len(callee.output)), (len(proto.input), len(proto.output))
    if wanted != given or not proto.output:
        raise popart_exception(
            f"Call '{proto.name}' has {given[0]} input(s) and {given[1]} output(s), "
            f"and the graph '{callee.name}' has {wanted[0]} and {wanted[1]}. It needs at least one output."
        )
    return callee
