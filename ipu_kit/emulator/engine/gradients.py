"""Which tensors get a gradient, by PopART's rules."""

from __future__ import annotations

from typing import Iterable, Mapping, Sequence

from ipu_kit.emulator.engine.definition import Kernel
from ipu_kit.emulator.engine.model import Node, TensorType, ancestors
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.spec import operator


def gradient_positions(node: Node, kernel: Kernel, types: Mapping[str, TensorType]) -> list[int]:
    """The inputs to which a node passes its outputs' gradients."""
    entry = operator(node.op, node.domain)
    if entry is not None and entry["gradient"] == "none":
        return []
    return [
        index
        for index, name in enumerate(node.inputs)
        if name and types[name].is_float and index not in kernel.no_gradient
    ]


def reached_from_loss(
    nodes: Sequence[Node], kernels: Mapping[Node, Kernel], types: Mapping[str, TensorType], loss: str
) -> set[str]:
    """The tensors that have a gradient. PopART grows all of them, and prunes the unused ones afterwards."""
    reached = {loss}
    feed_loss = {name for node in ancestors(nodes, [loss]) for name in node.reads}
    for node in reversed(nodes):
        if node.op != "Split" and not reached.issuperset(feed_loss.intersection(node.writes)):
            # PopART waits for the gradient of each output that feeds the loss, and silently gives up on an
            # operator if one never comes, as for TopK's indices. A Split has become Slices by then.
            reached.difference_update(node.writes)
        if reached.isdisjoint(node.writes):
            continue
        entry = operator(node.op, node.domain)
        refusal = "PopART cannot differentiate it" if entry and entry["gradient"] == "error" else ""
        if refusal := refusal or kernels[node].gradient_refusal:
            raise popart_exception(f"{node} lies on the path to the loss, and {refusal}. Detach its output.")
        if entry and node.op == "LSTM" and node.outputs[0] not in reached:
            raise popart_exception(
                f"{node}: PopART needs a gradient for its first output, and none arrives there."
            )
        reached.update(node.inputs[index] for index in gradient_positions(node, kernels[node], types))
    return reached


def needing_gradient(
    nodes: Sequence[Node],
    kernels: Mapping[Node, Kernel],
    types: Mapping[str, TensorType],
    wanted: Iterable[str],
    reached: Iterable[str],
) -> set[str]:
    """The tensors whose gradients must be computed to get those of `wanted`."""
    needed, reached = set(wanted), set(reached)
    for node in nodes:
        if any(node.inputs[index] in needed for index in gradient_positions(node, kernels[node], types)):
            needed.update(reached.intersection(node.writes))
    return needed
