"""Drives one `poptorch.PoplarExecutor`: its steps, its variables, and its hold on the device."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ipu_kit.backends.base import is_random
from ipu_kit.backends.poptorch.compiler import Compiler, wait_for_ipus
from ipu_kit.backends.poptorch.optimizer import DeviceOptimizer
from ipu_kit.backends.poptorch.options import require_poptorch
from ipu_kit.backends.poptorch.wrapper import Forward
from ipu_kit.errors import ConfigError, warn
from ipu_kit.host import hardware
from ipu_kit.host.devices import Device
from ipu_kit.host.faults import poptorch_errors
from ipu_kit.host.launch import Launch
from ipu_kit.prepare.prepared import Prepared
from ipu_kit.prepare.request import Request

if TYPE_CHECKING:
    from onnx import ModelProto


class PoptorchBackend:
    def __init__(self, prepared: Prepared, request: Request, device: Device, launch: Launch) -> None:
        self.device = device
        self._prepared, self._launch, self._poptorch = prepared, launch, require_poptorch()
        if prepared.strategy.dump_dir is not None:
            warn("dump_dir stays empty: PopTorch makes its own graph and does not hand it out.")
        self._forward = Forward(self._poptorch, prepared, request)
        self._wrapper = self._forward.wrapper()
        self._first_replica = prepared.step.replicas * launch.rank
        if prepared.graph.training and launch.world_size > 1:
            own = self._wrapper.state_dict() if launch.rank == 0 else {}
            self._wrapper.load_state_dict(launch.all_gather(own)[0])
        self._optimizer = prepared.optimizer and DeviceOptimizer(
            self._poptorch, prepared, self._wrapper.tensors()
        )
        compiler = Compiler(self._poptorch, prepared, device, launch, self._forward)
        self._executor = compiler.compile(self._wrapper, self._optimizer and self._optimizer.native)
        self._first_seed, self.cache_status = compiler.seed, compiler.cache_status
        self._attached = False
        self._parked: dict[str, np.ndarray] = {}  # while detached: optimizer state to upload on attaching

    def onnx_model(self) -> ModelProto:
        raise ConfigError(
            "PopTorch makes its own graph and does not hand it out. Use runtime='popart' for this."
        )

    def run(self, streams: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        self.attach()
        graph, count = self._prepared.graph, self._prepared.step.micro_batches
        inputs = self._forward.inputs([streams[port.tensor] for port in graph.inputs])
        with poptorch_errors(self._poptorch, "The run"):
            outputs = self._executor(*inputs)
        results = {}
        for port, output in zip(graph.outputs, outputs):
            type_, array = graph.types[port.tensor], output.numpy()
            # An output that is a constant comes back once, and any other once for each micro-batch.
            copies = 1 if array.size == count * type_.size else count
            results[port.tensor] = np.tile(array.ravel(), copies).reshape(count, *type_.shape)
        return results

    def read(self, names: Collection[str]) -> dict[str, np.ndarray]:
        weights = self._forward.names
        state = [name for name in names if name not in weights]
        with poptorch_errors(self._poptorch, "Reading the weights"):
            self._executor.copyWeightsToHostIfNeeded()
            tensors = self._wrapper.tensors()
            arrays = {
                name: tensors[weights[name]].detach().numpy().copy() for name in names if name in weights
            }
            if state and self._optimizer:
                arrays.update(self._optimizer.read(state))
        return {name: self._parked[name].copy() if name in self._parked else arrays[name] for name in names}

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        names = self._forward.names
        weights = {names[name]: array for name, array in arrays.items() if name in names}
        self._parked.update({name: np.array(array) for name, array in arrays.items() if name not in names})
        with poptorch_errors(self._poptorch, "Writing the weights"):
            # PopTorch uploads all its host copies, which would roll the others back.
            self._executor.copyWeightsToHostIfNeeded()
            tensors = self._wrapper.tensors()
            for name, array in weights.items():
                tensors[name].detach().copy_(torch.from_numpy(np.array(array)))
            if self._attached:
                if weights:
                    self._executor.copyWeightsToDevice()
                self._upload_parked()

    def _upload_parked(self) -> None:
        if self._parked and self._optimizer:
            self._optimizer.write(self._executor, self._parked)
            self._parked = {}

    def update_optimizer(self) -> None:
        if self._optimizer and self._attached:
            with poptorch_errors(self._poptorch, "Updating the optimizer"):
                self._optimizer.update(self._executor)

    def hidden_state(self) -> dict[str, Any]:
        if not is_random(self._prepared):
            return {"seed": self._first_seed}
        with poptorch_errors(self._poptorch, "Reading the random state"):
            seed, *generator = self._executor.rng_state
        if not generator:  # It has not run yet, and this is the seed that was set.
            return {"seed": seed}
        # Each replica adds its index to the seed that is set, and the first one's is read back.
        state = {"seed": (seed - self._first_replica) % 2**64}
        return (
            {**state, "generator": generator} if self._prepared.strategy.enable_stochastic_rounding else state
        )

    def set_hidden_state(self, state: Mapping[str, Any]) -> None:
        if self._prepared.strategy.loss_scaling == "auto":
            warn("PopTorch cannot restore the automatic loss scale, so it adapts afresh.")
        if "seed" in state and is_random(self._prepared):
            with poptorch_errors(self._poptorch, "Setting the random state"):
                self._executor.rng_state = [state["seed"], *self._fitting_generator(state)]

    def _fitting_generator(self, state: Mapping[str, Any]) -> list[int]:
        """The generator's state has one entry for each tile, so it fits only a device of the same size."""
        if "generator" not in state or not self._prepared.strategy.enable_stochastic_rounding:
            return []
        self.attach()
        self._executor._host_rng_state_is_dirty = (
            True  # Before the first step PopTorch would give just the seed.
        )
        fits = len(state["generator"]) == len(self._executor.rng_state) - 1
        return list(state["generator"]) if fits else []

    def attach(self) -> None:
        if self._attached:
            return
        with poptorch_errors(self._poptorch, "Attaching"):
            if not self._executor.isAttachedToDevice():
                wait_for_ipus(self._prepared, self.device, self._launch)
                self._executor.attachToDevice()
            self._attached = True
            self._upload_parked()
        if self.device.kind == "ipu":
            hardware.holders.add(self)
        self.update_optimizer()

    def detach(self) -> None:
        """PopTorch itself saves the weights, the optimizer's state and the random state, and puts them back."""
        if self._attached and self.device.kind == "ipu":
            with poptorch_errors(self._poptorch, "Detaching"):
                self._executor.detachFromDevice()
            self._attached = False
            hardware.holders.discard(self)

    def close(self) -> None:
        executor, self._executor = self._executor, None
        self._attached, self._parked = False, {}
        hardware.holders.discard(self)
        if executor is not None:
            # It first copies the weights to the host, which after a fault would fail and hide that fault.
            with suppress(self._poptorch.Error):
                executor.destroy()
