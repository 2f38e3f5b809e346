"""Guards: where Python takes a value from a tensor, the example's is compiled in and the graph checks it.

A shape that depends on values is compiled in the same way. Only the shape is checked, so a mask may move.
"""

from __future__ import annotations

import dis
import operator
import reprlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.dataflow import Dataflow
from ipu_kit.capture.findings import Findings
from ipu_kit.capture.rewrites.ordering import nonzero_static
from ipu_kit.capture.sites import model_frames
from ipu_kit.capture.tensors import map_tensors, to_array
from ipu_kit.capture.trace.bindings import Bindings
from ipu_kit.capture.trace.call import Call
from ipu_kit.capture.trace.tape import Value
from ipu_kit.errors import Problem

_OFFER = "If it comes out the same for all your data, set value_guards=True, which checks that in every run."
_FIX = "Build another session with such data as its example, or keep the value in tensors with torch.where or a mask."
_FLOAT_TOLERANCE = 1e-5  # relative; the device rounds differently from the host

# What Python learns from each read, as a tensor. From any other it learns its first argument.
_OUTCOMES: dict[str, Callable[..., Tensor]] = {
    "__bool__": lambda x: x.bool(),
    "is_nonzero": lambda input: input.bool(),
    "__int__": lambda x: x.long(),
    "__contains__": lambda x, element: (x == element).any(),
    "equal": lambda input, other: (
        (input == other).all() if input.shape == other.shape else torch.tensor(False)
    ),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
_COMPARISONS = dict(
    zip(dis.cmp_op, (getattr(operator, name) for name in ["lt", "le", "eq", "ne", "gt", "ge"]))
)


@dataclass
class Guard:
    problem: Problem  # what a run is told if it goes another way
    differences: Tensor  # how many of the values that this line reads are not the example's


class Guards:
    """Its methods expect the dataflow's log paused and `intercepting` off."""

    def __init__(
        self,
        bindings: Bindings,
        flow: Dataflow,
        findings: Findings,
        intercepting: AbstractContextManager[Any],
        enabled: bool,
    ) -> None:
        self._bindings = bindings
        self._flow = flow
        self._findings = findings
        self._intercepting = intercepting
        self._enabled = enabled
        self._by_place: dict[Any, Guard] = {}
        self._pinned: set[Value] = set()

    def values(self) -> list[tuple[Problem, Value]]:
        return [(guard.problem, self._bindings.value(guard.differences)) for guard in self._by_place.values()]

    def accept(self, tensors: Sequence[Tensor]) -> bool:
        return self._enabled and self._could_hold(tensors)

    def fix(self, tensors: Sequence[Tensor], other_ways: str) -> str:
        """For a problem with `tensors`, which offers guards if they would help."""
        return f"{other_ways} {_OFFER}" if self._could_hold(tensors) else other_ways

    def _could_hold(self, tensors: Sequence[Tensor]) -> bool:
        """Not for a mere random draw, which goes another way by design."""
        return any(memory.varying and not memory.drawn for memory in map(self._flow.memory, tensors))

    def keep_read(self, call: Call, what: str) -> None:
        with self._intercepting:
            args, kwargs = map_tensors(Tensor.detach, (call.args, call.kwargs))
            outcome = _OUTCOMES[call.name](*args, **kwargs) if call.name in _OUTCOMES else args[0]
        if call.name == "item" and (comparison := _comparison_after_item()):
            compare, bound = comparison
            with self._intercepting:
                answer = compare(outcome, bound)
            if answer.item() == compare(outcome.item(), bound):  # Python compares in float64
                outcome, what = answer, f"The comparison of {what}"
        self.pin(outcome, what)

    def pin(self, tensor: Tensor, what: str) -> None:
        """Check that `tensor` has the values that it has now. `what` is what took them."""
        if not self._flow.varies(tensor) or not tensor.numel():
            return
        value = self._bindings.value(tensor)
        if value in self._pinned:
            return
        self._pinned.add(value)
        expected = torch.from_numpy(to_array(tensor).copy())
        found = reprlib.repr(expected.tolist())
        problem = self._findings.problem(
            f"{what} gave {found} for the example, and that is compiled in.", _FIX
        )
        guard = self._by_place.get(place := self._findings.place())
        with self._intercepting:
            if tensor.is_floating_point():
                same = torch.isclose(tensor.detach().to(expected.dtype), expected, _FLOAT_TOLERANCE, 0, True)
            else:
                same = tensor == expected
            differences = (~same).sum(dtype=torch.int32)
            if guard:
                guard.differences = guard.differences + differences
            else:
                self._by_place[place] = Guard(problem, differences)

    def decides_shape(self, call: Call) -> bool:
        return call.name in _FIXED_SHAPE

    def with_fixed_shape(self, call: Call, result: Any) -> Any:
        """An ATen operator whose result's shape depends on values, spelt for the shape that it has now."""
        if call.name not in _FIXED_SHAPE:
            return NotImplemented
        with self._intercepting:
            size, replacement = _FIXED_SHAPE[call.name](result, *call.args, **call.kwargs)
        self.pin(size, f"What decides the shape that {call.name.strip('_2')}() makes")
        return replacement


def _comparison_after_item() -> tuple[Callable[..., Tensor], float] | None:
    """In `x.item() > 10` the number goes nowhere else, so only the answer has to stay the same."""
    frame = next(model_frames(), None)
    if frame is None:
        return None
    code = [each for each in dis.get_instructions(frame.f_code) if each.opname != "PRECALL"]
    for load, call, bound, test in zip(code, code[1:], code[2:], code[3:]):
        if (
            load.offset < frame.f_lasti < bound.offset
            and (load.opname, load.argval) in (("LOAD_METHOD", "item"), ("LOAD_ATTR", "item"))
            and (call.opname, call.arg) in (("CALL_METHOD", 0), ("CALL", 0))
            and bound.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
            and isinstance(bound.argval, (int, float))
            and test.opname == "COMPARE_OP"
        ):
            return _COMPARISONS[test.argval], bound.argval
    return None


def _nonzero(result: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
    return (input.detach() != 0).sum(), nonzero_static(input, len(result), fill_value=0)


def _masked_select(result: Tensor, input: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    input, mask = (tensor.reshape(-1) for tensor in torch.broadcast_tensors(input, mask))
    count, positions = _nonzero(torch.zeros(len(result), 1, dtype=torch.int64), mask)
    return count, input.index_select(0, positions.reshape(-1))


def _repeats(result: Tensor, repeats: Tensor, output_size: int | None = None) -> tuple[Tensor, Tensor]:
    return repeats.sum(), torch.searchsorted(repeats.cumsum(0)[:-1], torch.arange(len(result)), right=True)


def _bincount(
    result: Tensor, input: Tensor, weights: Any = None, minlength: int = 0
) -> tuple[Tensor, Tensor]:
    hits = input.unsqueeze(1) == torch.arange(len(result))
    terms = hits if weights is None else torch.where(hits, weights.unsqueeze(1), 0)
    return (input.max() + 1).clamp(min=minlength), terms.sum(0)


def _as_constants(
    results: Sequence[Tensor], input: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, list[Tensor]]:
    with torch._C.DisableTorchFunction():
        return input, [torch.from_numpy(to_array(tensor).copy()) for tensor in results]


# Each gives the tensor that decides the shape, and the result.
_FIXED_SHAPE: dict[str, Callable[..., tuple[Tensor, Any]]] = {
    "nonzero": _nonzero,
    "masked_select": _masked_select,
    "repeat_interleave": _repeats,
    "bincount": _bincount,
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), _as_constants),
}
