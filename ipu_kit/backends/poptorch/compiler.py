"""Has PopTorch compile a prepared model, with progress and through our cache."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from ipu_kit import sdk
from ipu_kit.backends.base import first_seed
from ipu_kit.backends.executable import cache_key, cache_summary, describe_program
from ipu_kit.backends.poptorch.options import (
    make_options,
    relay_progress,
    set_device,
    set_execution,
    set_seed,
)
from ipu_kit.backends.poptorch.wrapper import Forward, Wrapper
from ipu_kit.errors import warn
from ipu_kit.host import hardware
from ipu_kit.host.cache import OTHER_POPART_KEY, CacheSlot, CacheStatus
from ipu_kit.host.devices import EMULATOR, Device
from ipu_kit.host.faults import poptorch_errors, translated_errors
from ipu_kit.host.launch import Launch
from ipu_kit.host.progress import TOTAL, CompileProgress
from ipu_kit.prepare.prepared import Prepared

_WATCH_SECONDS = 0.2
_MODEL_VERSION = "POPTORCH_IPU_MODEL_VERSION"


class Compiler:
    def __init__(
        self, poptorch: ModuleType, prepared: Prepared, device: Device, launch: Launch, forward: Forward
    ) -> None:
        self._poptorch, self._prepared, self._forward = poptorch, prepared, forward
        self._device, self._launch = device, launch
        self.seed = first_seed(prepared, launch)
        self.cache_status: CacheStatus | None = None

    def compile(self, wrapper: Wrapper, optimizer: Any) -> Any:
        """The executor. It is attached, unless the device is offline."""
        poptorch, strategy = self._poptorch, self._prepared.strategy
        slot = self._cache_slot()
        progress = CompileProgress(
            strategy.compilation_progress_logger, stall_warning=strategy.compile_stall_warning
        )
        with progress, ExitStack() as stack:
            # Instances load their engines together, which a lock would prevent, so PopTorch has its own.
            if slot is not None and self._launch.world_size == 1:
                self.cache_status = stack.enter_context(slot.claimed(progress.watch))
            wait_for_ipus(self._prepared, self._device, self._launch)
            with poptorch_errors(poptorch, "Compiling"), _watching(progress), _modelling(self._device):
                options = self._options(slot)
                relay_progress(options, lambda done, total: progress.update(done * TOTAL // total))
                if optimizer is None:
                    executor = poptorch.inferenceModel(wrapper, options)
                else:
                    executor = poptorch.trainingModel(wrapper, options, optimizer)
                self._compile(executor)
            if slot is not None and self._launch.rank == 0 and slot.commit() and self.cache_status:
                reason = self.cache_status.reason or OTHER_POPART_KEY
                self.cache_status = replace(self.cache_status, hit=False, reason=reason)
        return executor

    def _compile(self, executor: Any) -> None:
        graph, step = self._prepared.graph, self._prepared.step
        types = [graph.types[port.tensor] for port in graph.inputs]
        shapes = [(step.rows, *type_.shape[1:]) if step.batched else type_.shape for type_ in types]
        inputs = [np.zeros(shape, type_.dtype) for shape, type_ in zip(shapes, types)]
        executor.compile(*self._forward.inputs(inputs))

    def _options(self, slot: CacheSlot | None) -> Any:
        poptorch, prepared, device = self._poptorch, self._prepared, self._device
        graph = prepared.graph
        strategy = prepared.strategy.copy(batches_per_step=prepared.step.batches_per_step)
        has_checkpoints = graph.training and any(node.settings.get("recompute") for node in graph.nodes)
        if has_checkpoints and strategy.auto_recomputation in (None, "NoRecompute"):
            strategy = strategy.copy(auto_recomputation="RecomputeAll")
        options = make_options(
            poptorch, strategy, self._launch, training=graph.training, ipus=prepared.ipus_per_replica
        )
        set_execution(poptorch, options, strategy, *self._forward.script.plan.stages(poptorch))
        set_device(options, device.kind, device.ipu_version)
        set_seed(options, self.seed)
        options.enableExecutableCaching(slot and str(slot.path))
        options.disableModuleNamescope()  # Its names would skip containers, and ours are the scope paths.
        return options

    def _cache_slot(self) -> CacheSlot | None:
        prepared, device, launch = self._prepared, self._device, self._launch
        asked = prepared.strategy.cache_path
        if device.kind == "ipu_model":
            if asked:
                warn("The IPU Model cannot use a cache, so cache_path has no effect.")
            return None
        # Either variable would be obeyed with PopART's own key, which can run a stale executable.
        root = asked or os.environ.get("POPTORCH_CACHE_DIR") or os.environ.get("POPART_CACHE_DIR")
        if not root:
            return None
        program = describe_program(prepared, device, launch)
        key = cache_key(prepared, program, replace(device, module=EMULATOR), launch)
        key["compiler"] = f"PopTorch {self._poptorch.__version__}"
        return CacheSlot(root, key, cache_summary(prepared, device))


@contextmanager
def _modelling(device: Device) -> Iterator[None]:
    """PopTorch learns which IPU to model from this variable alone."""
    is_ours = device.kind == "ipu_model" and _MODEL_VERSION not in os.environ
    if is_ours:
        os.environ[_MODEL_VERSION] = device.ipu_version
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_MODEL_VERSION]


@contextmanager
def _watching(progress: CompileProgress) -> Iterator[None]:
    """PopTorch releases the GIL while it compiles, so a thread can warn of a stall."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_WATCH_SECONDS):
            progress.watch()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def wait_for_ipus(prepared: Prepared, device: Device, launch: Launch) -> None:
    """Take the IPUs through PopART, as its runtime does, and give them up again.

    PopTorch cannot wait for itself: an executor that has once failed to attach never can again.
    """
    if device.kind != "ipu":
        return
    found, timeout = sdk.find("popart"), prepared.strategy.attach_timeout
    if found.module is not None and launch.launcher != "poprun":
        with translated_errors(found.module, "Attaching"):
            hardware.acquire(
                replace(device, module="popart"), launch, prepared.ipus_per_replica, timeout
            ).detach()
        return
    if found.module is None and timeout:
        warn(f"attach_timeout has no effect: {found.reason}.")
    hardware.step_aside()
