"""Makes PopART's backward pass reach exactly the weights that torch's would."""

from __future__ import annotations

from dataclasses import replace

from ipu_kit import spec
from ipu_kit.errors import Problem
from ipu_kit.graph.ir import Graph, Node, Placement

_WRITTEN_BACK = {("BatchNormalization", 3), ("BatchNormalization", 4), ("CopyVarUpdate", 0)}


def guard_gradients(graph: Graph) -> Graph:
    """Put Detach where no gradient may go, and report where one would stop unasked.

    Afterwards a weight is `trainable` only if the loss depends on it.
    """
    result = graph.copy()
    depends_on_weights = _downstream_of_trainable_weights(graph)
    gets_gradient = _upstream_of_loss(graph, depends_on_weights)
    result.weights = {
        name: replace(weight, trainable=name in gets_gradient) for name, weight in graph.weights.items()
    }
    result.problems += [
        _no_gradient(node)
        for node in graph.nodes
        if not gets_gradient.isdisjoint(node.outputs) and _gradient(node) in ("none", "error")
    ]
    if not any(weight.trainable for weight in result.weights.values()):
        fix = "Check `requires_grad`, the optimizer's parameters, and any `detach` or `no_grad` on the way."
        result.problems.append(Problem("gradient", "The loss depends on no weight that is trained.", fix))

    frozen = {name for name, weight in graph.weights.items() if not weight.trainable}
    detached: dict[tuple[str, Placement], str] = {}
    result.nodes = []

    def detach(name: str, reader: Node) -> str:
        if (name, reader.placement) not in detached:
            output = detached[name, reader.placement] = f"{name}@detached{len(detached)}"
            result.types[output] = graph.types[name]
            result.nodes.append(
                replace(
                    reader,
                    op="Detach",
                    domain=spec.GRAPHCORE_DOMAIN,
                    inputs=(name,),
                    outputs=(output,),
                    attrs={},
                )
            )
        return detached[name, reader.placement]

    for node in graph.nodes:
        # PopART trains every variable that a gradient reaches, and raises if one reaches a comparison.
        blocked = [
            node.op != "Detach"
            and not _is_statistic(node, index)
            and (name in frozen or (name in depends_on_weights and not _has_float_output(graph, node)))
            for index, name in enumerate(node.inputs)
        ]
        inputs = tuple(detach(name, node) if block else name for name, block in zip(node.inputs, blocked))
        result.nodes.append(replace(node, inputs=inputs) if any(blocked) else node)
    return result


def tensors_with_gradients(graph: Graph) -> set[str]:
    """Those that lie between a trainable weight and the loss."""
    return _upstream_of_loss(graph, _downstream_of_trainable_weights(graph))


def _downstream_of_trainable_weights(graph: Graph) -> set[str]:
    reached = {name for name, weight in graph.weights.items() if weight.trainable}
    for node in graph.nodes:
        if node.op != "Detach" and not reached.isdisjoint(node.inputs):
            reached.update(name for name in node.outputs if name and graph.types[name].is_float)
    return reached


def _upstream_of_loss(graph: Graph, candidates: set[str]) -> set[str]:
    reached = candidates & {graph.loss}
    for node in reversed(graph.nodes):
        if not reached.isdisjoint(node.outputs):
            inputs = (name for index, name in enumerate(node.inputs) if not _is_statistic(node, index))
            reached.update(candidates.intersection(inputs))
    return reached


def _is_statistic(node: Node, index: int) -> bool:
    """PopART writes these back into their initializers, so they must be read directly."""
    return (node.op, index) in _WRITTEN_BACK


def _has_float_output(graph: Graph, node: Node) -> bool:
    return any(graph.types[name].is_float for name in node.outputs if name)


def _gradient(node: Node) -> str:
    """A custom operator is not in the table, and brings its own gradient."""
    return (spec.operator(node.op, node.domain) or {"gradient": "yes"})["gradient"]


def _no_gradient(node: Node) -> Problem:
    return node.problem(
        "gradient",
        f"{node.op} lies between a trained weight and the loss, and PopART has no gradient for it.",
        "Detach its inputs if the gradient is meant to stop here, or compute the same with other operators.",
    )
