"""Adds a loss to a lowered graph by name, or finds the one that the model computes itself."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable

import numpy as np

from ipu_kit.errors import ConfigError, ModelError, near_matches, warn
from ipu_kit.graph import ops
from ipu_kit.graph.dtypes import narrow
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Graph, Node, Port, Scope, TensorType
from ipu_kit.graph.lowering import lower_node
from ipu_kit.graph.scope_settings import LOSS_SCOPE

LOSS_OUTPUT = "loss"
IGNORED_LABEL = -100


@dataclass(frozen=True)
class _Loss:
    emit: Callable[[Emitter, str, str], str]
    takes_labels: bool = False


def _over_classes(op: str) -> Callable[[Emitter, str, str], str]:
    def emit(emitter: Emitter, scores: str, labels: str) -> str:
        inputs = emitter.reshape(scores, [-1, emitter.type(scores).shape[-1]]), emitter.reshape(labels, [-1])
        attrs = {"reduction": "mean", "ignore_index": IGNORED_LABEL}
        node = replace(emitter.origin, op=op, inputs=inputs, outputs=(emitter.fresh("loss"),), attrs=attrs)
        lower_node(emitter, node, 17)
        return node.outputs[0]

    return emit


def _squared_error(emitter: Emitter, output: str, target: str) -> str:
    error = emitter.op("Sub", [output, target])
    return _mean(emitter, emitter.op("Mul", [error, error]))


def _absolute_error(emitter: Emitter, output: str, target: str) -> str:
    return _mean(emitter, emitter.op("Abs", [emitter.op("Sub", [output, target])]))


def _binary_cross_entropy(emitter: Emitter, logits: str, target: str) -> str:
    terms = [emitter.op("Softplus", [logits]), emitter.op("Mul", [logits, target])]
    return _mean(emitter, emitter.op("Sub", terms))


def _mean(emitter: Emitter, terms: str) -> str:
    return emitter.op("ReduceMean", [terms], axes=list(range(len(emitter.type(terms).shape))), keepdims=0)


_LOSSES = {
    "cross_entropy": _Loss(_over_classes("SoftmaxCrossEntropyLoss"), takes_labels=True),
    "nll": _Loss(_over_classes("NegativeLogLikelihoodLoss"), takes_labels=True),
    "mse": _Loss(_squared_error),
    "l1": _Loss(_absolute_error),
    "bce_with_logits": _Loss(_binary_cross_entropy),
}


def check_loss_name(name: str) -> None:
    if name not in _LOSSES:
        raise ConfigError(
            f"The loss {name!r} is not one of {', '.join(_LOSSES)}.{near_matches(name, _LOSSES)}"
        )


def add_named_loss(graph: Graph, name: str, target_name: str, target: TensorType | None) -> Graph:
    """Append the loss and an input for its target, whose type follows from the model's output if not given."""
    loss, scored = _LOSSES[name], _scored_output(graph)
    output = graph.types.get(scored.tensor)
    if output is None:  # The graph has a problem upstream.
        return graph
    expected = TensorType(np.dtype("int64"), output.shape[:-1]) if loss.takes_labels else output
    target = target or expected
    _check_target(name, scored.name, output, target, expected)

    emitter = Emitter(graph)
    for node in graph.nodes:
        emitter.keep(node)
    scope = Scope(LOSS_SCOPE, Scope())
    emitter.at(Node("", (), (), scope=scope)).graph.scopes.append(scope)
    stream = emitter.fresh("target")
    emitter.graph.types[stream] = TensorType(narrow(target.dtype), target.shape)
    emitter.graph.inputs.append(Port(target_name, stream, target.dtype.name))
    value = emitter.cast(emitter.reshape(stream, expected.shape), expected.dtype)
    return _with_loss(
        emitter.graph, Port(LOSS_OUTPUT, loss.emit(emitter, scored.tensor, value), scored.host_dtype)
    )


def use_own_loss(graph: Graph) -> Graph:
    """Train on the output named `loss`, else on the only scalar one."""
    named = [port for port in graph.outputs if port.name == LOSS_OUTPUT]
    if any(port.tensor not in graph.types for port in named or graph.outputs):
        return graph
    candidates = named or [port for port in graph.outputs if graph.types[port.tensor].size == 1]
    if len(candidates) != 1 or graph.types[candidates[0].tensor].size != 1:
        found = ", ".join(f"{port.name} {list(graph.types[port.tensor].shape)}" for port in graph.outputs)
        raise ModelError(
            f"Training needs a loss with one element, and the model returns {found or 'no tensor'}. "
            "Pass `loss=`, or return a scalar under the name 'loss'."
        )
    (scalar,) = candidates
    rival = None if named else next((port for port in graph.outputs if _rivals(graph, port, scalar)), None)
    if rival:
        warn(
            f"Training minimises {scalar.name!r}, the only output with one element, but {rival.name!r} of shape "
            f"{list(graph.types[rival.tensor].shape)} looks like a loss. Reduce the one to minimise with .mean(), "
            "and return it under the name 'loss'."
        )
    return _with_loss(graph, replace(scalar, name=LOSS_OUTPUT))


def _rivals(graph: Graph, other: Port, scalar: Port) -> bool:
    """Whether `other` looks like a loss that `scalar` does not sum up: by its name, or by what it compares."""
    weights = [name for name, weight in graph.weights.items() if weight.trainable]
    learnt, producers = graph.downstream(weights), graph.producers()
    own, theirs = (graph.upstream([port.tensor]) for port in (scalar, other))
    if other.tensor not in learnt or not graph.types[other.tensor].is_float or "loss" in scalar.name.lower():
        return False

    nodes = [producers[name] for name in theirs - own if name in producers]
    if all(node.op in ops.VIEWS for node in nodes):
        return False
    reads_target = any(port.tensor in theirs - own for port in graph.inputs)
    compares = any(node.op in ("Nll", "Softplus") or _is_distance(node, producers) for node in nodes)
    return "loss" in other.name.lower() or reads_target or compares


def _is_distance(node: Node, producers: dict[str, Node]) -> bool:
    difference = producers.get(node.inputs[0]) if node.inputs else None
    is_size = node.op in ("Abs", "Pow") or (node.op == "Mul" and node.inputs[0] == node.inputs[1])
    return is_size and difference is not None and difference.op == "Sub"


def _with_loss(graph: Graph, loss: Port) -> Graph:
    result = graph.copy()
    result.outputs = [*(port for port in graph.outputs if port.name != LOSS_OUTPUT), loss]
    result.loss = loss.tensor
    return result


def _scored_output(graph: Graph) -> Port:
    candidates = [port for port in graph.outputs if port.name == "logits"] or graph.outputs
    if len(candidates) != 1:
        raise ModelError(
            "A named loss applies to the output 'logits', or to the only one, and the model returns "
            f"{', '.join(port.name for port in graph.outputs) or 'no tensor'}. Pass a function as `loss` to choose."
        )
    return candidates[0]


def _check_target(
    loss: str, output_name: str, output: TensorType, target: TensorType, expected: TensorType
) -> None:
    def sizes(type_: TensorType) -> list[int]:
        return [size for size in type_.shape if size != 1]

    if not output.is_float or not output.shape:
        raise ModelError(
            f"{loss} needs a batch of floats, and {output_name!r} is {output.dtype} {list(output.shape)}."
        )
    if sizes(target) != sizes(expected) or (target.is_float and not expected.is_float):
        kind = (
            "a target" if expected.is_float else "integer labels, with the classes on the output's last axis,"
        )
        raise ModelError(
            f"For an output of shape {list(output.shape)}, {loss} needs {kind} of shape {list(expected.shape)}, "
            f"but the target is {target.dtype} {list(target.shape)}."
        )
