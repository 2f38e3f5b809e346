"""Gets a program compiled by the best route that its device allows, through the cache where there is one."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ipu_kit.backends.executable import Program, cache_key, cache_summary, describe_program
from ipu_kit.backends.popart.compile_child import compile_offline, compile_session
from ipu_kit.backends.popart.compile_watch import compile_in_child, following_emulator, relaying_log
from ipu_kit.backends.popart.dump import dump_root, write_dump
from ipu_kit.errors import warn
from ipu_kit.graph.ir import TensorType
from ipu_kit.host import hardware
from ipu_kit.host.cache import OTHER_POPART_KEY, CacheSlot, CacheStatus
from ipu_kit.host.devices import Device
from ipu_kit.host.faults import translated_errors
from ipu_kit.host.launch import Launch
from ipu_kit.host.progress import CompileProgress
from ipu_kit.prepare.prepared import Prepared


def program_for(
    prepared: Prepared, device: Device, launch: Launch, variables: Mapping[str, TensorType]
) -> Program:
    expected = {name: [str(type_.dtype), list(type_.shape)] for name, type_ in variables.items()}
    return replace(describe_program(prepared, device, launch), variables=expected)


def begin_compile(prepared: Prepared, device: Device, model: Path, program: Program) -> CompileProgress:
    """Write the dump if one is asked for."""
    strategy = prepared.strategy
    dumps = dump_root(strategy.dump_dir)
    if dumps is not None:
        write_dump(dumps, model, program, device.num_ipus)
    return CompileProgress(
        strategy.compilation_progress_logger,
        timeout=strategy.compile_timeout,
        stall_warning=strategy.compile_stall_warning,
    )


class Compiler:
    """After `compile`, `session` and `device_info` are PopART's, unless the device is offline."""

    def __init__(
        self,
        prepared: Prepared,
        device: Device,
        launch: Launch,
        model: Path,
        variables: Mapping[str, TensorType],
    ) -> None:
        self._prepared, self._device, self._launch, self._model = prepared, device, launch, model
        self._program = program_for(prepared, device, launch, variables)
        self._cache: Path | None = None
        self.session: Any = None
        self.device_info: Any = None
        self.cache_status: CacheStatus | None = None

    def compile(self) -> None:
        device = self._device
        progress = begin_compile(self._prepared, device, self._model, self._program)
        root = self._cache_root()
        with progress, ExitStack() as stack:
            if root is None and not self._uses_child and device.kind != "offline":
                self._open(None, progress)
                return
            # With no cache of the user's, the executable still has to get from the child to this process.
            key = cache_key(self._prepared, self._program, device, self._launch)
            if self._program.under_poprun and self._launch.world_size > 1:
                key["instance"] = self._launch.rank  # PopART compiles its first replica's number in.
            slot = CacheSlot(
                root or self._model.with_name("cache"), key, cache_summary(self._prepared, device)
            )
            status = stack.enter_context(slot.claimed(progress.watch))
            if not status.hit and self._compile_without_device(slot.path, progress):
                slot.commit()
            if device.kind != "offline":
                self._open(slot.path, progress)
                if slot.commit() and status.hit:
                    status = replace(status, hit=False, reason=OTHER_POPART_KEY)
            self.cache_status = status if root else None

    def move_to(self, device_info: Any) -> None:
        """Load the executable for other IPUs, since a PopART session is bound to its device."""
        popart = self._device.popart()
        with _released_on_failure(device_info), translated_errors(popart, "Loading the executable"):
            self.session = compile_session(self._program, self._model, popart, device_info, self._cache)
        self.device_info = device_info

    @property
    def _uses_child(self) -> bool:
        """A child could join neither poprun's MPI group nor be handed the emulator's torch functions."""
        has_functions = self._device.emulated and bool(self._prepared.strategy.custom_ops)
        return (
            self._device.kind in ("ipu", "offline") and not self._program.under_poprun and not has_functions
        )

    def _cache_root(self) -> str | None:
        asked = self._prepared.strategy.cache_path
        if hardware.is_hardware_like(self._device):
            # PopART would obey this variable by itself, with its own key, which can run a stale executable.
            return asked or os.environ.get("POPART_CACHE_DIR") or None
        if asked:
            what = (
                "The IPU Model"
                if self._device.kind == "ipu_model"
                else f"A device of {self._device.num_ipus} IPUs"
            )
            warn(f"{what} cannot use a cache, so cache_path has no effect.")
        return None

    def _compile_without_device(self, cache: Path, progress: CompileProgress) -> bool:
        if self._uses_child:
            compile_in_child(self._program, self._model, self._device, cache, progress)
        elif self._device.kind == "offline":
            with self._following(progress):
                compile_offline(self._program, self._model, self._device, cache)
        return self._uses_child or self._device.kind == "offline"

    def _open(self, cache: Path | None, progress: CompileProgress) -> None:
        prepared, popart = self._prepared, self._device.popart()
        with translated_errors(popart, "Attaching"):
            timeout = prepared.strategy.attach_timeout
            self.device_info = hardware.acquire(
                self._device, self._launch, prepared.ipus_per_replica, timeout
            )
        with _released_on_failure(self.device_info), self._following(progress), translated_errors(
            popart, "Compiling"
        ):
            self.session = compile_session(self._program, self._model, popart, self.device_info, cache)
        self._cache = cache

    def _following(self, progress: CompileProgress) -> AbstractContextManager[None]:
        if self._device.emulated:
            return following_emulator(progress)
        if self._uses_child:
            return nullcontext()
        if self._prepared.strategy.compile_timeout is not None:
            warn("compile_timeout has no effect here: no compile for the IPU Model or poprun can be stopped.")
        return relaying_log(self._device.popart())


@contextmanager
def _released_on_failure(device_info: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        device_info.detach()
        raise
