"""Operators that the ONNX library defines as functions of simpler ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs
from onnx import helper as onnx_helper

from ipu_kit import spec
from ipu_kit.graph.dtypes import INT32, INT64, Unsupported, to_code
from ipu_kit.graph.ir import Node
from ipu_kit.graph.lowering.rules import Rule, Site, rule
from ipu_kit.graph.lowering.value import Value
from ipu_kit.graph.onnx_export import make_attributes

_REWRITE = "Rewrite that part with other operators, or register your own with `strategy.add_custom_op`."


def rule_for(node: Node, opset: int) -> Rule:
    """The last resort for an operator without a rule of its own."""
    if node.op in ("NonMaxSuppression", "Unique"):
        raise Unsupported("Its output shape depends on the data.", "Do this step on the host, after `run`.")
    schema = _schema(node, opset)
    if schema is None or not (schema.has_function or schema.has_context_dependent_function):
        where = f" of domain {node.domain!r}" if node.domain else ""
        raise Unsupported(
            f"PopART has no such operator{where}, and it cannot be built from others.", _REWRITE
        )
    return Rule(expand_function, frozenset(schema.attributes), "")


@rule(
    *(
        "AffineGrid",
        "Attention",
        "BlackmanWindow",
        "CausalConvWithState",
        "CenterCropPad",
        "DynamicQuantizeLinear",
    ),
    *(
        "GeGLU",
        "GroupedMatMul",
        "HammingWindow",
        "HannWindow",
        "LinearAttention",
        "RotaryEmbedding",
        "SwiGLU",
    ),
    note="needs an `onnx` package that defines it",
)
def expand_function(site: Site, *inputs: Value | None, **attrs: Any) -> tuple[Any, ...]:
    schema = _schema(site.node, site.opset)
    if schema is None:
        raise Unsupported(f"The installed onnx does not define it at opset {site.opset}.", "Upgrade onnx.")
    if unknown := sorted(attrs.keys() - schema.attributes.keys()):
        raise Unsupported(f"The installed onnx does not know its attribute {unknown[0]!r}.", "Upgrade onnx.")
    given = {attribute.name: attribute for attribute in make_attributes(attrs)}
    function = _function(site, schema, inputs, given)
    defaults = {
        name: entry.default_value for name, entry in schema.attributes.items() if entry.default_value.type
    }
    nodes = _with_attributes(function.node, {**defaults, **given})
    arguments = {**dict.fromkeys(function.input), **dict(zip(function.input, inputs))}
    outputs = [name if site.wants(index) else "" for index, name in enumerate(function.output)]
    opset = next((entry.version for entry in function.opset_import if not entry.domain), site.opset)
    return tuple(site.walk.run_body(nodes, arguments, outputs, opset))


def _schema(node: Node, opset: int) -> Any:
    try:
        return defs.get_schema(node.op, opset, node.domain) if node.domain != spec.GRAPHCORE_DOMAIN else None
    except defs.SchemaError:
        return None


def _function(
    site: Site, schema: Any, inputs: tuple[Value | None, ...], attrs: Mapping[str, AttributeProto]
) -> FunctionProto:
    if not schema.has_context_dependent_function:
        return FunctionProto.FromString(
            schema.get_function_with_opset_version(min(schema.function_opset_versions))
        )
    call = onnx_helper.make_node(site.op, site.node.inputs[: len(inputs)], site.node.outputs)
    call.attribute.extend(attrs.values())
    types = [_declared(value).SerializeToString() for value in inputs]
    version = min(schema.context_dependent_function_opset_versions)
    body = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    if not body:
        raise Unsupported("ONNX does not define it for these inputs and attributes.")
    return FunctionProto.FromString(body)


def _declared(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    return onnx_helper.make_tensor_type_proto(
        to_code(INT64 if value.dtype == INT32 else value.dtype), value.shape
    )


def _with_attributes(nodes: Any, values: Mapping[str, AttributeProto]) -> Iterator[NodeProto]:
    """Fills in, in place, the attributes that refer to the caller's."""
    for node in nodes:
        for attribute in list(node.attribute):
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in values:
                attribute.CopyFrom(values[reference])
                attribute.name = name
            elif reference:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                list(_with_attributes(attribute.g.node, values))
        yield node
