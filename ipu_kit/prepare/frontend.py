"""Captures whatever kind of model `build` is given, with its loss, and binds the optimizer to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ipu_kit.capture.bundle import Bundle, fit_to_example
from ipu_kit.capture.example import Example, first_axes, read_example
from ipu_kit.capture.nesting import flattened
from ipu_kit.capture.onnx_model import capture_onnx
from ipu_kit.capture.poptorch_dispatch import dispatch_problems
from ipu_kit.capture.tensors import to_numpy
from ipu_kit.capture.torch_module import capture_module
from ipu_kit.errors import ConfigError, ModelError, Problem, near_matches
from ipu_kit.graph import lowering
from ipu_kit.graph.ir import Graph, Port, TensorType
from ipu_kit.graph.losses import LOSS_OUTPUT, add_named_loss, use_own_loss
from ipu_kit.graph.means import weigh_means
from ipu_kit.graph.precision import HalfRange
from ipu_kit.graph.prune import prune
from ipu_kit.graph.row_masks import mask_rows
from ipu_kit.graph.streams import index_ranges
from ipu_kit.optim.binding import BoundOptimizer
from ipu_kit.prepare.layer_numbers import number_layers
from ipu_kit.prepare.observe import add_scope_outputs
from ipu_kit.prepare.poptorch_rules import poptorch_problems
from ipu_kit.prepare.request import Request, check_loss
from ipu_kit.strategy.step import StepShape

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


@dataclass(frozen=True)
class Captured:
    """The graph as the model gives it, without a named loss."""

    request: Request
    graph: Graph
    example: Example | None  # one micro-batch
    optimizer: BoundOptimizer | None


@dataclass(frozen=True)
class Lowered:
    """The graph in PopART's operators, with all the model's outputs and without a named loss."""

    request: Request
    graph: Graph
    example: Example | None
    optimizer: BoundOptimizer | None
    weighs_targets: bool = False
    masks_rows: bool = False

    @cached_property
    def session_graph(self) -> Graph:
        """With the loss, and just the outputs that the session returns."""
        request, scopes = self.request, self.request.observed_scopes
        observed = [port for port in self.graph.outputs if port.name in scopes or port.is_internal]
        graph = replace(self.graph, outputs=[port for port in self.graph.outputs if port not in observed])
        if isinstance(request.loss, str):
            graph = add_named_loss(graph, request.loss, *_target_of(request, self.example))
        elif request.training and graph.loss is None:
            graph = use_own_loss(graph)
        graph = _select_outputs(_in_example_order(graph, self.example), request, observed)
        if self.masks_rows and not graph.problems:
            graph = mask_rows(graph)
        return weigh_means(graph) if self.weighs_targets and not graph.problems else graph


def capture(strategy: IpuStrategy, request: Request) -> Captured:
    if strategy.runtime == "poptorch" and request.module is None:
        raise ConfigError(
            "runtime is 'poptorch', which runs only torch modules. Use 'popart' for this model."
        )
    if strategy.runtime == "poptorch" and request.observe:
        raise ConfigError("`observe` needs runtime 'popart', but runtime is 'poptorch'.")
    check_loss(request)
    example, request = _example(strategy, request), replace(request, keep_modes=strategy.keep_module_modes)
    if request.module is None:
        graph = _read_graph(strategy, request, example)
        shapes = {name: entry.shape for name, entry in graph.state.items() if entry.is_parameter}
        bound = BoundOptimizer(request.optimizer, dict.fromkeys(shapes), shapes) if request.training else None
        return Captured(request, _train_only(graph, bound.trained if bound else ()), example, bound)
    if example is None:
        raise ModelError("A torch model needs an example to trace: pass inputs=(x,), or (x, y) with a loss.")
    parameters = dict(request.module.named_parameters())
    bound = BoundOptimizer(request.optimizer, parameters, {}) if request.training else None
    traces_loss = callable(request.loss) and example.target is not None
    graph = capture_module(
        request.module,
        example.model_values if example.positional else {},
        {} if example.positional else example.model_values,
        loss=request.loss if traces_loss else None,
        target=(example.target, example.values[example.target]) if traces_loss and example.target else None,
        training=request.training,
        trained=bound.trained if bound else (),
        batched=StepShape.of(strategy).batched and example.has_common_rows,
        value_guards=strategy.value_guards,
        observed=request.observed_scopes,
        keep_modes=request.keep_modes,
    )
    if strategy.runtime == "poptorch":
        graph.problems += dispatch_problems(
            request.module, example, request.loss, training=request.training, keep_modes=request.keep_modes
        )
    return Captured(request, graph, example, bound)


def lower(strategy: IpuStrategy, captured: Captured) -> Lowered:
    graph = captured.graph
    if not isinstance(captured.request.model, Bundle):
        graph = lowering.lower(graph, custom_ops=strategy.custom_ops)
    graph = add_scope_outputs(graph, captured.request.observed_scopes)
    if strategy.runtime == "poptorch":
        problems = poptorch_problems(number_layers(strategy, graph)[0], graph, captured.optimizer)
        graph = replace(graph, problems=[*graph.problems, *problems])
    weighs_targets = captured.request.training and strategy.loss_normalization == "update"
    masks_rows = not graph.training and strategy.runtime != "poptorch"
    return Lowered(
        captured.request, graph, captured.example, captured.optimizer, weighs_targets, masks_rows=masks_rows
    )


def value_problems(graph: Graph, lowered: Graph, request: Request) -> list[Problem]:
    """Labels and ids out of range, and numbers beyond fp16's, in the weights and in any row of the example."""
    half_range, ranges = HalfRange(graph), index_ranges(lowered)
    problems = half_range.weight_problems({name: entry.value for name, entry in graph.state.items()})
    if request.inputs is None:
        return problems
    example = read_example(
        request.inputs, request.module, has_loss=request.loss is not None, target=request.target
    )
    names = [port.name for port in graph.inputs] if example.positional else example.tensors
    tensors = dict(zip(names, example.tensors.values()))
    for port in (port for port in graph.inputs if port.name in tensors):
        what = f"The input {port.name!r}"
        array = to_numpy(tensors[port.name], what)
        found = [allowed.problem(port.name, array.astype("int64")) for allowed in ranges.get(port.tensor, ())]
        problems += filter(None, [*found, half_range.problem(port.tensor, what, array)])
    return problems


def step_shape(strategy: IpuStrategy, graph: Graph) -> StepShape:
    shapes = {port.name: graph.types[port.tensor].shape for port in graph.inputs if not port.is_internal}
    step = StepShape.of(strategy)
    sizes = first_axes(shapes) if step.batched else [shape[0] for shape in shapes.values() if shape] or [1]
    return step if strategy.micro_batch_size in sizes else replace(step, micro_batch_size=sizes[0])


def _example(strategy: IpuStrategy, request: Request) -> Example | None:
    if request.inputs is None:
        return None
    example = read_example(
        request.inputs, request.module, has_loss=request.loss is not None, target=request.target
    )
    step = StepShape.of(strategy)
    return example.micro_batch(strategy.micro_batch_size, step.micro_batches) if step.batched else example


def _read_graph(strategy: IpuStrategy, request: Request, example: Example | None) -> Graph:
    if isinstance(request.model, Bundle):
        return fit_to_example(
            request.model.graph(training=request.training), example, strategy.micro_batch_size
        )
    inputs: Any = None
    if example is not None:
        arrays = {
            name: to_numpy(value, f"The input {name!r}")
            for argument, given in example.model_values.items()
            for name, value in (flattened({argument: given}) or {argument: given}).items()
        }
        inputs = list(arrays.values()) if example.positional else arrays
    return capture_onnx(
        request.model, inputs, micro_batch_size=strategy.micro_batch_size, training=request.training
    )


def _train_only(graph: Graph, trained: Sequence[str]) -> Graph:
    tensors = {tensor for name in trained for tensor in graph.state[name].layout.tensors}
    weights = {
        name: replace(weight, trainable=weight.trainable and name in tensors)
        for name, weight in graph.weights.items()
    }
    return replace(graph, weights=weights)


def _target_of(request: Request, example: Example | None) -> tuple[str, TensorType | None]:
    if example is None or example.target is None:
        return request.target or "target", None
    return example.target, TensorType.of(to_numpy(example.values[example.target], "The target"))


def _in_example_order(graph: Graph, example: Example | None) -> Graph:
    """`run` takes its inputs in the example's order, wherever in a dict the target stood."""
    if example is None or example.positional:
        return graph
    order = {name: index for index, name in enumerate(example.tensors)}
    return replace(graph, inputs=sorted(graph.inputs, key=lambda port: order.get(port.name, len(order))))


def _select_outputs(graph: Graph, request: Request, observed: Sequence[Port]) -> Graph:
    names = [port.name for port in graph.outputs]
    asked = [request.outputs] if isinstance(request.outputs, str) else request.outputs
    if asked is not None and not isinstance(asked, (list, tuple, set)):
        raise ConfigError(f"`outputs` must be a list of names, not {type(asked).__name__}.")
    asked = names if asked and "*" in asked else asked
    for name in asked or ():
        if name not in names and not graph.problems:
            raise ConfigError(
                f"`outputs` names {name!r}, but the model's outputs are {', '.join(names)}.{near_matches(name, names)}"
            )
    wanted = set(names if asked is None and not request.training else asked or ())
    if graph.loss is not None:
        wanted.add(LOSS_OUTPUT)
    if request.training:
        wanted.update(
            port.name
            for port in graph.outputs
            if port.tensor in graph.types and not graph.types[port.tensor].shape
        )
    if graph.problems:  # Pruning could hide placement problems, or what the missing loss would have needed.
        return graph
    if not wanted and all(port.is_internal for port in observed):
        raise ModelError(
            "The session would return nothing: the model returns no tensor, or `outputs` is empty."
        )
    return prune(
        replace(graph, outputs=[*(port for port in graph.outputs if port.name in wanted), *observed])
    )
