"""Replacing a Call by the nodes of the graph that it calls."""

from __future__ import annotations

from typing import Iterator

import onnx
from onnx import helper

from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.spec import GRAPHCORE_DOMAIN


def inlined(proto: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node itself or, for a Call, its callee's nodes with names of their own."""
    if (proto.domain, proto.op_type) != (GRAPHCORE_DOMAIN, "Call"):
        yield proto
        return
    callee = _callee(proto)
    placement = {each.name: each for each in proto.attribute if each.name.startswith("__")}
    names = {formal.name: actual for formal, actual in zip(callee.input, proto.input)}
    constants = [helper.make_node("Constant", [], [each.name], value=each) for each in callee.initializer]
    for inner in (*constants, *callee.node):
        names.update({name: f"{proto.output[0]}/{callee.name}/{name}" for name in inner.output if name})
        copy = helper.make_node(
            inner.op_type,
            [names.get(name, name) for name in inner.input],
            [names.get(name, name) for name in inner.output],
            inner.name,
            domain=inner.domain,
        )
        # A callee runs in its caller's stage, but its nodes name their IPU themselves.
        inherited = {name: each for name, each in placement.items() if name != "__ipu_number"}
        copy.attribute.extend({**{each.name: each for each in inner.attribute}, **inherited}.values())
        yield from inlined(copy)
    for formal, actual in zip(callee.output, proto.output):
        result = helper.make_node("Identity", [names.get(formal.name, formal.name)], [actual], proto.name)
        result.attribute.extend(placement.values())
        yield result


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
