"""The backward pass, which torch's autograd runs."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ipu_kit.emulator.engine.half import round_to_half_
from ipu_kit.emulator.engine.model import Graph
from ipu_kit.emulator.engine.randomness import derive_seed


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

    def add(self, sums: dict[str, Tensor], gradients: Sequence[Tensor], seed: int) -> None:
        buffers: set[int] = set()
        for index, ((name, half), gradient) in enumerate(zip(self._halves.items(), gradients)):
            if gradient.is_sparse:
                gradient = gradient.coalesce()
                stored = gradient.values()
            else:
                gradient = stored = _own(gradient, buffers)
            if half:
                round_to_half_(stored, derive_seed(seed, index) if self._stochastic else None)
            if name in sums:
                sums[name].add_(gradient)
            else:
                sums[name] = gradient if gradient is stored else gradient.to_dense()


def _own(gradient: Tensor, buffers: set[int]) -> Tensor:
    """Autograd may hand out one buffer twice, or a strided view of one."""
    gradient = gradient.contiguous()
    address = gradient.untyped_storage().data_ptr()
    if address in buffers:
        return gradient.clone()
    buffers.add(address)
    return gradient
