"""Waits for free IPUs on PopTorch's behalf: an executor that has once failed to attach never can again."""

from __future__ import annotations

import warnings
from dataclasses import replace

from ipu_kit import sdk
from ipu_kit.errors import IpuKitWarning
from ipu_kit.runtime.devices import Device
from ipu_kit.runtime.faults import translated_errors
from ipu_kit.runtime.launch import Launch
from ipu_kit.runtime.popart import hardware
from ipu_kit.runtime.prepare import Prepared


def wait_for_ipus(prepared: Prepared, device: Device, launch: Launch) -> None:
    """Take the IPUs through PopART, as its runtime does, and give them up again."""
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
        warnings.warn(f"attach_timeout has no effect: {found.reason}.", IpuKitWarning, stacklevel=2)
    hardware.step_aside()
