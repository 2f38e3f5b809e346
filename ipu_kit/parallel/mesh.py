"""The device mesh: the grid of IPUs that tensors are cut over."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Tuple

import numpy as np

from ipu_kit.parallel.spmd import WHOLE

Device = Tuple[int, ...]  # coordinates in the mesh
DimsMapping = Tuple[int, ...]


@dataclass(frozen=True)
class Mesh:
    """Nothing is held or computed twice: along a dim that it does not use, a tensor is at coordinate 0."""

    shape: tuple[int, ...]
    on_one_ipu: bool = False  # the blocks take turns there, which is serialisation

    def devices(self, dims: Collection[int]) -> list[Device]:
        """The holders of something that differs along `dims`, in IPU order."""
        return list(itertools.product(*(range(n if dim in dims else 1) for dim, n in enumerate(self.shape))))

    def holder(self, device: Device, dims: Collection[int]) -> Device:
        """Where `device` finds its block of a tensor that differs along `dims`."""
        return tuple(index if dim in dims else 0 for dim, index in enumerate(device))

    def ipu_offset(self, device: Device) -> int:
        return 0 if self.on_one_ipu else int(np.ravel_multi_index(device, self.shape))

    def block(self, shape: Sequence[int], mapping: Sequence[int], device: Device) -> tuple[slice, ...]:
        """The part of a tensor that `device` holds. Blocks of an uneven axis differ in size by one."""
        return tuple(
            slice(0, size)
            if dim == WHOLE
            else slice(size * device[dim] // self.shape[dim], size * (device[dim] + 1) // self.shape[dim])
            for size, dim in zip(shape, mapping)
        )


def block_shape(block: Sequence[slice]) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in block)
