"""A product with a matrix, its bias and its activation, as one kernel."""

from __future__ import annotations

import math
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from ipu_kit.emulator.engine import onednn
from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, fused_op
from ipu_kit.emulator.engine.fusions.rewriter import Rewriter, fused
from ipu_kit.emulator.engine.half import round_to_half_
from ipu_kit.emulator.engine.model import Node
from ipu_kit.emulator.engine.ops.activations import MAPS

# For so few rows, rearranging the weight in every call is much of the work.
_MOST_PACKED_ROWS = 64
_LEAST_PACKED_SIZE = 2**16


@fused_op("Linear")
def linear(call: Call) -> Kernel:
    """The weight is [out, in], or [in, out] with `flip`."""
    x, flip, activation = call.input(0), call.attribute("flip"), call.attribute("activation", "")
    columns, packed = call.input(1).shape[flip], call.attribute("packed", False)
    use_onednn = onednn.pays_for_linear(
        math.prod(call.lead + x.shape[:-1]), x.shape[-1], columns, call.training
    )
    activate = MAPS.get(activation)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = weight.t() if flip else weight
        if packed or not use_onednn:
            y = (onednn.packed_linear if packed else functional.linear)(x, weight, bias)
            return activate(y) if activate else y
        if call.training:
            return onednn.DifferentiableLinear.apply(x, weight, bias)
        return onednn.linear(x, weight, bias, activation)

    def run_rounding_the_product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = run(x, weight)
        round_to_half_(y.data)
        return y + bias

    result = x.with_shape((*x.shape[:-1], columns))
    return Kernel(
        run_rounding_the_product if call.attribute("round_product", False) else run, [result], Stacking.FIRST
    )


def _linear(rewriter: Rewriter, node: Node, flip: bool) -> list[Node] | None:
    types, (x, weight, *bias) = rewriter.graph.types, node.inputs
    result = types[node.outputs[0]]
    if types[weight].rank != 2 or types[x].rank < 2 or not result.is_float or result.dtype != types[x].dtype:
        return None
    transpose = rewriter.producer(weight, "Transpose")
    if transpose and transpose.attributes.get("perm") != [0, 1]:
        weight, flip = transpose.inputs[0], not flip
    return [fused("Linear", node, [x, weight, *filter(None, bias)], flip=flip)]


def from_matmul(rewriter: Rewriter, node: Node) -> list[Node] | None:
    return _linear(rewriter, node, flip=True) if node.op == "MatMul" else None


def from_gemm(rewriter: Rewriter, node: Node) -> list[Node] | None:
    defaults = {"alpha": 1, "beta": 1, "transA": 0}
    if node.op != "Gemm" or any(
        node.attributes.get(name, value) != value for name, value in defaults.items()
    ):
        return None
    types, flip = rewriter.graph.types, not node.attributes.get("transB")
    if any(types[bias].shape != (types[node.inputs[1]].shape[flip],) for bias in node.reads[2:]):
        return None
    return _linear(rewriter, node, flip)


def absorb_bias(rewriter: Rewriter, node: Node) -> list[Node] | None:
    types = rewriter.graph.types
    half = node.op == "Add" and types[node.outputs[0]].is_half
    if node.op != "Add" or (half and rewriter.graph.options.stochastic_rounding):
        return None
    for product, bias in (node.inputs, node.inputs[::-1]):
        source = rewriter.private_producer(product, "Linear")
        if source and len(source.inputs) == 2 and types[bias].shape == types[product].shape[-1:]:
            attributes = {**source.attributes, "round_product": half}
            return [
                replace(source, inputs=(*source.inputs, bias), outputs=node.outputs, attributes=attributes)
            ]
    return None


def absorb_activation(rewriter: Rewriter, node: Node) -> list[Node] | None:
    if (
        rewriter.graph.training
        or node.op not in onednn.ACTIVATIONS
        or not rewriter.is_float32(node.outputs[0])
    ):
        return None
    source = rewriter.private_producer(node.inputs[0], "Linear", "PackedConv")
    if source is None or "activation" in source.attributes:
        return None
    return [replace(source, outputs=node.outputs, attributes={**source.attributes, "activation": node.op})]


@fused_op("PackMatrix")
def pack_matrix(call: Call) -> Kernel:
    weight, flip, rows = call.input(), call.attribute("flip"), call.attribute("rows")
    result = weight.with_shape(weight.shape[:: -1 if flip else 1])
    return Kernel(lambda x: onednn.pack_for_linear(x.t() if flip else x, rows), [result], exact=True)


def pack(rewriter: Rewriter, node: Node) -> list[Node] | None:
    """It holds the weight twice, so it is kept for graphs with state, which run a few rows very many times."""
    graph = rewriter.graph
    if node.op != "Linear" or graph.training or graph.options.stochastic_rounding or not rewriter.has_state:
        return None
    x, weight, *bias = node.inputs
    rows = math.prod(graph.types[x].shape[:-1])
    is_direct = rows == 1 and node.attributes["flip"]  # MKL reads that as fast as memory allows.
    pays = rows <= _MOST_PACKED_ROWS and not is_direct and graph.types[weight].size >= _LEAST_PACKED_SIZE
    if not pays or weight in rewriter.varying or not onednn.can_pack_for_linear():
        return None
    flip = node.attributes["flip"]
    packed = f"{weight}\0packed{flip:d}"  # once for all its readers
    packing = (
        []
        if packed in rewriter.producers
        else [fused("PackMatrix", node, [weight], [packed], flip=flip, rows=rows)]
    )
    return [
        *packing,
        replace(
            node, inputs=(x, packed, *bias), attributes={**node.attributes, "flip": False, "packed": True}
        ),
    ]
