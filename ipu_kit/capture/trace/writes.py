"""Functionalisation: a call that writes to a tensor becomes a new value, followed by an assignment.

A graph has no operator that changes its input.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.dataflow import is_mask
from ipu_kit.capture.findings import SHAPE_FIX, STATE_FIX
from ipu_kit.capture.module.state import Slot
from ipu_kit.capture.tensors import tensors_in
from ipu_kit.capture.trace import indexing
from ipu_kit.capture.trace.call import Call, words
from ipu_kit.capture.trace.recorder import Recorder

# These change a tensor's shape or autograd state, and leave its memory alone.
_METADATA_WRITES = words("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ detach_")
_IN_THE_TYPE_OF_OUT = words("sum nansum prod cumsum cumprod")  # They cast their terms, not their result.

_OPERATORS = {
    "__iadd__": "add_",
    "__isub__": "sub_",
    "__imul__": "mul_",
    "__idiv__": "div_",
    "__itruediv__": "div_",
    "__ifloordiv__": "floor_divide_",
    "__imod__": "remainder_",
    "__ipow__": "pow_",
    "__iand__": "bitwise_and_",
    "__ior__": "bitwise_or_",
    "__ixor__": "bitwise_xor_",
    "__ilshift__": "bitwise_left_shift_",
    "__irshift__": "bitwise_right_shift_",
}


def _uniform(x: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Any = None, **named: float) -> Tensor:
    low, high = named.get("from", a), named.get("to", b)
    return torch.rand(x.shape) * (high - low) + low


def _bernoulli(x: Tensor, p: float | Tensor = 0.5, *, generator: Any = None) -> Tensor:
    return torch.rand(x.shape) < p


def _exponential(x: Tensor, lambd: float = 1.0, *, generator: Any = None) -> Tensor:
    # Never zero, since callers take its logarithm.
    return (torch.log(1 - torch.rand(x.shape)) / -lambd).clamp(min=torch.finfo(torch.float32).tiny)


_NEW_CONTENTS: dict[str, Callable[..., Tensor]] = {
    "copy_": lambda x, src, non_blocking=False: src,
    "fill_": lambda x, value: torch.as_tensor(value, dtype=x.dtype),
    "zero_": lambda x: x.new_zeros(()),
    "fill_diagonal_": lambda x, fill_value: x.masked_fill(
        torch.zeros(x.shape, dtype=torch.bool).fill_diagonal_(True), fill_value
    ),
    "uniform_": _uniform,
    "normal_": lambda x, mean=0.0, std=1.0, *, generator=None: torch.randn(x.shape) * std + mean,
    "bernoulli_": _bernoulli,
    "exponential_": _exponential,
    "log_normal_": lambda x, mean=1.0, std=2.0, *, generator=None: (torch.randn(x.shape) * std + mean).exp(),
    "geometric_": lambda x, p, *, generator=None: _exponential(x, -math.log1p(-p)).ceil(),
    "cauchy_": lambda x, median=0.0, sigma=1.0, *, generator=None: (
        _uniform(x, -math.pi / 2, math.pi / 2).tan() * sigma + median
    ),
}
_RANDOM_WRITES = words(
    "uniform_ normal_ bernoulli_ exponential_ random_ geometric_ cauchy_ log_normal_ dropout_ "
    "feature_dropout_ alpha_dropout_ feature_alpha_dropout_"
)
_WRITE_FIXES = {
    **dict.fromkeys(("resize_", "resize_as_"), "Use reshape, a slice or pad."),
    "embedding_renorm_": "Leave max_norm out, and call renorm on the rows that the embedding returns.",
}


def writes_first_argument(name: str) -> bool:
    return name in _OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _out_of_place(name: str) -> Callable[..., Tensor] | None:
    name = _OPERATORS.get(name, name)
    if name in _NEW_CONTENTS:
        return _NEW_CONTENTS[name]
    if name.startswith("resize"):  # Their namesakes cannot change the number of elements.
        return None
    owners = (Tensor, torch, torch._C._nn)
    return next((getattr(owner, name[:-1]) for owner in owners if hasattr(owner, name[:-1])), None)


class Writes:
    def __init__(self, recorder: Recorder, slots: Sequence[Slot]) -> None:
        self._flow = recorder.flow
        self._findings = recorder.findings
        self._bindings = recorder.bindings
        self._guards = recorder.guards
        self._intercepting = recorder.intercepting
        self._slots = {id(self._flow.memory(slot.stand_in)): slot for slot in slots}

    def in_place(self, call: Call) -> Any:
        target = call.args[0] if call.args else call.operands[0]
        if self._changes_nothing(call):
            return target
        changes_values = call.name not in _METADATA_WRITES
        if changes_values and not all(map(self._may_write, tensors_in(target))):
            return target
        if not self._flow.varies(call.operands) and call.name not in _RANDOM_WRITES:
            return call.run()
        function = _out_of_place(call.name)
        if function is None or not isinstance(target, Tensor):
            fix = _WRITE_FIXES.get(call.name, "Use operators that return a new tensor.")
            self._findings.report(f"{call.name}() cannot be captured.", fix, "operator")
            return call.run()
        with self._intercepting:
            options = {key: value for key, value in call.kwargs.items() if call.args or value is not target}
            new = function(target, *call.args[1:], **options)
        if changes_values:
            self._assign(target, new)
        else:
            value = self._bindings.value(new)
            self._bindings.bind(call.run(), value)
        return target

    def to_out(self, call: Call) -> Any:
        options = dict(call.kwargs)
        out = options.pop("out")
        if call.name in _IN_THE_TYPE_OF_OUT:
            options.setdefault("dtype", out.dtype)
        with self._intercepting:
            result = call.func(*call.args, **options)
        for target, new in zip(tensors_in(out), tensors_in(result)):
            if self._may_write(target):
                self._assign(target if target.shape == new.shape else target.resize_(new.shape), new)
        return out

    def set_item(self, call: Call) -> None:
        tensor, index, values = call.args
        if not self._may_write(tensor):
            return
        if not self._flow.varies(call.operands):
            call.run()
            return
        with self._intercepting:
            values = torch.as_tensor(values, dtype=tensor.dtype)
            items = indexing.parse(index, tensor.dim(), self._flow.varies)
            part = tensor[tuple(items)] if indexing.is_basic(items) else None
        if part is None:
            self._assign(tensor, self._scatter(tensor, items, values))
        elif not part.is_set_to(values) or part.requires_grad != values.requires_grad:
            self._assign(part, values)  # `tensor[index] += ...` has already made its write

    def index_put(self, call: Call) -> Tensor:
        def put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
            with self._intercepting:
                items = indexing.parse(tuple(indices), input.dim(), self._flow.varies)
            return self._scatter(input, items, values, accumulate)

        return put(*call.args, **call.kwargs) if self._flow.varies(call.operands) else call.run()

    def set_data(self, call: Call) -> None:
        """`tensor.data = new` changes the values and keeps the gradient, like a write under `no_grad`."""
        tensor, new = call.args
        is_same = tensor.dtype == new.dtype and tensor.is_set_to(
            new
        )  # as in a `module.to` with nothing to do
        if is_same or not self._may_write(tensor):
            return
        if (tensor.shape, tensor.dtype) != (new.shape, new.dtype):
            fix = "Use the new tensor itself."
            self._findings.report("Assigning another shape or dtype to `.data` cannot be captured.", fix)
            return
        with torch.no_grad():
            self._assign(tensor, new)

    def _changes_nothing(self, call: Call) -> bool:
        """Whether it copies to a constant the values that it has, as rotary embeddings refresh their tables."""
        if call.name != "copy_" or len(call.operands) != 2 or self._flow.varies(call.operands):
            return False
        target, source = call.operands
        return target.dtype == source.dtype and torch.equal(target, source)

    def _scatter(self, tensor: Tensor, items: list[Any], values: Tensor, accumulate: bool = False) -> Tensor:
        with self._intercepting:
            updated = indexing.scatter(tensor, items, values, self._flow.varies, accumulate)
        masks = list(filter(is_mask, items))
        if updated is None and self._guards.accept(masks):
            with self._intercepting:
                items = indexing.without_masks(items)
            return self._scatter(tensor, items, values, accumulate)
        if updated is None:
            message = "The number of values assigned through a mask depends on the mask."
            self._findings.report(message, self._guards.fix(masks, SHAPE_FIX))
        return tensor if updated is None else updated

    def _assign(self, target: Tensor, new: Tensor) -> None:
        with self._intercepting:
            new = indexing.fit(new.to(target.dtype), target.shape)
        if not self._flow.varies((target, new)):
            target.copy_(new)
        elif not new.is_set_to(target) or new.requires_grad != target.requires_grad:
            self._bindings.assign(target, new)

    def _may_write(self, target: Tensor) -> bool:
        memory = self._flow.memory(target)
        slot = self._slots.get(id(memory))
        if slot and not memory.writable:
            slot.was_written = slot.may_be_written  # if so, the model is traced again
            message = f"forward writes to '{slot.name}'. The device would lose that update."
            self._findings.report(message, STATE_FIX)
        elif not memory.writable:
            message = "forward writes to a tensor that outlives the call, or through a view that cannot be followed."
            self._findings.report(message, f"Write to a clone. {STATE_FIX}")
        return memory.writable
