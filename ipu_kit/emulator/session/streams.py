"""A step's inputs and anchors on the host, as arrays of shape [micro-batch, replica, *tensor]."""

from __future__ import annotations

import numpy as np

from ipu_kit.emulator import log
from ipu_kit.emulator.data_flow import AnchorReturnType
from ipu_kit.emulator.engine import TensorType
from ipu_kit.emulator.enums import AnchorReturnTypeId
from ipu_kit.emulator.exceptions import popart_runtime_error
from ipu_kit.emulator.host_io import IStepIO
from ipu_kit.emulator.session.blueprint import Blueprint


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


class Streams:
    def __init__(self, blueprint: Blueprint) -> None:
        flow, accumulation = blueprint.data_flow, blueprint.options.accumulationFactor
        self._blueprint = blueprint
        self.micro_batches = flow.batchesPerStep() * accumulation
        factors = (flow.batchesPerStep(), accumulation, blueprint.replicas)
        self.anchors = {
            name: Anchor(blueprint.types[name], flow.art(name), *factors) for name in flow.anchors()
        }

    def check_sizes(self, io: IStepIO) -> None:
        blueprint = self._blueprint
        inputs, outputs = io._sizes_to_check()
        for name, size in inputs.items():
            if name not in blueprint.model_inputs:
                raise popart_runtime_error(f"'{name}' is not an input of the model.")
            if name in blueprint.types and name not in blueprint.graph.unused_streams:
                _check_size(name, size, self.micro_batches * self._feeds(name), blueprint.types[name])
            else:
                log.write("devicex", "WARN", f"The input '{name}' is not used.")
        for name, size in outputs.items():
            if name not in self.anchors:
                raise popart_runtime_error(f"'{name}' is not an anchor of this session.")
            _check_size(name, size, self.anchors[name].count, self.anchors[name].type)

    def read(self, io: IStepIO) -> dict[str, np.ndarray]:
        inputs, replicas = {}, self._blueprint.replicas
        for name in self._blueprint.graph.streams:
            tensor, feeds = self._blueprint.types[name], self._feeds(name)
            array = io._read(name, tensor, self.micro_batches * feeds)
            array = array.reshape(self.micro_batches, feeds, *tensor.shape)
            inputs[name] = array if feeds == replicas else array.repeat(replicas, axis=1)
        return inputs

    def buffers(self, io: IStepIO) -> dict[str, np.ndarray]:
        anchors = self.anchors.items()
        return {name: io._buffer(name, each.type, each.count).reshape(each.layout) for name, each in anchors}

    def deliver(self, io: IStepIO, buffers: dict[str, np.ndarray]) -> None:
        for name, anchor in self.anchors.items():
            io._deliver(name, anchor.type, buffers[name])

    def _feeds(self, name: str) -> int:
        return 1 if name in self._blueprint.broadcast else self._blueprint.replicas


def _check_size(name: str, size: int, count: int, tensor: TensorType) -> None:
    if size != count * tensor.size:
        raise popart_runtime_error(
            f"A step streams {count} tensors of shape {list(tensor.shape)} for '{name}', which is "
            f"{count * tensor.size} elements. Its array has {size}."
        )
