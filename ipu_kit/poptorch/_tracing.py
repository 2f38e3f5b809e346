"""Makes a PopTorch model one that a session can capture: flat tensors in and out, and one marked loss."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ipu_kit.capture.findings import Refusal
from ipu_kit.capture.tensors import patched
from ipu_kit.capture.trace.interceptor import LISTENER
from ipu_kit.poptorch._arguments import CompiledInputs, Parameters
from ipu_kit.poptorch._impl import TRACE, Trace
from ipu_kit.poptorch._utils import flattenTensorStructure, reconstructTensorStructure
from ipu_kit.poptorch.ops import fixed_bincount
from ipu_kit.poptorch.poptorch_core import Error
from ipu_kit.poptorch.stages import ExecutionStrategy

# A session needs an input to count its micro-batches by, and an output. A PopTorch model may have neither.
TICK = "poptorch_tick"
_NARROWED = {torch.long: torch.int, torch.double: torch.float}
_HOOKS: dict[str, dict[int, Callable[[], None]]] = {"before": OrderedDict(), "after": OrderedDict()}


def _register(when: str, hook: Callable[[], None]) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"A compile hook is a function, not {hook!r}.")
    handle = RemovableHandle(_HOOKS[when])
    _HOOKS[when][handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], None]) -> RemovableHandle:
    return _register("before", hook)


def registerPostCompileHook(hook: Callable[[], None]) -> RemovableHandle:
    return _register("after", hook)


class _OverwriteContextManager:
    """Classes whose `replace` patches a library for a compile, and whose `restore` undoes it."""

    managers: dict[type, None] = {}

    @classmethod
    def registerSubsitutionManager(cls, type: type) -> None:
        cls.managers[type] = None


@contextmanager
def compile_hooks() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patched(torch, bincount=fixed_bincount))
        stack.enter_context(patched(Tensor, bincount=fixed_bincount))
        for manager in (kind() for kind in _OverwriteContextManager.managers):
            manager.replace()
            stack.callback(manager.restore)
        for hook in _HOOKS["before"].values():
            hook()
        for hook in reversed(list(_HOOKS["after"].values())):
            stack.callback(hook)
        yield


def shallow_copy(model: nn.Module, kind: type) -> nn.Module:
    """It shares the model's weights, submodules and hooks, and so its names."""
    copy: nn.Module = object.__new__(kind)
    vars(copy).update(vars(model))
    return copy


class Tracing:
    """`module` is for the capture, which fills in `trace`, `structure` and `shapes`, or else `error`."""

    def __init__(
        self, model: nn.Module, inputs: CompiledInputs, execution: ExecutionStrategy, training: bool
    ) -> None:
        self._inputs, self._execution, self._training = inputs, execution, training
        self._parameters, self._kind = Parameters(model), type(model)
        flat = {"__call__": lambda module, /, **tensors: self._forward(module, tensors)}
        self.module = shallow_copy(model, type(self._kind.__name__, (self._kind,), flat))
        self.trace = Trace(execution, training)
        self.structure: Any = None  # what forward returns
        self.shapes: list[tuple[int, ...]] = []  # of its tensors
        self.has_gradient = False  # the loss
        self.error: Exception | None = None
        self._copies: list[tuple[Tensor, Tensor]] = []

    def apply_writes(self) -> None:
        """PopTorch's one call of forward does write to the tensors that are plain attributes."""
        for own, copy in self._copies:
            if own.shape == copy.shape and not (own.is_meta or torch.equal(own, copy.to(own.dtype))):
                own.detach().copy_(copy.detach())
        self._copies = []

    def _forward(self, module: nn.Module, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        # A capture also runs forward untraced, for its checks.
        trace, is_traced = Trace(self._execution, self._training), torch.jit.is_tracing()
        try:
            with ExitStack() as stack:
                copies = stack.enter_context(_frozen_attributes(module))
                trace.note_on_ipu([*inputs.values(), *_held_tensors(module).values()])
                stack.callback(TRACE.reset, TRACE.set(trace))
                stack.callback(LISTENER.reset, LISTENER.set(trace.on_call))
                args, kwargs = self._parameters.unbind(self._inputs.filled(inputs))
                result = self._kind.__call__(module, *args, **kwargs)
            tensors = flattenTensorStructure(result)
            losses = [trace.final_loss()] if is_traced and self._training else []
            if is_traced:
                trace.check_blocks([*tensors, *losses])
                _check_overlap(trace, {"input": list(inputs.values()), "output": tensors})
        except Exception as error:
            self.error = self.error if isinstance(error, Refusal) or not is_traced else error
            raise
        if is_traced:
            self.trace, self.shapes = trace, [tuple(tensor.shape) for tensor in tensors]
            self._copies, self.has_gradient = copies, any(loss.requires_grad for loss in losses)
            self.structure = reconstructTensorStructure(result, (_PLACEHOLDER for _ in tensors))
        outputs = {
            output_name(number): tensor.to(_NARROWED[tensor.dtype]) if tensor.dtype in _NARROWED else tensor
            for number, tensor in enumerate(tensors)
        }
        outputs.update(zip(["loss"], losses))
        return outputs or {TICK: next(iter(inputs.values()))}


_PLACEHOLDER = torch.empty(0)


def output_name(number: int) -> str:
    return f"output_{number}"


def _check_overlap(trace: Trace, ports: dict[str, list[Tensor]]) -> None:
    for side, tensors in trace.overlapped.items():
        if not set(map(id, tensors)) <= set(map(id, ports[side])):
            raise Error(f"poptorch.set_overlap_for_{side} is given a tensor that is no {side} of the model.")


@contextmanager
def _frozen_attributes(model: nn.Module) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """PopTorch runs forward once, so what it does to plain attributes does not carry over to the next call.

    It yields each tensor among them, with the copy that forward gets in its place.
    """
    before = {module: dict(vars(module)) for module in model.modules()}
    held = _held_tensors(model)
    copies: list[tuple[Tensor, Tensor]] = []
    for attributes in map(vars, before):
        for name, value in attributes.items():
            if type(value) is Tensor and not value.grad_fn:
                attributes[name] = value.clone()
                copies.append((value, attributes[name]))
    try:
        yield copies
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)
    now = _held_tensors(model)
    for name in (name for name, tensor in held.items() if now.get(name) is not tensor):
        raise Error(
            f"forward {'assigns to' if name in now else 'removes'} {name!r}, and PopTorch keeps a buffer or a "
            "parameter where it is. Write to it in place, as with copy_()."
        )


def _held_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
