"""A session's variables: the copy to upload, the tensors on the device, and the download buffer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping, Sequence

import numpy as np
import torch

from ipu_kit.emulator.engine import TensorType, to_numpy, to_torch
from ipu_kit.emulator.engine.storage_types import borrow
from ipu_kit.emulator.exceptions import NotEmulatedError, popart_exception, popart_runtime_error
from ipu_kit.emulator.tensor_info import host_array

Groups = Sequence[Sequence[int]]


@dataclass(eq=False)
class Variable:
    type: TensorType  # on one replica
    value: np.ndarray  # the copy to upload; replaced, never written to. Several groups add a leading axis.
    groups: Groups  # the replicas that share a value
    role: str = "weight"  # or "state" or "accumulator"
    owner: str = ""  # the weight that a state tensor belongs to
    drifts: bool = False  # each replica changes its own copy
    every_replica_returns: bool = False
    streamed: bool = True
    downloaded: np.ndarray | None = None
    read_only: bool = False  # on the device. All three copies may then be one array, as large models need.
    uploaded: np.ndarray | None = None
    # The tensor that the optimizer works on, if the host sees only slices of it: name, variable and index.
    part_of: tuple[str, Variable, tuple] | None = None

    @property
    def host_shape(self) -> tuple[int, ...]:
        return (len(self.groups), *self.type.shape) if len(self.groups) > 1 else self.type.shape

    @property
    def returning_replicas(self) -> list[int]:
        if self.every_replica_returns:
            return sorted(replica for group in self.groups for replica in group)
        return [group[0] for group in self.groups]

    def of_group(self, group: int) -> np.ndarray:
        return self.value[group, ...] if len(self.groups) > 1 else self.value


class Variables:
    """`memory` has each replica's tensors, and is empty until an upload. Replicas that agree share a tensor.

    Accumulators are zero between steps, so they are never put there.
    """

    def __init__(self, variables: dict[str, Variable], replicas: int, separate_download: bool) -> None:
        self.by_name = variables
        self.memory: list[dict[str, torch.Tensor]] = []
        self._replicas, self._separate_download = replicas, separate_download

    def forget(self) -> None:
        self.memory = []
        for variable in self.by_name.values():
            variable.downloaded = variable.uploaded = None

    def require_uploaded(self) -> None:
        if not self.memory and self.by_name:
            raise NotEmulatedError(
                "These weights are not on the device: call weightsFromHost after prepareDevice, and again after "
                "a detach or another session's turn. Computing with whatever the device then holds"
            )

    def upload(self) -> None:
        fresh = not self.memory
        memory = self.memory or [{} for _ in range(self._replicas)]
        for name, variable in self.by_name.items():
            if variable.role == "accumulator":
                if variable.value.any():
                    raise NotEmulatedError(f"Starting a step with values in '{name}'")
            elif fresh or variable.streamed:
                _upload(name, variable, memory)
        self.memory = memory

    def download(self) -> None:
        self.require_uploaded()
        for name, variable in self.by_name.items():
            if variable.streamed and variable.role != "accumulator":
                variable.downloaded = None  # Never two copies at once.
                if variable.uploaded is None:
                    variable.downloaded = self._fetch(name, variable.returning_replicas)
                else:
                    variable.downloaded = variable.uploaded[None]
                if not self._separate_download and not variable.every_replica_returns:
                    variable.value = variable.downloaded.reshape(variable.host_shape)

    def downloaded_per_group(self, name: str) -> np.ndarray:
        variable = self.by_name[name]
        if variable.downloaded is None:
            return variable.value
        firsts = [group[0] for group in variable.groups] if variable.every_replica_returns else slice(None)
        return variable.downloaded[firsts].reshape(variable.host_shape)

    def read(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Copy bytes out of the download buffer, which holds zeros before the first download."""
        for name in arrays.keys() & self.by_name.keys():
            variable, target = self.by_name[name], host_array(arrays[name]).reshape(-1).view(np.uint8)
            size = len(variable.returning_replicas) * variable.type.size * variable.type.dtype.itemsize
            if target.size != size:
                raise popart_runtime_error(f"'{name}' has {size} bytes, but its array has {target.size}.")
            shared = not self._separate_download and not variable.every_replica_returns
            source = variable.value if shared else variable.downloaded
            target[:] = 0 if source is None else np.ascontiguousarray(source).reshape(-1).view(np.uint8)

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name in arrays.keys() & self.by_name.keys():
            variable, array = self.by_name[name], host_array(arrays[name])
            if array.shape != variable.host_shape or array.itemsize != variable.type.dtype.itemsize:
                raise popart_exception(
                    f"'{name}' is {variable.type.dtype} of shape {variable.host_shape}, but its array is "
                    f"{array.dtype} of shape {array.shape}."
                )
            variable.value = array.view(variable.type.dtype).copy()

    def on_each_replica(self, name: str) -> np.ndarray:
        return self._fetch(name, range(self._replicas))

    def _fetch(self, name: str, replicas: Sequence[int]) -> np.ndarray:
        dtype = self.by_name[name].type.dtype
        return np.stack([to_numpy(self.memory[replica][name], dtype) for replica in replicas])


def _upload(name: str, variable: Variable, memory: list[dict[str, torch.Tensor]]) -> None:
    """Tensors that exist are written in place, as the optimizer holds on to them."""
    if variable.read_only:
        variable.uploaded = variable.value
        with torch.inference_mode(False):
            tensor = borrow(variable.value)
        for tensors in memory:
            tensors[name] = tensor
        return
    if variable.part_of is not None and name not in memory[0]:
        whole_name, whole, window = variable.part_of
        if whole_name not in memory[0]:
            _upload(whole_name, whole, memory)
        for tensors in memory:
            tensors[name] = tensors[whole_name][window]
    for number, group in enumerate(variable.groups):
        for sharers in [[replica] for replica in group] if variable.drifts else [list(group)]:
            tensor = to_torch(variable.of_group(number))
            if name in memory[sharers[0]]:
                memory[sharers[0]][name].copy_(tensor)
            else:
                for replica in sharers:
                    memory[replica][name] = tensor
