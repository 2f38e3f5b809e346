"""Adds a call that writes to no tensor to the trace: as nothing, as its rewrite, or as it is."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.dataflow import SHAPE_ONLY, Dataflow, Events
from ipu_kit.capture.findings import SHAPE_FIX, Findings, Refusal
from ipu_kit.capture.rewrites import OnnxOp, find_rewrite, promoted
from ipu_kit.capture.tensors import map_tensors, tensors_in
from ipu_kit.capture.trace import value_checks
from ipu_kit.capture.trace.bindings import Bindings
from ipu_kit.capture.trace.call import Call, words
from ipu_kit.capture.trace.torchscript import Tracer, onnx_symbolic

# Each is one ONNX operator that is given the shape of the result.
_TO_SHAPE = {
    **dict.fromkeys(
        words("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze"), "Reshape"
    ),
    **dict.fromkeys(words("atleast_1d atleast_2d atleast_3d"), "Reshape"),
    **dict.fromkeys(words("expand expand_as broadcast_to"), "Expand"),
}


class Recorder:
    """Its methods expect the tracer paused and `intercepting` off."""

    def __init__(
        self, tracer: Tracer, flow: Dataflow, findings: Findings, intercepting: AbstractContextManager[Any]
    ) -> None:
        self.tracer = tracer
        self.flow = flow
        self.findings = findings
        self.intercepting = intercepting
        self.bindings = Bindings(tracer, flow, findings, intercepting)

    def compute(self, call: Call) -> Any:
        """A function of constants runs outside the trace, and its result is a constant."""
        operands = call.operands[1:] if call.name in SHAPE_ONLY else call.operands
        if not self.flow.varies(operands):
            self.flow.events = Events()
            result = self.run_untraced(call)
            if not self.flow.events.random:
                return result
        if call.name in _TO_SHAPE and _only_reshapes(call):
            return self._reshape(call)
        with self.intercepting:
            call = call.with_arguments(*promoted(call.name, call.args, call.kwargs))
        replacement = self._rewrite(call)
        if replacement is NotImplemented:
            return self.record(call)
        if isinstance(replacement, OnnxOp):
            return self._emit(self.run_untraced(call), replacement)
        return self.adopt(call, replacement)

    def run_untraced(self, call: Call) -> Any:
        result = call.run()
        self._note_views(result, call.operands)
        return result

    def record(self, call: Call) -> Any:
        """Leave the call to the tracer and the exporter."""
        call = call.with_arguments(*map_tensors(self.operand, (call.args, call.kwargs)))
        values = [self.bindings.value(tensor) for tensor in call.operands]
        self.flow.events = Events()
        try:
            with self.tracer.recording(self.findings.site()):
                result = call.run()
        except RuntimeError as error:
            return self._give_up(call, error)
        if self._depends_on_values(call.name):
            return self._placeholder(result)
        for tensor, value in zip(call.operands, values):
            if tensor is result:  # a conversion that had nothing to do
                self.bindings.bind(tensor, value)
        self._note_views(result, call.operands)
        return result

    def adopt(self, call: Call, replacement: Any) -> Any:
        """The call's real result, bound to the values of `replacement`.

        So the model gets torch's own errors, result types and aliasing, however the values are computed.
        """
        result = self.run_untraced(call)
        for real, stand_in in zip(tensors_in(result), tensors_in(replacement)):
            if any(real is operand for operand in call.operands):
                continue
            with self.intercepting:
                stand_in = stand_in.to(real.dtype).reshape(real.shape)
            self.flow.memory(real).varying |= self.flow.varies(stand_in)
            self.bindings.bind(real, self.bindings.value(stand_in))
        return result

    def _rewrite(self, call: Call) -> Any:
        rewrite = find_rewrite(call.name, call.args, call.kwargs)
        try:
            with self.intercepting:
                return NotImplemented if rewrite is None else rewrite()
        except Refusal as refusal:
            self.findings.report(*refusal.args)
            return self._placeholder(self.run_untraced(call))
        except (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError) as error:
            return self._give_up(call, error)

    def _give_up(self, call: Call, error: Exception) -> Any:
        result = self.run_untraced(call)  # if the arguments are at fault, this raises torch's own error
        message = f"{call.name}() cannot be captured with these arguments ({str(error).splitlines()[0]})."
        self.findings.report(message, "Express it with other operators.", "operator")
        return self._placeholder(result)

    def _placeholder(self, result: Any) -> Any:
        """Bind a refused call's result to constants, so that it is reported once and the search goes on."""
        for tensor in tensors_in(result):
            self.bindings.bind(tensor, self.bindings.value(torch.zeros_like(tensor)))
        return result

    def operand(self, tensor: Tensor) -> Tensor:
        """ONNX has no `no_grad`, so what is read under it is detached."""
        return (
            self.bindings.detach(tensor) if tensor.requires_grad and not torch.is_grad_enabled() else tensor
        )

    def _emit(self, result: Tensor, node: OnnxOp) -> Tensor:
        inputs = [self.operand(tensor) for tensor in node.inputs if tensor is not None]
        self.bindings.emit([result], inputs, onnx_symbolic(node.op, node.attrs))
        return result

    def _reshape(self, call: Call) -> Tensor:
        source, *sizes = call.operands
        if not call.name.endswith("_as") and self.flow.varies(sizes):
            self.findings.report(f"The shape that {call.name}() makes depends on tensor values.", SHAPE_FIX)
        result, op = self.run_untraced(call), _TO_SHAPE[call.name]
        if result is source:
            return result
        if result.shape == source.shape:
            self.bindings.bind(result, self.bindings.value(self.operand(source)))
            return result
        attrs = {"allowzero": 1} if op == "Reshape" and 0 in result.shape else {}
        return self._emit(result, OnnxOp(op, [source, torch.tensor(result.shape, dtype=torch.int64)], attrs))

    def _note_views(self, result: Any, operands: list[Tensor]) -> None:
        for tensor in tensors_in(result):
            memory = self.flow.memory(tensor)
            parents = [operand for operand in operands if self.flow.memory(operand) is memory]
            if parents and all(tensor is not parent for parent in parents):
                self.bindings.note_view(tensor, parents[0], detached=not torch.is_grad_enabled())

    def _depends_on_values(self, name: str) -> bool:
        """Whether the call just recorded took a shape or a number from varying values. That is reported."""
        events = self.flow.events
        if events.dynamic_shapes:
            message = f"The shape that {events.dynamic_shapes[0]} makes depends on tensor values."
        elif events.scalar_read:
            what = "A slice" if name == "__getitem__" else f"{name}()"
            message = f"{what} takes a number or a size from a tensor's value, which changes from run to run."
        else:
            return False
        if value_checks.only_validates():
            return False
        self.findings.report(message, SHAPE_FIX)
        return True


def _only_reshapes(call: Call) -> bool:
    """Not `view(dtype)`, nor `atleast_2d` of several tensors."""
    if call.name.startswith("atleast"):
        return len(call.args) == 1 and isinstance(call.args[0], Tensor)
    return not any(isinstance(arg, torch.dtype) for arg in [*call.args, *call.kwargs.values()])
