"""Keeps the running statistics exact for a BatchNorm that forward calls more than once, as Siamese networks do.

torch updates them call after call, while PopART's operators would overwrite one another. The updates are linear,
so each call gets statistics of its own, and the model's are a weighted sum of those.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ipu_kit.graph.ir import Graph, Node
from ipu_kit.graph.relayout import relayout, state_name
from ipu_kit.graph.state import Blend


def separate_statistics(graph: Graph) -> Graph:
    result, readers = graph.copy(), graph.consumers()
    replaced: dict[Node, Node] = {}
    for mean, variance in dict.fromkeys(node.inputs[3:5] for node in graph.nodes if _updates(node)):
        calls = list(dict.fromkeys([*readers[mean], *readers[variance]]))
        if len(calls) == 1 or mean not in graph.weights:
            continue
        if all(_updates(call) and call.inputs[3:5] == (mean, variance) for call in calls):
            replaced.update(zip(calls, _separate(result, calls, mean, variance)))
        else:
            message = f"'{state_name(graph, mean)}' is read while BatchNorm updates it, in no fixed order."
            result.problems.append(calls[-1].problem("capture", message, "Put the BatchNorm in eval mode."))
    result.nodes = [replaced.get(node, node) for node in graph.nodes]
    return result


def _updates(node: Node) -> bool:
    return node.op == "BatchNormalization" and bool(node.attrs.get("training_mode"))


def _separate(graph: Graph, calls: list[Node], mean: str, variance: str) -> list[Node]:
    kept = [call.attrs["momentum"] for call in calls]  # ONNX's momentum is the share of the old value
    added = [(1 - keep) * math.prod(kept[position + 1 :]) for position, keep in enumerate(kept)]
    shares = [part / sum(added) for part in added] if any(added) else [1 / len(calls)] * len(calls)
    for name in (mean, variance):
        copies = {f"{name}@call{position}": share for position, share in enumerate(shares)}
        graph.weights.update(dict.fromkeys(copies, graph.weights.pop(name)))
        graph.types.update(dict.fromkeys(copies, graph.types.pop(name)))
        relayout(graph, {name: Blend(copies)})
    return [
        replace(
            call,
            inputs=(*call.inputs[:3], f"{mean}@call{position}", f"{variance}@call{position}"),
            attrs={**call.attrs, "momentum": math.prod(kept)},
        )
        for position, call in enumerate(calls)
    ]
