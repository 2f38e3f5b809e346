"""Custom gradients, for the operators whose backward pass on PopART is not the one that torch would derive."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ipu_kit.emulator.engine.definition import Call
from ipu_kit.emulator.engine.half import round_to_half

Run = Callable[..., Tensor]
Backward = Callable[..., Any]
"""Takes the result's gradient, the result and the inputs. Returns a gradient, or one for each input."""


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, backward: Backward, *inputs: Tensor) -> Tensor:
        result = run(*inputs)
        ctx.backward = backward
        ctx.save_for_backward(result, *inputs)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = ctx.backward(gradients[0], *ctx.saved_tensors)
        found = [found] if isinstance(found, Tensor) else found
        needs = zip(found, ctx.saved_tensors[1:], ctx.needs_input_grad[2:])
        return None, None, *(each.sum_to_size(x.shape) if needed else None for each, x, needed in needs)


def with_backward(call: Call, run: Run, backward: Backward) -> Run:
    """Gradients of inputs that were broadcast are summed."""
    if not (call.training and any(each and each.is_float for each in call.types)):
        return run
    return lambda *inputs: _Custom.apply(run, backward, *inputs)


def stored(call: Call) -> Callable[[Tensor], Tensor]:
    """Rounds an intermediate value to the type of the first input."""
    return round_to_half if call.input().is_half else lambda x: x
