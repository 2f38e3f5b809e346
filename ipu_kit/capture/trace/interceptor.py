"""A torch function mode: sees every torch function that the model calls, and sends it where it belongs.

It works above the dispatcher, where `no_grad`, `detach`, `.tolist()` and whole layers can still be told apart.
"""

from __future__ import annotations

import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.hooks import RemovableHandle

from ipu_kit.capture.dataflow import SHAPE_ONLY, Dataflow, is_mask
from ipu_kit.capture.findings import Findings, Refusal
from ipu_kit.capture.float_types import FloatTypes
from ipu_kit.capture.module.state import Slot, traced_copy
from ipu_kit.capture.rewrites import find_rewrite
from ipu_kit.capture.tensors import is_device, map_leaves, map_tensors, tensors_in, watched
from ipu_kit.capture.trace import indexing, value_checks
from ipu_kit.capture.trace.call import Call, name_of, words
from ipu_kit.capture.trace.complex_numbers import is_complex_call, record_complex
from ipu_kit.capture.trace.recorder import Recorder
from ipu_kit.capture.trace.tape import Tape
from ipu_kit.capture.trace.writes import Writes, writes_first_argument

# These run outside the trace, so that sizes are plain ints, as in eager PyTorch.
_METADATA = words(
    "shape size dim ndim ndimension numel nelement __len__ dtype device layout stride storage_offset "
    "is_contiguous is_floating_point is_complex is_cuda is_cpu is_meta is_nested is_sparse is_quantized is_leaf "
    "requires_grad requires_grad_ grad_fn element_size data_ptr untyped_storage __hash__ __repr__ "
    "retain_grad result_type _version _base"
)
_VALUE_READS = {
    "__bool__": "A branch or bool()",
    "is_nonzero": "is_nonzero()",
    "__contains__": "An `in` test",
    "equal": "equal()",
    "allclose": "allclose()",
    "item": ".item()",
    "__int__": "int()",
    "__index__": "Use as a Python index or size",
    "__float__": "float()",
    "__complex__": "complex()",
    "tolist": ".tolist()",
    "numpy": ".numpy()",
    "__array__": "Conversion to NumPy",
    "__dlpack__": "Export through DLPack",
}

# Hears of each call that the model itself makes, and returns its result or another. It is given the function's
# name, its arguments, keywords and result, and a test of whether tensors vary. Its own calls are traced too.
LISTENER: ContextVar[Callable[..., Any] | None] = ContextVar("ipu_kit_call_listener", default=None)


class Interceptor(TorchFunctionMode):
    """torch turns a mode off while it handles a call, so `with self:` marks code that adds to the trace."""

    def __init__(
        self,
        tape: Tape,
        flow: Dataflow,
        findings: Findings,
        slots: Sequence[Slot],
        float_types: FloatTypes,
        value_guards: bool,
    ) -> None:
        super().__init__()
        self.recorder = Recorder(tape, flow, findings, self, value_guards)
        self._flow = flow
        self._findings = findings
        self._stand_ins = {id(slot.original): slot.stand_in for slot in slots}
        self.float_types = float_types
        self._last_uniform: Tensor | None = None
        self._writes = Writes(self.recorder, slots)
        self._handlers: dict[str, Callable[[Call], Any]] = {
            "__getitem__": self._get_item,
            "__setitem__": self._writes.set_item,
            "index_put": self._writes.index_put,
            "set data": self._writes.set_data,
            "detach": lambda call: self.recorder.bindings.detach(call.operands[0]),
            "grad": Call.run,
            "rand": self._draw_uniform,
            "lt": self._less,
            "register_hook": self._register_hook,
            "__deepcopy__": lambda call: self._clone(call.args[0]),
            "__format__": _format,
            # nn.TransformerEncoder asks, to see if it may take a shortcut.
            "_nested_tensor_from_mask_left_aligned": lambda _: False,
            **dict.fromkeys(_VALUE_READS, self._read_value),
        }

    @property
    def is_on(self) -> bool:
        return self in _get_current_function_mode_stack()

    @contextmanager
    def off(self) -> Iterator[None]:
        """For our own code, when the model calls it outside a torch function."""
        self.__exit__(None, None, None)
        try:
            with self.caught_up():
                yield
        finally:
            self.__enter__()

    @contextmanager
    def caught_up(self) -> Iterator[None]:
        """Pause the log, and record what ran since the last torch function: in an extension, for instance."""
        log = self._flow.log
        with self._flow.logging(None):
            if log:
                operators, log[:] = list(log), []
                self.recorder.replay(operators, "An extension's function")
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.caught_up():
            result = self.float_types.call(func, args, kwargs or {}, self._intercept)
        listener = LISTENER.get()
        if listener is None or self.float_types.is_busy or name_of(func) in _METADATA:
            return result
        token = LISTENER.set(None)
        try:
            with self:
                return listener(name_of(func), args, kwargs or {}, result, self._varies)
        finally:
            LISTENER.reset(token)

    def _varies(self, tensors: Sequence[Tensor]) -> bool:
        with self.off():
            return self._flow.varies(tensors)

    def _intercept(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(func)
        call = Call(func, name, *map_leaves(self.substitute, (tuple(args), dict(kwargs))))
        return call.run() if name in _METADATA else self.handed_out(self._handle(call))

    def handed_out(self, result: Any) -> Any:
        """Make sure that indexing into what the model gets comes back here. Its own tensors stay as they are."""
        for tensor in tensors_in(result):
            if self._flow.varies(tensor) or self._flow.memory(tensor).writable:
                watched(tensor)
        return result

    def substitute(self, leaf: Any) -> Any:
        """What the trace uses in place of an argument, which the model may have kept outside its modules."""
        if is_device(leaf):
            return torch.device("cpu")
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) in self._stand_ins:
            return self._stand_ins[id(leaf)]
        is_foreign = not leaf.is_cpu or (
            leaf.dtype in self.float_types.widened and not self._flow.varies(leaf)
        )
        return traced_copy(leaf) if is_foreign else self.handed_out(leaf)

    def _handle(self, call: Call) -> Any:
        if getattr(call.func, "__globals__", None) is vars(torch.nn.functional):
            call = replace(call, name=f"functional.{call.name}")
            if find_rewrite(call.name, call.args, call.kwargs):
                return self.recorder.compute(call)
            with self:
                return without_torch_function(call.func)(*call.args, **call.kwargs)
        if call.name not in SHAPE_ONLY:
            for tensor in call.operands:
                self._flow.memory(tensor).read = True
        if self._flow.varies(call.operands):
            _refuse_dead_ends(call)
            if is_complex_call(call):
                return record_complex(self.recorder, call)
        if call.name in self._handlers:
            return self._handlers[call.name](call)
        if call.kwargs.get("out") is not None:
            return self._writes.to_out(call)
        if writes_first_argument(call.name):
            return self._writes.in_place(call)
        return self.recorder.compute(call)

    def _read_value(self, call: Call) -> Any:
        varies = self._flow.varies(call.operands)
        if varies and value_checks.seeks_shortcut():
            return False
        if varies and (answer := value_checks.overflow_answer()) is not None:
            return answer
        result = call.func(*map_tensors(Tensor.detach, call.args), **call.kwargs)
        if varies and not value_checks.only_validates():
            self.recorder.read_value(call, _VALUE_READS[call.name])
            if isinstance(result, np.ndarray) and self.recorder.guards.accept(call.operands):
                result.flags.writeable = False  # a write would not reach the graph
        return result

    def _get_item(self, call: Call) -> Any:
        tensor, index = call.args
        if not self._flow.varies(call.operands):
            return self.recorder.run_untraced(call)
        with self:
            items = indexing.parse(index, tensor.dim(), self._flow.varies)
        if self.recorder.guards.accept(list(filter(is_mask, items))) and not value_checks.only_validates():
            with self:
                items = indexing.without_masks(items)
        if indexing.is_basic(items) or any(map(is_mask, items)):
            return self.recorder.record(call.with_arguments((tensor, indexing.shortest(items)), {}))
        result = self.recorder.run_untraced(call)
        with self:
            gathered = indexing.gather(tensor, items)
        if self._flow.memory(result) is self._flow.memory(tensor):
            # In torch this is a view, of a row that differs from run to run: a write must not go unnoticed.
            self._flow.memory(gathered).writable = False
        return gathered

    def _clone(self, tensor: Tensor) -> Tensor:
        with self:
            return tensor.detach().clone()

    def _draw_uniform(self, call: Call) -> Tensor:
        self._last_uniform = draw = self.recorder.compute(call)
        return draw

    def _less(self, call: Call) -> Any:
        """LayerDrop skips a layer if `torch.rand([]) < p`, which for p = 0 is no branch at all."""
        if len(call.args) == 2 and call.args[0] is self._last_uniform:
            draw, bound = call.args
            if isinstance(bound, (int, float)) and bound <= 0:
                return torch.zeros(draw.shape, dtype=torch.bool)
        return self.recorder.compute(call)

    def _register_hook(self, call: Call) -> RemovableHandle:
        if call.args[0].requires_grad:
            message = "A hook on a tensor's gradient would not run on the device."
            self._findings.report(message, "Remove it, or express it in forward with detach().", "gradient")
        return RemovableHandle(OrderedDict())


def _format(call: Call) -> str:
    tensor, specification = call.args
    return format(tensor.item(), specification) if tensor.dim() == 0 else call.run()


def _refuse_dead_ends(call: Call) -> None:
    """End the trace at a call after which nothing that it found could be trusted."""
    if call.func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        message = "forward takes gradients itself, and PopART differentiates only the loss."
        raise Refusal(message, "Write the derivative out with tensor operators.")
    if call.name == "_pack_padded_sequence":
        message = "A packed sequence has a shape that depends on the lengths."
        raise Refusal(message, "Run the layer on the padded batch, and pick each row's last step by index.")
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, call.operands)):
        raise Refusal("torch.vmap and torch.func cannot be traced.", "Use broadcasting, or a loop.")
    if any(tensor.layout != torch.strided for tensor in call.operands):
        raise Refusal("PopART has no sparse tensors.", "Use a dense one, or index_add over its indices.")


@lru_cache(maxsize=None)
def without_torch_function(func: Any) -> Callable[..., Any]:
    """A copy of a torch.nn.functional function that runs its body under a mode instead of handing itself over."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    namespace = {**func.__globals__, **dict.fromkeys(checks, lambda *_: False)}
    copy = types.FunctionType(func.__code__, namespace, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy
