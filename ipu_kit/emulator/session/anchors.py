"""Which micro-batches' values of an anchor reach the host."""

from __future__ import annotations

import numpy as np

from ipu_kit.emulator.data_flow import AnchorReturnType
from ipu_kit.emulator.engine import TensorType
from ipu_kit.emulator.enums import AnchorReturnTypeId


class Anchor:
    """All returns every micro-batch, EveryN every nth, and Final and Sum one value a step, on each replica."""

    def __init__(
        self,
        tensor: TensorType,
        return_type: AnchorReturnType,
        batches: int,
        accumulation: int,
        replicas: int,
    ) -> None:
        kind, micro_batches = return_type.id(), batches * accumulation
        self.type, self._sums = tensor, kind is AnchorReturnTypeId.Sum
        if kind in (AnchorReturnTypeId.All, AnchorReturnTypeId.EveryN):
            self._period = return_type.rp() if kind is AnchorReturnTypeId.EveryN else 1
            leading = [batches // self._period, accumulation, replicas]
        else:
            self._period, leading = micro_batches, [replicas]
        self.host_shape = (*(size for size in leading if size != 1), *tensor.shape)
        self.layout = (micro_batches // self._period, replicas, *tensor.shape)
        self.count = self.layout[0] * replicas

    def record(self, target: np.ndarray, first: int, values: np.ndarray) -> None:
        """Take the values of the micro-batches from `first` on. Both arrays are [micro-batch, replica, ...]."""
        if self._sums:
            total = values.sum(axis=0, dtype=values.dtype)
            target[0] = target[0] + total if first else total
            return
        returned = values[-(first + 1) % self._period :: self._period]
        start = first // self._period
        target[start : start + len(returned)] = returned
