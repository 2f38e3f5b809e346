"""Operators outside ONNX's own domain: Graphcore's, and those that the user has registered."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ipu_kit import spec
from ipu_kit.graph.dtypes import Unsupported
from ipu_kit.graph.ir import Node
from ipu_kit.graph.lowering.rules import RULES, Rule, Site
from ipu_kit.graph.lowering.value import Value
from ipu_kit.graph.onnx_export import DOMAIN_VERSION
from ipu_kit.graph.shapes import GRAPHCORE_TYPED

# Attribute forms of ONNX operators, whose rules take the same names.
_AS_ONNX = ("DepthToSpace", "Reshape", "Slice")
GRAPHCORE_OPERATORS = GRAPHCORE_TYPED.union(_AS_ONNX, ["Call"])
# PopART needs these outputs to be there, whether or not they are read.
_LEAST_OUTPUTS = {"GroupNormalization": 3, "Ctc": 2, "ReduceMedian": 2, "Sort": 2}
# It has no default for these: an activation, filled with zeros; and a loss in its input's type.
_DEFAULTS = {"Init": {"tensor_type": 0, "init_type": 1}, "Ctc": {"blank": 0, "outDataType": 0}}


def rule_for(node: Node, custom_ops: Mapping[str, Any]) -> Rule | None:
    for name, custom in custom_ops.items():
        if node.op == name or (node.op, node.domain) == (custom["popart_op"], custom["domain"]):
            return Rule(functools.partial(_custom, custom), None, "")
    entry = spec.operator(node.op, node.domain) if node.domain == spec.GRAPHCORE_DOMAIN else None
    if entry is None:
        return None
    if node.op not in GRAPHCORE_OPERATORS:
        return Rule(
            functools.partial(_custom, {"popart_op": node.op, "domain": node.domain, "version": 1}), None, ""
        )
    if node.op in _AS_ONNX:
        return RULES[node.op]
    if node.op == "Call":
        return Rule(_call, frozenset({"callee"}), "")
    return Rule(_graphcore, frozenset(entry["attributes"]), "")


def _graphcore(site: Site, *inputs: Value | None, **attrs: Any) -> tuple[Value, ...]:
    if site.op == "Detach" and inputs[0] and not inputs[0].is_float:
        return (inputs[0],)
    attrs = {**_DEFAULTS.get(site.op, {}), **attrs}
    count = max(len(site.node.outputs), _LEAST_OUTPUTS.get(site.op, 0))
    names = [value.name if value else "" for value in inputs]
    return tuple(
        map(site.value, site.walk.emitter.multi_op(site.op, names, count, domain=site.node.domain, **attrs))
    )


def _call(site: Site, *inputs: Value, callee: Any) -> tuple[Value, ...]:
    arguments = {info.name: value for info, value in zip(callee.input, inputs)}
    return tuple(site.walk.run_body(callee.node, arguments, [info.name for info in callee.output]))


def _custom(custom: Any, site: Site, /, *inputs: Value | None, **attrs: Any) -> tuple[Value, ...]:
    emitter, node = site.walk.emitter, site.node
    if not all(name in emitter.graph.types for name in node.outputs):
        fix = "Declare them: with `setType` in its torch symbolic, or as value_info in an ONNX file."
        raise Unsupported("The types and shapes of its outputs are not known.", fix)
    emitter.keep(
        replace(
            emitter.origin,
            op=custom["popart_op"],
            domain=custom["domain"],
            inputs=tuple(value.name if value else "" for value in inputs),
            outputs=node.outputs,
            attrs={**attrs, DOMAIN_VERSION: custom["version"]},
        )
    )
    return tuple(map(site.value, node.outputs))
