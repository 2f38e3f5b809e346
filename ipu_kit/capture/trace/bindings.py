"""Alias analysis: keeps each tensor bound to the graph value that it really holds.

The tape knows nothing of aliases, so a write through a view would reach neither the tensor it was taken from
nor the other views. Here every write becomes a new value of the whole tensor, and a view that is out of date is
read from that again when it is next used. Elements are named by `positions`: row-major indices into the whole.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ipu_kit.capture.dataflow import Dataflow
from ipu_kit.capture.findings import Findings
from ipu_kit.capture.trace.tape import Tape, Value
from ipu_kit.spec import GRAPHCORE_DOMAIN


@dataclass
class _Record:
    whole: Tensor | None = None  # the tensor that this one is a view of
    detached: bool = False  # from the gradient of `whole`
    revision: int = 0  # writes to this tensor; for a view, the writes to `whole` that its value reflects
    constant: tuple[Any, Value] | None = None  # the state of its memory, and the value made from it


class Bindings:
    """Its methods expect the dataflow's log paused and `intercepting` off. They turn the latter on to add operators."""

    def __init__(
        self, tape: Tape, flow: Dataflow, findings: Findings, intercepting: AbstractContextManager[Any]
    ) -> None:
        self._tape = tape
        self._flow = flow
        self._findings = findings
        self._intercepting = intercepting
        self._records = WeakIdKeyDictionary()

    def _record(self, tensor: Tensor) -> _Record:
        return self._records.setdefault(tensor, _Record())

    def whole(self, tensor: Tensor) -> Tensor:
        whole = self._record(tensor).whole
        return tensor if whole is None else whole

    def note_view(self, view: Tensor, parent: Tensor, *, detached: bool) -> None:
        whole = self.whole(parent)
        if view is not whole:
            detached = detached or self._record(parent).detached
            self._records[view] = _Record(whole, detached, self._record(whole).revision)

    def note_write(self, whole: Tensor) -> None:
        """Its views are out of date."""
        self._record(whole).revision += 1

    def was_written(self, tensor: Tensor) -> bool:
        return self._record(self.whole(tensor)).revision > 0

    def value(self, tensor: Tensor) -> Value:
        """Bring the tensor's binding up to date, and return it."""
        record, memory = self._record(tensor), self._flow.memory(tensor)
        if not memory.varying or not tensor.numel():
            return self._constant(tensor, record, memory.writes)
        if record.whole is not None and record.revision != self._record(record.whole).revision:
            self._read_again(tensor, record.whole, record)
        value = self._tape.value(tensor)
        if value is not None:
            return value
        self._findings.report(
            "A tensor here was computed out of the tracer's sight, so it would keep the example's values.",
            "Compute it with torch operators: not in an extension, with vmap, or by wrapping a tensor anew.",
        )
        return self._constant(tensor, record, memory.writes)

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._tape.bind(tensor, value)

    def detach(self, tensor: Tensor) -> Tensor:
        """`tensor.detach()`, with a Detach node if a gradient would otherwise pass."""
        result, value = tensor.detach(), self.value(tensor)
        if tensor.requires_grad and self._flow.varies(tensor):
            (value,) = self._tape.emit(f"{GRAPHCORE_DOMAIN}::Detach", [value], {})
        self.bind(result, value)
        self.note_view(result, tensor, detached=True)
        return result

    def assign(self, target: Tensor, new: Tensor) -> None:
        """`target.copy_(new)`, for a `new` of the same shape and dtype."""
        whole, record = self.whole(target), self._record(target)
        unseen_by_autograd = whole.requires_grad and (record.detached or not torch.is_grad_enabled())
        positions = None if whole is target else view_positions(target, whole)
        with torch.enable_grad(), self._intercepting:
            updated = new if positions is None else write_part(whole, positions, new)
            if unseen_by_autograd:  # the new values, with the gradient of the old
                updated = updated.detach() + (whole - whole.detach())
        whole_value, target_value = self.value(updated), self.value(new)
        target.copy_(new.clone() if self._flow.memory(new) is self._flow.memory(target) else new)
        self.note_write(whole)
        self.bind(whole, whole_value)
        if whole is not target and (record.detached or not unseen_by_autograd):
            self.bind(target, target_value)
            record.revision = self._record(whole).revision

    def _constant(self, tensor: Tensor, record: _Record, writes: int) -> Value:
        state = (writes, tensor.shape)
        if record.constant is None or record.constant[0] != state:
            record.constant = state, self._tape.constant(tensor)
        self.bind(tensor, record.constant[1])
        return record.constant[1]

    def _read_again(self, view: Tensor, whole: Tensor, record: _Record) -> None:
        if record.detached and view.requires_grad:
            self._findings.report(
                "A value with a gradient is written into part of a detached tensor, which shares its memory.",
                "Write into `tensor.detach().clone()` instead.",
                "gradient",
            )
        positions = view_positions(view, whole)
        with torch.enable_grad(), self._intercepting:
            fresh = _read_part(whole.detach() if record.detached else whole, positions)
        self.bind(view, self.value(fresh))
        record.revision = self._record(whole).revision


def all_positions(whole: Tensor) -> Tensor:
    return torch.arange(whole.numel()).reshape(whole.shape)


def view_positions(view: Tensor, whole: Tensor) -> Tensor:
    """Which element of `whole` each element of `view` shares its memory with; -1 for none."""
    table = torch.full([whole.untyped_storage().nbytes() // whole.element_size()], -1)
    table.as_strided(whole.shape, whole.stride(), whole.storage_offset()).copy_(all_positions(whole))
    return table.as_strided(view.shape, view.stride(), view.storage_offset())


def _read_part(whole: Tensor, positions: Tensor) -> Tensor:
    box = _box(whole, positions)
    part = whole.reshape(-1).index_select(0, positions.reshape(-1)) if box is None else whole[box]
    return part.reshape(positions.shape)


def write_part(whole: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    """`whole` with `values`, which have the shape of `positions`, in their places."""
    if positions.numel() == 0:
        return whole
    box = _box(whole, positions)
    if box is not None:
        return _splice(whole, box, values.reshape([part.stop - part.start for part in box]), 0)
    # A gather is cheaper than a scatter on an IPU, and has a gradient for both operands.
    sources = torch.arange(whole.numel())
    sources[positions.reshape(-1)] = torch.arange(positions.numel()) + whole.numel()
    return torch.cat([whole.reshape(-1), values.reshape(-1)]).index_select(0, sources).reshape(whole.shape)


def _box(whole: Tensor, positions: Tensor) -> tuple[slice, ...] | None:
    """The slices that pick exactly `positions`, in order, if there are any."""
    flat = positions.reshape(-1)
    if flat.numel() == 0:
        return None
    first, last = (np.unravel_index(int(flat[end]), tuple(whole.shape)) for end in (0, -1))
    box = tuple(slice(int(start), int(stop) + 1) for start, stop in zip(first, last))
    return box if torch.equal(all_positions(whole)[box].reshape(-1), flat) else None


def _splice(whole: Tensor, box: tuple[slice, ...], values: Tensor, axis: int) -> Tensor:
    if whole.shape == values.shape:
        return values
    start, stop, size = box[axis].start, box[axis].stop, whole.shape[axis]
    if stop - start == size:
        return _splice(whole, box, values, axis + 1)
    before = [whole.narrow(axis, 0, start)] if start else []
    after = [whole.narrow(axis, stop, size - stop)] if stop < size else []
    middle = _splice(whole.narrow(axis, start, stop - start), box, values, axis + 1)
    return torch.cat([*before, middle, *after], axis)
