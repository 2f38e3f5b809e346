"""Gets hold of a PopART device, waiting for busy IPUs and taking turns with this process's other sessions."""

from __future__ import annotations

import importlib
import sys
import time
import weakref
from contextlib import suppress
from typing import Any, Callable, Protocol

from ipu_kit.errors import MachineFault
from ipu_kit.host.devices import Device
from ipu_kit.host.launch import Launch
from ipu_kit.host.machine import host_report

_TILES_PER_IPU = 1472  # The IPU Model's default is 4, on which almost nothing fits.
_RETRY_SECONDS = 1.0


class _Holder(Protocol):
    def detach(self) -> None: ...


# The backends that are attached to hardware. Each can step aside and lose nothing.
holders: weakref.WeakSet[_Holder] = weakref.WeakSet()


def is_hardware_like(device: Device) -> bool:
    """The emulator plays hardware, which alone can cache and be distributed, at every size that hardware has."""
    return device.kind != "ipu_model" and device.num_ipus & (device.num_ipus - 1) == 0


def acquire(device: Device, launch: Launch, ipus_per_replica: int, timeout: float) -> Any:
    """An attached DeviceInfo."""
    manager = device.popart().DeviceManager()
    if not is_hardware_like(device):
        options = {
            "numIPUs": device.num_ipus,
            "tilesPerIPU": _TILES_PER_IPU,
            "ipuVersion": device.ipu_version,
        }
        return manager.createIpuModelDevice(options)
    if launch.launcher == "poprun" and device.kind == "ipu":
        step_aside()
        return importlib.import_module("popdist.popart").getDevice(ipus_per_replica)
    # PopART's own on-demand mode picks one device blindly and waits for it, even while others are free.
    return _wait_for(lambda: manager.tryAcquireAvailableDevice(numIpus=device.num_ipus), device, timeout)


def reattach(info: Any, device: Device, launch: Launch, timeout: float) -> Any:
    """`info` if its IPUs are free, else any others. Under poprun an instance has only its own."""
    manager, may_move = device.popart().DeviceManager(), launch.launcher != "poprun"

    def attempt() -> Any:
        if info.attach():
            return info
        return may_move and manager.tryAcquireAvailableDevice(numIpus=device.num_ipus)

    return _wait_for(attempt, device, timeout)


def step_aside() -> bool:
    others = list(holders)
    for holder in others:
        holder.detach()
    return bool(others)


def _wait_for(attempt: Callable[[], Any], device: Device, timeout: float) -> Any:
    deadline, announced = time.monotonic() + timeout, False
    while not (result := attempt()):
        if step_aside():
            continue
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            raise MachineFault(
                f"No {device.num_ipus} IPU(s) were free"
                + (f" within {timeout:g} s" if timeout else "")
                + f". {_supply(device)} `gc-monitor` shows who has them, and attach_timeout sets how long to wait."
                + host_report()
            )
        if not announced:
            print(
                f"Waiting up to {timeout:g} s for {device.num_ipus} free IPU(s).", file=sys.stderr, flush=True
            )
            announced = True
        time.sleep(min(_RETRY_SECONDS, remaining))
    return result


def _supply(device: Device) -> str:
    """PopART tells whether a device is free only by attaching to it."""
    facts, free = [f"IPUs needed: {device.num_ipus}"], device.num_ipus // 2
    with suppress(Exception):  # A failure here must not hide that the IPUs are busy.
        manager = device.popart().DeviceManager()
        while free and not (probe := manager.tryAcquireAvailableDevice(numIpus=free)):
            free //= 2
        if free:
            probe.detach()
        facts.append(f"free as one device: {free}")
        facts.append(f"visible to this host: {len(manager.enumerateDevices(numIpus=1))}")
    return f"{'; '.join(facts)}."
