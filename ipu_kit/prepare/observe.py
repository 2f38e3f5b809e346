"""Anchors for `observe`: a scope's output, a weight's gradient, or the norm of all gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from ipu_kit.errors import Problem, near_matches, warn
from ipu_kit.graph.ir import Graph, Port, Scope, TensorType
from ipu_kit.graph.streams import LARGEST_STREAM_BYTES
from ipu_kit.optim.settings import StateSettings
from ipu_kit.prepare.request import GRAD_NORM, GRADIENT_OF, TENSOR
from ipu_kit.strategy.session_options import OUTER_SCHEDULE, requested_values

if TYPE_CHECKING:
    from ipu_kit.prepare.prepared import Prepared

# PopART's names.
GRADIENT_PREFIX = "Gradient___"
_UPDATED_PREFIX = "UpdatedVar___"
GLOBAL_NORM = "GlobalNorm___0"
FINAL_LOSS_SCALE = "finalLossScale"
# PopART computes the norm only in order to clip. At this limit the factor is exactly 1.
_NEVER_CLIPS = 1e20
_SCALAR = TensorType(np.dtype("float32"), ())


@dataclass(frozen=True)
class ObservedGradients:
    results: dict[str, str] = field(default_factory=dict)  # a result's name: the parameter's
    norm: bool = False
    anchors: dict[str, TensorType] = field(default_factory=dict)
    final: tuple[str, ...] = ()  # the anchors that are read once, at the end of the step
    tensors: tuple[str, ...] = ()  # the anchors that are returned as PopART gives them


def add_scope_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    """For each scope that is not yet an output, the last tensor that leaves it."""
    result, consumers = graph.copy(), graph.consumers()
    returned = {port.tensor for port in graph.outputs}
    for name in (name for name in names if all(port.name != name for port in graph.outputs)):
        inside = {node: None for node in graph.nodes if name in _names_of(node.scope)}
        leaving = [
            tensor
            for node in inside
            for tensor in reversed(node.outputs)
            if tensor in graph.types
            and (tensor in returned or any(reader not in inside for reader in consumers[tensor]))
        ]
        if leaving:
            result.outputs.append(Port(name, leaving[-1], graph.types[leaving[-1]].dtype.name))
        elif not graph.problems:
            known = {GRAD_NORM}.union(*(_names_of(node.scope) for node in graph.nodes))
            fix = f"Name a scope, {GRAD_NORM!r} or '{GRADIENT_OF}<parameter>'.{near_matches(name, sorted(known))}"
            message = f"`observe` names {name!r}, which is no scope that computes a tensor."
            result.problems.append(Problem("config", message, fix))
    return result


def _names_of(scope: Scope) -> set[str]:
    return {".".join(path) for link in scope.chain() for path in (link.path, *link.module_paths) if path}


def named_tensors(prepared: Prepared) -> dict[str, TensorType]:
    """What can be observed under PopART's name for it."""
    graph = prepared.graph
    names = [*(port.tensor for port in graph.inputs), *graph.producers()]
    tensors = {name: graph.types[name] for name in names if name in graph.types}
    trained = {name: graph.types[name] for name, weight in graph.weights.items() if weight.trainable}
    if prepared.optimizer is not None:
        # With accumulation PopART updates a weight outside the loop from which it returns tensors.
        prefixes = (
            GRADIENT_PREFIX,
            *(() if prepared.state_settings.has_accumulators else ("", _UPDATED_PREFIX)),
        )
        tensors.update({prefix + name: type_ for prefix in prefixes for name, type_ in trained.items()})
        if prepared.strategy.loss_scaling == "auto":
            tensors[FINAL_LOSS_SCALE] = _SCALAR
    return tensors


def observe_gradients(prepared: Prepared, names: Sequence[str]) -> Prepared:
    """What cannot be observed is added to the graph's problems."""
    prepared = _with_gradients(prepared, [name for name in names if not name.startswith(TENSOR)])
    asked = [name[len(TENSOR) :] for name in names if name.startswith(TENSOR)]
    known = named_tensors(prepared) if asked else {}
    for name in (name for name in asked if name not in known):
        message = f"No tensor {name!r} can be returned from the device.{near_matches(name, known)}"
        prepared.graph.problems.append(Problem("config", message, "Name one of the session's tensor_names."))
    anchors = {**prepared.observed.anchors, **{name: known[name] for name in asked if name in known}}
    return replace(prepared, observed=replace(prepared.observed, anchors=anchors, tensors=tuple(asked)))


def _with_gradients(prepared: Prepared, names: Sequence[str]) -> Prepared:
    graph, bound = prepared.graph, prepared.optimizer
    if not names:
        return prepared
    if bound is None:
        message = f"`observe` names {names[0]!r}, but an inference session has no gradients."
        graph.problems.append(Problem("config", message, "Pass `optimizer`, or leave it out."))
        return prepared
    own_names = {alias: name for name in bound.trained for alias in (name, *graph.state[name].aliases)}
    asked = {name: name[len(GRADIENT_OF) :] for name in names if name != GRAD_NORM}
    for name, parameter in asked.items():
        if parameter not in own_names:
            message = f"`observe` names {name!r}, but no parameter {parameter!r} is trained."
            fix = f"Name one that the optimizer holds and the loss depends on.{near_matches(parameter, own_names)}"
            graph.problems.append(Problem("config", message, fix))
    results = {name: own_names[parameter] for name, parameter in asked.items() if parameter in own_names}

    streamed, anchors, final = list(results.values()), {}, []
    settings = prepared.state_settings.merged_with(bound.spec)
    if GRAD_NORM in names and (reason := _why_the_host_takes_the_norm(prepared, settings)):
        warn(f"For {GRAD_NORM!r}, every gradient crosses to the host, which is slow on an IPU: {reason}.")
        streamed = list(bound.trained)
    elif GRAD_NORM in names:
        anchors[GLOBAL_NORM] = _SCALAR
        final = [GLOBAL_NORM] if settings.has_accumulators else []
        if settings.max_grad_norm in (None, float("inf")):
            settings = replace(prepared.state_settings, max_grad_norm=_NEVER_CLIPS)
            prepared = replace(prepared, state_settings=settings)
    for name in streamed:
        anchors.update(
            {GRADIENT_PREFIX + part: graph.types[part] for part in graph.state[name].layout.tensors}
        )
        if any(graph.types[part].nbytes > LARGEST_STREAM_BYTES for part in graph.state[name].layout.tensors):
            message = f"The gradient of {name!r} is larger than a host stream can carry."
            graph.problems.append(
                Problem("stream", message, "Split it with `serialize`, or do not observe it.")
            )
    if streamed and settings.loss_scaling == "auto":
        anchors[FINAL_LOSS_SCALE] = _SCALAR
    return replace(prepared, observed=ObservedGradients(results, GRAD_NORM in names, anchors, tuple(final)))


def _why_the_host_takes_the_norm(prepared: Prepared, settings: StateSettings) -> str | None:
    """PopART's norm is that of whatever its optimizer clips, in that tensor's type."""
    assert prepared.optimizer is not None
    spec, step, strategy = prepared.optimizer.spec, prepared.step, prepared.strategy
    is_sgd, groups = spec.rule.popart_class == "SGD", spec.active_groups()
    if spec.rule.popart_class == "Adaptive" or (is_sgd and any(group.has_momentum for group in groups)):
        return f"PopART takes no norm of the gradient under this {spec.algorithm}, as it does under adamw"
    if not (is_sgd or spec.rule.decoupled_decay) and any(group.values["weight_decay"] for group in groups):
        return f"PopART's norm includes the weight decay of {spec.algorithm}, though not of adamw"
    if is_sgd and (settings.loss_scaling == "auto" or settings.variable_loss_scaling):
        return "under sgd, PopART's norm includes a loss scale that varies"
    has_half = any(prepared.graph.types[name].dtype == "float16" for name in prepared.graph.weights)
    if "FLOAT16" in (settings.accum_type, settings.accl1_type, settings.accl2_type) or (
        is_sgd and has_half and not settings.has_accumulators
    ):
        return "PopART would take the norm in fp16, where it overflows"
    if settings.has_accumulators and step.batches_per_step > 1:
        return "with accumulation, PopART returns the norm of only the last of batches_per_step updates"
    if strategy.enable_pipelining and str(requested_values(strategy).get(OUTER_SCHEDULE)).endswith("Serial"):
        return "PopART takes no norm under the Serial schedule of updates"
    return None
