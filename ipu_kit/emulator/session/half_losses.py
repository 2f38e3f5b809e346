"""Where a float32 gradient meets a float16 loss: the forms of that which PopART's compiler fails on."""

from __future__ import annotations

from collections import Counter

from ipu_kit.emulator.engine import Graph
from ipu_kit.emulator.exceptions import popart_exception
from ipu_kit.emulator.pipeline.backward import reads_forward_tensors

_MIXED_LOSSES = {"L1", "Nll"}  # Their gradients take a float32 scale beside float16 tensors.
_REMOVES_CAST = "RemoveUnnecessaryLossGradCast"


def check_half_loss(graph: Graph) -> None:
    """PopART widens the scale of a float16 loss, and each gradient up to the first that also reads a tensor."""
    producers = {name: node for node in graph.nodes for name in node.writes}
    pending = [str(graph.loss)] if graph.types[str(graph.loss)].is_half else []
    while pending:
        node = producers.get(pending.pop())
        if node is None or node.op in _MIXED_LOSSES:
            continue
        inputs = [name for name in node.reads if name in graph.differentiated]
        if node.op == "Cast":
            fails = not all(graph.types[name].is_half for name in inputs)
        elif reads_forward_tensors(node.op):
            # The pattern leaves a Cast without tensors in the graph, on which constant folding then fails.
            after_loss = any(name in producers and producers[name].op in _MIXED_LOSSES for name in inputs)
            fails, inputs = (
                node.op in ("Clip", "Where")
                or (after_loss and _REMOVES_CAST not in graph.options.disabled_patterns),
                [],
            )
        else:
            fails = False
        if fails:
            raise popart_exception(
                f"PopART cannot take a float32 loss scale through {node}. Make the loss float32."
            )
        pending += inputs


def check_widened_sums(graph: Graph) -> None:
    """The pattern removes the gradient of a Cast for the sake of a loss, though other terms may need it too."""
    if _REMOVES_CAST in graph.options.disabled_patterns:
        return
    live = [node for node in graph.nodes if not graph.differentiated.isdisjoint(node.writes)]
    readers = Counter(name for node in live for name in node.reads)
    terms: dict[
        str, list[str]
    ] = {}  # for each float16 scalar, the operators that its gradient goes straight to
    for node in live:
        shared = [op for name in node.reads if readers[name] == 1 for op in terms.get(name, ())]
        if node.op == "Cast" and len(shared) > 1 and not _MIXED_LOSSES.isdisjoint(shared):
            raise popart_exception(
                f"{node} widens a float16 sum of losses. Cast each loss before adding them."
            )
        result = graph.types[node.writes[0]]
        if result.is_half and result.size == 1:
            terms[node.writes[0]] = shared if node.op in ("Add", "Identity", "Sum") else [node.op]
