"""Bringing a kernel's results, and their gradients, back to what their types can hold."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from ipu_kit.emulator.engine.half import is_packed, round_to_half, round_to_half_
from ipu_kit.emulator.engine.model import TensorType
from ipu_kit.emulator.engine.randomness import derive_seed
from ipu_kit.emulator.engine.stacking import Run

_UNSIGNED_MASKS = {"uint16": 0xFFFF, "uint32": 0xFFFFFFFF}

Fit = Callable[[Tensor, Sequence[Any], Any], Tensor]
"""Takes a result, the kernel's inputs and a seed or None."""


def with_rounding(run: Run, types: Sequence[TensorType | None], salt: int | None) -> Run:
    """With a salt the rounding is stochastic, and the result takes the seeds after the inputs.

    A result that nothing reads has no type here.
    """
    fits = [_fit_for(each) if each else _unchanged for each in types]
    if all(fit is _unchanged for fit in fits):
        return run
    if len(types) == 1 and salt is None:
        return lambda *inputs: fits[0](run(*inputs), inputs, None)

    def rounded(*inputs: Any) -> Any:
        seeds: Sequence[int | None] = [None] * len(types)
        if salt is not None:
            seeds = [derive_seed(inputs[-1][0] + salt + index) for index in range(len(types))]
            inputs = inputs[:-1]
        if len(types) == 1:
            return fits[0](run(*inputs), inputs, seeds[0])
        return [fit(result, inputs, seed) for fit, result, seed in zip(fits, run(*inputs), seeds)]

    return rounded


def _fit_for(found: TensorType) -> Fit:
    if found.dtype.name in _UNSIGNED_MASKS:
        return lambda result, inputs, seed: result & _UNSIGNED_MASKS[found.dtype.name]
    return _fit_half if found.is_half else _unchanged


def _unchanged(result: Tensor, inputs: Sequence[Any], seed: int | None) -> Tensor:
    return result


def _fit_half(result: Tensor, inputs: Sequence[Any], seed: int | None) -> Tensor:
    """Rounds in place and unseen by autograd, so a backward pass reads the rounded result, as an IPU's does."""
    if not is_packed(result) or _is_borrowed(result, inputs):
        result = result.clone(memory_format=torch.contiguous_format)
    round_to_half_(result.data, seed)
    if result.grad_fn is not None:
        result.grad_fn.register_prehook(
            partial(_round_gradients, result.output_nr, None if seed is None else ~seed)
        )
    return result


def _is_borrowed(result: Tensor, inputs: Sequence[Any]) -> bool:
    address = result.untyped_storage().data_ptr()
    return any(
        type(each) is Tensor and not each.is_mkldnn and each.untyped_storage().data_ptr() == address
        for each in inputs
    )


def _round_gradients(index: int, seed: int | None, gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
    gradient = gradients[index]
    if gradient is not None and not is_packed(gradient):
        return (*gradients[:index], round_to_half(gradient, seed), *gradients[index + 1 :])
    if gradient is not None:
        # Autograd may share a gradient between tensors, but only once it is rounded, so no other's changes.
        round_to_half_(gradient, seed)
    return None
