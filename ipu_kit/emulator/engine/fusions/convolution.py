"""Convolutions for inference. The nodes added here read only weights, so they run only when those change."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ipu_kit.emulator.engine import onednn
from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, call_of, fused_op
from ipu_kit.emulator.engine.fusions.rewriter import Rewriter, fused, private_name
from ipu_kit.emulator.engine.model import Node
from ipu_kit.emulator.engine.ops.convolution import channels_last
from ipu_kit.emulator.engine.ops.windows import read_window


@fused_op("FoldNorm")
def fold_norm(call: Call) -> Kernel:
    epsilon = call.attribute("epsilon")

    def run(weight: Tensor, bias: Tensor | None, *norm: Tensor) -> tuple[Tensor, Tensor]:
        scale, shift, mean, variance = norm
        factor = scale * torch.rsqrt(variance + epsilon)
        offset = -mean if bias is None else bias - mean
        return weight * factor.view(-1, *[1] * (weight.dim() - 1)), offset * factor + shift

    return Kernel(run, [call.input(0), call.input(2)])


def absorb_batch_norm(rewriter: Rewriter, node: Node) -> list[Node] | None:
    if rewriter.graph.training or node.op != "BatchNormalization" or len(node.outputs) > 1:
        return None
    source = rewriter.private_producer(node.inputs[0], "Conv")
    if (
        source is None
        or not node.attributes.get("spatial", 1)
        or not all(map(rewriter.is_float32, node.reads))
    ):
        return None
    x, weight, bias = (*source.inputs, "")[:3]
    folded = private_name(node, "weight"), private_name(node, "bias")
    epsilon = node.attributes.get("epsilon", 1e-5)
    return [
        fused("FoldNorm", node, [weight, bias, *node.inputs[1:]], folded, epsilon=epsilon),
        replace(source, inputs=(x, *folded), outputs=node.outputs),
    ]


@fused_op("PackWeight")
def pack_weight(call: Call) -> Kernel:
    settings, shape = call.attribute("settings"), call.attribute("input_shape")
    return Kernel(
        lambda weight: onednn.pack_for_convolution(weight, settings, shape), [call.input()], exact=True
    )


@fused_op("PackedConv")
def packed_convolution(call: Call) -> Kernel:
    settings, activation = call.attribute("settings"), call.attribute("activation", "")

    def run(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return onednn.convolution(channels_last(x), weight, bias, settings, activation)

    return Kernel(run, [call.attribute("result")], Stacking.ROWS)


def pack(rewriter: Rewriter, node: Node) -> list[Node] | None:
    graph = rewriter.graph
    if graph.training or node.op != "Conv" or not onednn.available():
        return None
    x, weight, *bias = node.inputs
    window = read_window(call_of(graph, node), graph.types[weight].shape[2:])
    if (
        len(window.kernel) != 2
        or not window.symmetric
        or weight in rewriter.varying
        or not graph.types[x].size
    ):
        return None
    settings: Any = (window.before, window.strides, window.dilations, node.attributes.get("group", 1))
    packed = private_name(node, "packed")
    return [
        fused("PackWeight", node, [weight], [packed], settings=settings, input_shape=graph.types[x].shape),
        fused("PackedConv", node, [x, packed, *bias], settings=settings, result=graph.types[node.outputs[0]]),
    ]
