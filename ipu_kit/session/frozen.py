"""Frozen weights in checkpoints: read from the device and stored once, since under LoRA they are nearly all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import cached_property

import torch

from ipu_kit.host.launch import Launch
from ipu_kit.session.checkpoint import FrozenFile, write_frozen
from ipu_kit.session.weights import Weights

# Below this share of the weights, the saving is not worth a checkpoint that cannot stand alone.
_LEAST_SHARE = 0.1


def weights_to_write(
    weights: Weights, launch: Launch, chosen: Callable[[str], bool]
) -> tuple[dict[str, torch.Tensor], Iterable[dict[str, torch.Tensor]]]:
    """Their shapes, and their values a part at a time."""
    parts = weights.parts(chosen)
    # Only the first rank goes on to write, so with others the weights cannot be read as they are written.
    return weights.placeholders(chosen), parts if launch.world_size == 1 else list(parts)


class FrozenWeights:
    def __init__(self, weights: Weights, launch: Launch) -> None:
        self._weights, self._launch = weights, launch
        self._stored: dict[tuple[str, int], FrozenFile] = {}  # by folder, and by the loads before it

    @cached_property
    def names(self) -> set[str]:
        return self._weights.frozen()

    def store(self, directory: str | os.PathLike[str]) -> FrozenFile | None:
        """A collective. None if too little is frozen."""
        if self._weights.share_of(self.names) < _LEAST_SHARE:
            return None
        key = os.path.abspath(directory), self._weights.loads
        if not self._launch.all_gather(key in self._stored and self._stored[key].path.is_file())[0]:
            shapes, parts = weights_to_write(self._weights, self._launch, self.names.__contains__)
            written: list[FrozenFile] = []
            self._launch.on_first_rank(lambda: written.append(write_frozen(key[0], shapes, parts)))
            (self._stored[key],) = self._launch.all_gather(written)[0]
        return self._stored[key]
