"""Puts a call that writes to no tensor on the tape: as nothing, as its rewrite, or as its ATen operators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipu_kit.capture.dataflow import SCALAR_READS, SHAPE_ONLY, Dataflow, Events, Operator
from ipu_kit.capture.findings import SHAPE_FIX, Findings, Refusal
from ipu_kit.capture.rewrites import (
    IN_FP32,
    OnnxOp,
    Output,
    find_rewrite,
    promoted,
    scalars_as_vectors,
    way_round,
)
from ipu_kit.capture.tensors import patched, tensors_in, watched
from ipu_kit.capture.trace import value_checks
from ipu_kit.capture.trace.aten import ATEN, reshape
from ipu_kit.capture.trace.bindings import Bindings
from ipu_kit.capture.trace.call import Call, words
from ipu_kit.capture.trace.guards import Guards
from ipu_kit.capture.trace.tape import Tape, Value

# Each is one ONNX operator that is given the shape of the result.
_RESHAPES = words(
    "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze atleast_1d atleast_2d atleast_3d"
)
_EXPANSIONS = words("expand expand_as broadcast_to")
_VALUE_FIX = (
    "Keep the value in tensors, with torch.where or a mask in place of a branch, or compute it before the "
    "model and pass it in. Put a mere check under `if not torch.jit.is_tracing():`."
)
_BAD_ARGUMENTS = (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError)


class Recorder:
    """Its methods expect the dataflow's log paused and `intercepting` off."""

    def __init__(
        self,
        tape: Tape,
        flow: Dataflow,
        findings: Findings,
        intercepting: AbstractContextManager[Any],
        value_guards: bool,
    ) -> None:
        self.tape = tape
        self.flow = flow
        self.findings = findings
        self.intercepting = intercepting
        self.bindings = Bindings(tape, flow, findings, intercepting)
        self.guards = Guards(self.bindings, flow, findings, intercepting, value_guards)

    def compute(self, call: Call) -> Any:
        """A function of constants stays off the tape, and its result is a constant. So is an empty tensor."""
        operands = call.operands[1:] if call.name in SHAPE_ONLY else call.operands
        if not self.flow.varies(operands):
            self.flow.events = Events()
            result = self.run_untraced(call)
            if not self.flow.events.random:
                return result
        elif not all(tensor.numel() for tensor in operands):
            self.flow.events = Events()
            result = self.run_untraced(call)
            if _is_empty(result) and not self._dependence_on_values(call.name):
                return result
        if (call.name in _RESHAPES or call.name in _EXPANSIONS) and _only_reshapes(call):
            return self._reshape(call)
        call = self._promoted(call)
        try:
            replacement = self._rewrite(call)
        except Refusal as refusal:
            self.findings.report(*refusal.args)
            return self._placeholder(self.run_untraced(call))
        except _BAD_ARGUMENTS:  # If the arguments are at fault, running the call raises torch's own error.
            replacement = NotImplemented
        return self.record(call) if replacement is NotImplemented else self.adopt(call, replacement)

    def run_untraced(self, call: Call) -> Any:
        result = call.run()
        self._note_views(result, call.operands)
        return result

    def record(self, call: Call) -> Any:
        """Run the call, and put the operators that the dispatcher saw on the tape."""
        for tensor in call.operands:
            if self.flow.varies(tensor):
                self.bindings.value(tensor)
        self.flow.events = Events()
        with self.flow.logging([]) as operators:
            result = call.run()
        reason = self._dependence_on_values(call.name)
        if reason and value_checks.only_validates():
            self.tape.refuse(list(tensors_in(result)), [], reason, SHAPE_FIX)
        elif not reason or self.guards.accept(call.operands):
            self.replay(operators, "A slice" if call.name == "__getitem__" else f"{call.name}()")
        else:
            self.findings.report(reason, self.guards.fix(call.operands, SHAPE_FIX))
            return self._placeholder(result)
        self._note_views(result, call.operands)
        return result

    def replay(self, operators: list[Operator], caller: str) -> None:
        """Put operators that have run on the tape. `caller` says what they make up."""
        for operator in operators:
            call = Call(operator.func, operator.name, operator.args, operator.kwargs)
            if operator.name in SCALAR_READS:
                self.read_value(call, caller)
                continue
            results = list(tensors_in(operator.result))
            if _is_empty(results) and not self.guards.decides_shape(call):
                continue
            with torch.set_grad_enabled(operator.grad_enabled):
                parts = self._translate(call, operator.result)
                self._bind(results[: len(parts)], parts)
            if len(parts) < len(results):
                self._refuse(results[len(parts) :], call, caller)
            if operator.writes and results:
                self._note_write(results[0], call, caller)
            else:
                self._note_views(results, call.operands)

    def read_value(self, call: Call, what: str) -> None:
        """Python is about to learn something of varying tensors."""
        if self.guards.accept(call.operands):
            self.guards.keep_read(call, what)
        else:
            message = (
                f"{what} reads a value that changes from run to run. A static graph would keep the example's."
            )
            self.findings.report(message, self.guards.fix(call.operands, _VALUE_FIX))

    def adopt(self, call: Call, replacement: Any) -> Any:
        """The call's real result, bound to the values of `replacement`.

        So the model gets torch's own errors, result types and aliasing, however the values are computed.
        """
        result = self.run_untraced(call)
        pairs = zip(tensors_in(result), _parts(replacement))
        new = [(real, part) for real, part in pairs if all(real is not given for given in call.operands)]
        self._bind([real for real, _ in new], [part for _, part in new])
        return result

    def operand(self, tensor: Tensor) -> Tensor:
        """ONNX has no `no_grad`, so what is read under it is detached."""
        return (
            self.bindings.detach(tensor) if tensor.requires_grad and not torch.is_grad_enabled() else tensor
        )

    def _promoted(self, call: Call) -> Call:
        with self.intercepting:
            return call.with_arguments(*promoted(call.name, call.args, call.kwargs))

    def _rewrite(self, call: Call) -> Any:
        with self.intercepting:
            if vectors := scalars_as_vectors(call.name, call.args, call.kwargs):
                return call.with_arguments(*vectors).run()
        rewrite = find_rewrite(call.name, call.args, call.kwargs)
        if rewrite is None:
            return NotImplemented
        types = self.tape.float_types
        precision = "fp32" if rewrite.func in IN_FP32 else types.precision
        with patched(types, precision=precision), self.intercepting:
            return rewrite()

    def _translate(self, call: Call, result: Any) -> list[Any]:
        """An operator's results by its entry in the table, or else by the rewrite of its name."""
        options = {key: value for key, value in call.kwargs.items() if key != "out"}
        try:
            found = ATEN[call.name](result, *call.args, **options) if call.name in ATEN else NotImplemented
            if found is NotImplemented:
                for tensor in filter(self.flow.varies, call.operands):
                    watched(tensor)
                if self.guards.accept(call.operands):
                    found = self.guards.with_fixed_shape(call, result)
            if found is NotImplemented:
                found = self._rewrite(self._promoted(call))
        except Refusal as refusal:
            self.findings.report(*refusal.args)
            return [torch.zeros_like(tensor) for tensor in tensors_in(result)]
        except _BAD_ARGUMENTS:  # an overload that neither knows
            return []
        return list(_parts(found))

    def _bind(self, results: list[Tensor], parts: list[Any]) -> None:
        emitted: dict[OnnxOp, list[Value]] = {}
        values = []
        pairs = [(real, part) for real, part in zip(results, parts) if real.numel()]
        for real, part in pairs:
            if isinstance(part, Tensor) and (part.dtype, part.shape) != (real.dtype, real.shape):
                with self.intercepting:
                    part = part.to(real.dtype).reshape(real.shape)
            if isinstance(part, Tensor):
                self.flow.memory(real).varying |= self.flow.varies(part)
            values.append(self._value(part, emitted))
        for (real, _), value in zip(pairs, values):
            self.tape.bind(real, value)

    def _value(self, part: Any, emitted: dict[OnnxOp, list[Value]]) -> Value:
        if isinstance(part, Tensor):
            return self.bindings.value(self.operand(part))
        if not isinstance(part, (OnnxOp, Output)):
            return Value(array=np.asarray(part, np.int64))
        node, index = (part, 0) if isinstance(part, OnnxOp) else (part.node, part.index)
        if node not in emitted:
            inputs = [None if item is None else self._value(item, emitted) for item in node.inputs]
            emitted[node] = self.tape.emit(node.op, inputs, node.attrs, node.outputs)
        return emitted[node][index]

    def _refuse(self, results: list[Tensor], call: Call, caller: str) -> None:
        message = f"{caller} cannot be captured: PopART has no counterpart of aten::{call.name}."
        inputs = [self.tape.value(tensor) for tensor in call.operands]
        self.tape.refuse(results, list(filter(None, inputs)), message, way_round(call.name))

    def _note_write(self, target: Tensor, call: Call, caller: str) -> None:
        """An operator's own write is followed to the views of its target, but not back from a view."""
        whole = self.bindings.whole(target if target._base is None else target._base)
        if whole is not target:
            message = f"{caller} cannot be captured: it writes to part of a tensor with aten::{call.name}_."
            self.tape.refuse([whole], [], message, way_round(call.name))
        self.bindings.note_write(whole)

    def _placeholder(self, result: Any) -> Any:
        """Bind a refused call's result to constants, so that it is reported once and the search goes on."""
        for tensor in tensors_in(result):
            self.tape.bind(tensor, self.bindings.value(torch.zeros_like(tensor)))
        return result

    def _reshape(self, call: Call) -> Tensor:
        source, *sizes = call.operands
        sizes = [] if call.name.endswith("_as") else sizes
        if self.guards.accept(sizes):
            for size in sizes:
                self.guards.pin(size, f"A size in {call.name}()")
        elif self.flow.varies(sizes) and not value_checks.only_validates():
            message = f"The shape that {call.name}() makes depends on tensor values."
            self.findings.report(message, self.guards.fix(sizes, SHAPE_FIX))
        result = self.run_untraced(call)
        if result is not source:
            expands = call.name in _EXPANSIONS and result.shape != source.shape
            part = (
                OnnxOp("Expand", [source, list(result.shape)]) if expands else reshape(source, result.shape)
            )
            self._bind([result], [part])
        return result

    def _note_views(self, result: Any, operands: list[Tensor]) -> None:
        for tensor in tensors_in(result):
            memory = self.flow.memory(tensor)
            parents = [operand for operand in operands if self.flow.memory(operand) is memory]
            if parents and all(tensor is not parent for parent in parents):
                self.bindings.note_view(tensor, parents[0], detached=not torch.is_grad_enabled())

    def _dependence_on_values(self, name: str) -> str:
        """How the call that just ran took a shape or a number from varying values, if it did."""
        events = self.flow.events
        if events.dynamic_shapes:
            return f"The shape that {events.dynamic_shapes[0]} makes depends on tensor values."
        if events.scalar_read:
            what = "A slice" if name == "__getitem__" else f"{name}()"
            return f"{what} takes a number or a size from a tensor's value, which changes from run to run."
        return ""


def _parts(replacement: Any) -> Iterator[Any]:
    """What stands for each result."""
    if isinstance(replacement, (tuple, list)):
        for item in replacement:
            yield from _parts(item)
    elif isinstance(replacement, (Tensor, OnnxOp, Output)):
        yield replacement


def _is_empty(result: Any) -> bool:
    return not any(tensor.numel() for tensor in tensors_in(result))


def _only_reshapes(call: Call) -> bool:
    """Not `view(dtype)`, nor `atleast_2d` of several tensors."""
    if call.name.startswith("atleast"):
        return len(call.args) == 1 and isinstance(call.args[0], Tensor)
    return not any(isinstance(arg, torch.dtype) for arg in [*call.args, *call.kwargs.values()])
