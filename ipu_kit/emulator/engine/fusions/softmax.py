"""PopART's pattern SoftmaxGradDirect, under which Nll's floor on probabilities leaves the gradient alone."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, fused_op
from ipu_kit.emulator.engine.fusions.rewriter import Rewriter, fused, private_name
from ipu_kit.emulator.engine.model import GRADIENT_PREFIX, Node
from ipu_kit.emulator.engine.ops.losses import floored_log


@fused_op("LogOfSoftmax")
def log_of_softmax(call: Call) -> Kernel:
    """The value comes from the probabilities, and the gradient goes straight to the logits."""
    half = call.input().is_half

    def run(logits: Tensor, probabilities: Tensor) -> Tensor:
        direct = logits.log_softmax(-1).nan_to_num()
        return floored_log(probabilities, half) + (direct - direct.detach())

    return Kernel(run, [call.input()], Stacking.ALL, exact=True, no_gradient=[1])


def differentiate_directly(rewriter: Rewriter, node: Node) -> list[Node] | None:
    graph = rewriter.graph
    if (
        node.op != "Nll"
        or node.attributes.get("inputIsLogProbability")
        or node.outputs[0] not in graph.differentiated
    ):
        return None
    probabilities = node.inputs[0]
    source, rank = rewriter.producers.get(probabilities), graph.types[probabilities].rank
    if source is None or source.op != "Softmax" or source.attributes.get("axis", 1) not in (-1, rank - 1):
        return None
    if (
        "SoftmaxGradDirect" in graph.options.disabled_patterns
        or GRADIENT_PREFIX + probabilities in graph.anchors
    ):
        return None
    logarithms = private_name(node, "log")
    return [
        fused("LogOfSoftmax", source, [source.inputs[0], probabilities], [logarithms]),
        replace(
            node,
            inputs=(logarithms, node.inputs[1]),
            attributes={**node.attributes, "inputIsLogProbability": 1},
        ),
    ]
