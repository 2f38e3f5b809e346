"""The backward pass, which torch's autograd runs."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_kit.emulator.engine.half import round_to_half_
from ipu_kit.emulator.engine.model import Graph
from ipu_kit.emulator.engine.randomness import derive_seed

# Below this sum, a micro-batch's own gradient could overflow only if the others cancelled seven eighths of it.
_SAFE_SUM = 2.0**13
_ROUNDS_TO_ZERO = 2.0**-25


def gradients_of(loss: Tensor, sources: Sequence[Tensor], loss_scale: float) -> list[Tensor]:
    found: Sequence[Tensor | None] = [None] * len(sources)
    if sources and loss.requires_grad:
        found = torch.autograd.grad(loss, sources, torch.full_like(loss, loss_scale), allow_unused=True)
    return [torch.zeros_like(source) if each is None else each for each, source in zip(found, sources)]


class WeightGradients:
    """Rounds the gradients of a graph's trained variables, and sums them."""

    def __init__(self, graph: Graph) -> None:
        self._halves = {name: graph.types[name].is_half for name in graph.trained}
        self._stochastic = graph.options.stochastic_rounding
        self._meets_half = any(graph.types[name].is_half for name in graph.differentiated)

    def may_hide_overflow(self, gradients: Sequence[Tensor]) -> bool:
        """Whether float16 might have overflowed, or not, had these sums been taken micro-batch by micro-batch."""
        stored = (each._values() if each.is_sparse else each for each in gradients if self._meets_half)
        ends = (torch.aminmax(_in_memory_order(each)) for each in stored if each.numel())
        return not all(float(low) > -_SAFE_SUM and float(high) < _SAFE_SUM for low, high in ends)

    def add(self, sums: dict[str, Tensor], gradients: Sequence[Tensor], seed: int, count: int) -> None:
        """Each gradient is a sum over `count` micro-batches. Of several, it only loses what would underflow."""
        buffers: set[int] = set()
        for index, ((name, half), gradient) in enumerate(zip(self._halves.items(), gradients)):
            if gradient.is_sparse:
                gradient = gradient.coalesce()
                stored = gradient.values()
            else:
                gradient = stored = _own(gradient, buffers)
            if half and count == 1:
                round_to_half_(stored, derive_seed(seed, index) if self._stochastic else None)
            elif half and not self._stochastic:
                torch.hardshrink(stored, count * _ROUNDS_TO_ZERO, out=stored)
            if name in sums:
                sums[name].add_(gradient)
            else:
                sums[name] = gradient if gradient is stored else _dense(gradient)


def _dense(sparse: Tensor) -> Tensor:
    """NumPy takes zeroed pages from the system, whereas torch would write every zero of a large table."""
    return torch.from_numpy(np.zeros(sparse.shape, sparse.values().numpy().dtype)).add_(sparse)


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.t() if tensor.dim() == 2 and not tensor.is_contiguous() else tensor


def _own(gradient: Tensor, buffers: set[int]) -> Tensor:
    """Autograd may hand out one buffer twice, or a strided view of one."""
    gradient = gradient.contiguous()
    address = gradient.untyped_storage().data_ptr()
    if address in buffers:
        return gradient.clone()
    buffers.add(address)
    return gradient
