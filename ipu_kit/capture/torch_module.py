"""Captures a torch module, and its loss, as a scoped graph of one micro-batch."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipu_kit.capture.dataflow import Dataflow
from ipu_kit.capture.findings import STATE_FIX, Findings, raise_failure
from ipu_kit.capture.module.carried_state import OBJECT_FIX, CarriedState
from ipu_kit.capture.module.checks import ModuleChecks
from ipu_kit.capture.module.generators import DrawWatch, preserved_generators
from ipu_kit.capture.module.objects import parts, preserved
from ipu_kit.capture.module.outputs import named_outputs, unused_name
from ipu_kit.capture.module.shared_statistics import separate_statistics
from ipu_kit.capture.module.state import ModelState, traced_copy
from ipu_kit.capture.module.taps import Taps
from ipu_kit.capture.module.written_buffers import (
    add_updates,
    final_values,
    kept_stand_ins,
    note_replacements,
)
from ipu_kit.capture.nesting import filled, flattened
from ipu_kit.capture.sites import ScopeTracker
from ipu_kit.capture.tensors import dtype_name, watched
from ipu_kit.capture.trace.autograd import captured_functions
from ipu_kit.capture.trace.interceptor import Interceptor
from ipu_kit.capture.trace.jit import as_if_tracing
from ipu_kit.capture.trace.recorder import Recorder
from ipu_kit.capture.trace.tape import OPSET, Tape, Value, tensor_type
from ipu_kit.errors import ModelError, Problem, raise_problems, warn
from ipu_kit.graph.ir import GUARD_PORT, WRITTEN_PORT, Graph, Port, Weight
from ipu_kit.graph.onnx_import import safe_name

_LOCK = threading.RLock()  # a capture patches torch


def capture_module(
    module: torch.nn.Module,
    args: Mapping[str, Any],
    kwargs: Mapping[str, Any],
    *,
    loss: Callable[[Any, Tensor], Tensor] | None,
    target: tuple[str, Tensor] | None,
    training: bool,
    trained: Collection[str],
    batched: bool = True,
    value_guards: bool = False,
    observed: Sequence[str] = (),
    keep_modes: bool = False,
) -> Graph:
    """Trace `module(*args.values(), **kwargs)`, then `loss(output, target)`. The module is left as it was.

    Each tensor argument, and then the target, becomes an input; other arguments are fixed. `trained` names the
    parameters that the optimizer updates. `batched` says that axis 0 of every input is the batch. What the
    `observed` modules return becomes outputs too.
    What a static graph cannot hold is listed in the graph's `problems`; a forward that fails is a ModelError.
    """
    arguments = {**args, **kwargs}
    examples = flattened({**arguments, **dict([target] if target else [])})
    fixed = {
        name: value
        for name, value in filled(arguments, dict.fromkeys(examples)).items()
        if name not in examples
    }
    _check_examples(module, examples, fixed)
    taps, trained = Taps(module, observed), trained if training else ()
    stored: set[str] = set()

    def forward(inputs: Mapping[str, Tensor]) -> Any:
        given = filled(arguments, inputs)
        with taps.installed():
            result = module(*(given[name] for name in args), **{name: given[name] for name in kwargs})
        nested = {name: value for name, value in given.items() if value is not arguments[name]}
        stored.update(name for name, tensor in flattened(nested).items() if tensor is not inputs.get(name))
        return result

    with _LOCK, torch.inference_mode(False), preserved_generators(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Only a trace shows which buffers forward writes, and the next one takes those for variables.
        written: set[str] = set()
        while True:
            with preserved(part for value in fixed.values() for part in parts(value)):
                state = ModelState(module, trained, keep_modes)
                capture = _Capture(module, state, taps, examples, fixed, training, batched, written)
                graph = capture.run(forward, loss, target[0] if target else "", value_guards)
            if capture.written <= written:
                break
            written |= capture.written
    if stored:
        warn(
            f"forward stores {', '.join(map(repr, sorted(stored)))} in its arguments, where the caller of a session "
            "will not find it. Return it, or write to the tensor in place."
        )
    for message in capture.warnings:
        warn(message)
    return graph


def _check_examples(
    module: torch.nn.Module, examples: Mapping[str, Tensor], fixed: Mapping[str, Any]
) -> None:
    problems = []
    own = set(map(id, [*module.modules(), *module.parameters(), *module.buffers()]))
    for name, value in fixed.items():
        if any(isinstance(part, (Tensor, np.ndarray)) and id(part) not in own for part in parts(value, own)):
            message = (
                f"Input '{name}' is a {type(value).__name__}, whose tensors would keep the example's values."
            )
            problems.append(Problem("capture", message, OBJECT_FIX))
    for name, value in examples.items():
        if value.layout != torch.strided or value.is_complex() or value.is_quantized or value.is_nested:
            message = f"Input '{name}' is sparse, nested, quantized or complex."
            problems.append(Problem("dtype", message, "Pass a dense tensor of real numbers."))
    raise_problems(problems)


class _Capture:
    def __init__(
        self,
        module: torch.nn.Module,
        state: ModelState,
        taps: Taps,
        examples: dict[str, Tensor],
        fixed: Mapping[str, Any],
        training: bool,
        batched: bool,
        written: Collection[str],
    ) -> None:
        self._examples = examples
        self._training = training
        self._state, self._taps = state, taps
        for slot in self._state.slots:
            slot.is_written = slot.name in written
        self._weights = [slot for slot in self._state.slots if slot.is_weight]
        self._tracker = ScopeTracker(module)
        self._findings = Findings(self._tracker)
        self._flow = Dataflow()
        for slot in self._state.slots:
            memory = self._flow.memory(slot.stand_in)
            memory.varying, memory.writable = slot.is_weight, slot.is_counter or slot.is_written
            memory.from_meta = slot.is_weight and slot.original.is_meta
        self._float_types = self._state.float_types(examples.values(), self._flow.varies)
        self._inputs = self._fresh_inputs()
        self._checks = ModuleChecks(module, self._findings, self._inputs if batched else {})
        self._draws = DrawWatch(module)
        self._carried = CarriedState(module, fixed, self._flow)
        self.warnings = self._carried.warnings
        self._guards: dict[str, Problem] = {}
        self._tape = Tape(self._tracker, self._float_types)
        self._ports = self._bind_sources()

    @property
    def written(self) -> set[str]:
        return {slot.name for slot in self._state.slots if slot.was_written}

    def _bind_sources(self) -> list[Port]:
        """Put the weights and the inputs on the tape, and return the inputs' ports."""
        weights = {safe_name(slot.name): slot.stand_in for slot in self._weights}
        ports = [
            Port(name, unused_name(safe_name(name), weights), dtype_name(example.dtype))
            for name, example in self._examples.items()
        ]
        for name, tensor in {**weights, **{port.tensor: self._inputs[port.name] for port in ports}}.items():
            self._tape.bind(tensor, Value(name))
        return ports

    def _fresh_inputs(self) -> dict[str, Tensor]:
        """Copies, which forward may write to."""
        inputs = {
            name: watched(traced_copy(tensor).contiguous().clone()) for name, tensor in self._examples.items()
        }
        for memory in map(self._flow.memory, inputs.values()):
            memory.varying = memory.writable = True
        for name, tensor in inputs.items():
            self._float_types.declare(tensor, self._examples[name])
        return inputs

    def run(
        self,
        forward: Callable[[Mapping[str, Tensor]], Any],
        loss: Callable[..., Any] | None,
        target: str,
        value_guards: bool,
    ) -> Graph:
        interceptor = Interceptor(
            self._tape, self._flow, self._findings, self._state.slots, self._float_types, value_guards
        )
        slots = self._state.slots
        with self._state.swapped(self._training):
            with self._carried.watching(lambda: kept_stand_ins(slots)), self._watching(interceptor):
                results = self._named_results(forward(self._inputs), loss, target)
                with interceptor.off():
                    value, dtype = interceptor.recorder.bindings.value, self._float_types.dtype
                    outputs = {name: (value(tensor), dtype(tensor)) for name, tensor in results.items()}
                    outputs.update(self._internal_outputs(interceptor.recorder))
                    updates = {safe_name(slot.name): value(new) for slot, new in final_values(slots).items()}
            note_replacements(slots, self._flow)
            self._state.count_batches()
        if self._flow.refused_writes:
            self._findings.report("A scripted or built-in function writes to the model's state.", STATE_FIX)
        graph = self._assemble(outputs, updates, has_loss=loss is not None)

        def repeat() -> Any:
            self._state.rewind()
            inputs = self._fresh_inputs()
            with self._float_types:
                return forward(inputs)

        with self._state.swapped(self._training):
            draws = self._draws.problems(repeat, self._flow)
        with self._state.swapped(self._training):
            # Beside other threads those draws are not rewound, and would make any two calls differ.
            graph.problems += draws or self._carried.problems_on_repeat(repeat)
        return graph

    def _internal_outputs(self, recorder: Recorder) -> Iterator[tuple[str, tuple[Value, torch.dtype]]]:
        """The guards, and the inputs that forward has written to."""
        for number, (problem, value) in enumerate(recorder.guards.values()):
            self._guards[f"{GUARD_PORT}{number}"] = problem
            yield f"{GUARD_PORT}{number}", (value, torch.int32)
        for name, tensor in self._inputs.items():
            if not recorder.bindings.was_written(tensor):
                continue
            if tensor.shape != self._examples[name].shape or not tensor.is_contiguous():
                message = f"forward writes to the input '{name}' and changes its shape in place."
                self._findings.report(message, "Write to a clone of it.")
            else:
                yield f"{WRITTEN_PORT}{name}", (recorder.bindings.value(tensor), self._examples[name].dtype)

    def _named_results(self, result: Any, loss: Callable[..., Any] | None, target: str) -> dict[str, Tensor]:
        # Copies, since the loss may write to what it is given.
        outputs = {name: tensor.clone() for name, tensor in named_outputs(result).items()}
        outputs = self._taps.added_to(outputs, with_loss=loss is None)
        if loss is not None:
            if "loss" in outputs:
                outputs[unused_name("model_loss", outputs)] = outputs.pop("loss")
            self._tracker.enter("loss", {})
            outputs["loss"] = _checked_loss(loss(result, self._inputs.get(target))).clone()
            self._tracker.exit()
        if not outputs:
            raise ModelError(
                f"The model returns {type(result).__name__}, which holds no tensor. "
                "Return a tensor, or a tuple, dict or dataclass of tensors."
            )
        return outputs

    @contextmanager
    def _watching(self, interceptor: Interceptor) -> Iterator[None]:
        try:
            with ExitStack() as stack:
                stack.enter_context(torch.enable_grad())
                stack.enter_context(torch.autocast("cpu", enabled=False))
                # No backward pass follows, so autograd need keep no activation.
                stack.enter_context(
                    torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
                )
                stack.enter_context(self._tracker.installed())
                stack.enter_context(self._checks.installed())
                stack.enter_context(self._draws.installed())
                stack.enter_context(captured_functions(interceptor))
                stack.enter_context(as_if_tracing())
                stack.enter_context(self._flow)
                stack.enter_context(self._flow.logging([]))
                stack.enter_context(interceptor)
                yield
        except Exception as error:
            raise_failure(error, str(self._tracker.current), self._examples, self._findings.problems)

    def _assemble(
        self,
        outputs: Mapping[str, tuple[Value, torch.dtype]],
        updates: Mapping[str, Value],
        *,
        has_loss: bool,
    ) -> Graph:
        scopes = self._tracker.scopes()
        graph = Graph(
            scopes=list(scopes.values()),
            idle_paths=self._tracker.idle_paths(),
            opset=OPSET,
            training=self._training,
            guards=self._guards,
            problems=[*self._findings.problems, *self._carried.lost, *self._state.problems()],
        )
        self._add_state(graph)
        for port, tensor in zip(self._ports, self._inputs.values()):
            graph.inputs.append(port)
            graph.types[port.tensor] = tensor_type(tensor.dtype, self._examples[port.name].shape)
        tensors = self._tape.add_to(
            graph, [*(value for value, _ in outputs.values()), *updates.values()], scopes
        )
        add_updates(graph, dict(zip(updates, tensors[len(outputs) :])))
        for (name, (_, dtype)), tensor_name in zip(outputs.items(), tensors):
            graph.outputs.append(Port(name, tensor_name, dtype_name(dtype)))
        graph.loss = tensors[list(outputs).index("loss")] if has_loss else None
        self._add_weights(graph)
        return separate_statistics(graph)

    def _add_state(self, graph: Graph) -> None:
        for slot in self._state.slots:
            if slot.persistent or slot.is_written:
                graph.state[slot.name] = slot.entry(read=self._flow.memory(slot.stand_in).read)

    def _add_weights(self, graph: Graph) -> None:
        used = graph.consumers()
        for slot in self._weights:
            name = safe_name(slot.name)
            if name in used:
                graph.weights[name] = Weight(graph.state[slot.name].value, slot.trainable)
                graph.types[name] = tensor_type(slot.stand_in.dtype, slot.stand_in.shape)


def _checked_loss(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        found = dtype_name(value.dtype) if isinstance(value, Tensor) else type(value).__name__
        raise ModelError(f"The loss returns {found}, not a float tensor. Return the tensor that it computes.")
    if value.numel() != 1:
        raise ModelError(
            f"The loss has shape {list(value.shape)}, but it must have one element. Reduce it, say with .mean()."
        )
    return value
