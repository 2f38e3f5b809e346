"""How the entries of a model's state dict relate to the graph's initializers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np


class Layout(Protocol):
    """Maps one whole array onto initializers. Optimizer state of the same shape follows the same map."""

    @property
    def tensors(self) -> tuple[str, ...]: ...

    def split(self, whole: np.ndarray) -> dict[str, np.ndarray]: ...

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray: ...


@dataclass(frozen=True)
class Whole:
    """One initializer holds the array as it is."""

    tensor: str

    @property
    def tensors(self) -> tuple[str, ...]:
        return (self.tensor,)

    def split(self, whole: np.ndarray) -> dict[str, np.ndarray]:
        return {self.tensor: whole}

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        return parts[self.tensor]


@dataclass(frozen=True)
class Blocks:
    """Each initializer holds one rectangular block. Together they cover the array, and none overlap."""

    shape: tuple[int, ...]
    blocks: Mapping[str, tuple[slice, ...]]

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(self.blocks)

    def split(self, whole: np.ndarray) -> dict[str, np.ndarray]:
        return {tensor: whole[index] for tensor, index in self.blocks.items()}

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        whole = np.empty(self.shape, parts[self.tensors[0]].dtype)
        for tensor, index in self.blocks.items():
            whole[index] = parts[tensor]
        return whole


@dataclass(frozen=True)
class Blend:
    """Each initializer starts as the whole array, which is their weighted sum. The shares add up to 1."""

    shares: Mapping[str, float]

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(self.shares)

    def split(self, whole: np.ndarray) -> dict[str, np.ndarray]:
        return dict.fromkeys(self.shares, whole)

    def join(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        first = parts[self.tensors[0]]
        # As differences, so that equal parts give back exactly what was split.
        return first + sum(share * (parts[tensor] - first) for tensor, share in self.shares.items())


@dataclass(frozen=True)
class StateEntry:
    """One tensor of the model's state dict.

    It lives on the device if its layout's tensors are among the graph's weights. Otherwise the host keeps it:
    the graph does not read it, or, if `baked`, holds it as a constant that cannot change after the build.
    """

    value: np.ndarray | None  # at capture; shared with the model and None on the meta device, like a Weight's
    shape: tuple[int, ...]
    host_dtype: str
    layout: Layout
    is_parameter: bool = True
    aliases: tuple[str, ...] = ()  # its other names, if it is tied
    baked: bool = False
    # What a training micro-batch adds to it. The host counts BatchNorm's `num_batches_tracked` this way.
    increment: int = 0
    persistent: bool = True  # False for a written buffer that torch leaves out of the state dict
