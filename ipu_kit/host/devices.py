"""Decides which device a session gets, and says so when it is not the one asked for."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING

from ipu_kit import sdk
from ipu_kit.errors import ConfigError, DeviceError, MachineFault, Problem, near_matches, raise_problems, warn
from ipu_kit.host.faults import poptorch_errors, translated_errors
from ipu_kit.host.launch import Launch
from ipu_kit.host.machine import PARTITION_VARIABLES, host_report

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

DEVICE_NAMES = ("auto", "ipu", "ipu_model", "emulator", "offline")
IPU_VERSIONS = {"gc200": "ipu2", "bow": "ipu2", "c600": "ipu21"}
EMULATOR = "ipu_kit.emulator"
# In order of precedence. Paddle and PopTorch read these too.
_DEVICE_FLAGS = {
    "POPLAR_IPUMODEL": "ipu_model",
    "POPTORCH_IPU_MODEL": "ipu_model",
    "IPU_COMPILE_ONLY": "offline",
}
_LARGEST_POD = 256


@dataclass(frozen=True)
class Device:
    """What a session really runs on."""

    kind: str  # "ipu", "ipu_model", "offline" or "emulator"
    num_ipus: int  # in this process, over all its replicas
    ipu_version: str
    module: str = "popart"  # or "poptorch", or the emulator
    fallback_reason: str = ""  # why it is not what was asked for

    @property
    def emulated(self) -> bool:
        """True for an offline compile without the SDK, too."""
        return self.module == EMULATOR

    def popart(self) -> ModuleType:
        return importlib.import_module(self.module)

    def __str__(self) -> str:
        return f"{self.kind} ({self.num_ipus} IPU{'s' * (self.num_ipus > 1)})"


def requested_device(option: str) -> str:
    """The `device` option, or what the environment makes of `auto`."""
    if option != "auto":
        return option
    named = os.environ.get("IPU_KIT_DEVICE", "").strip().lower() or "auto"
    if named not in DEVICE_NAMES:
        choices = ", ".join(DEVICE_NAMES)
        raise ConfigError(
            f"IPU_KIT_DEVICE={named!r} is not one of {choices}.{near_matches(named, DEVICE_NAMES)}"
        )
    if named != "auto":
        return named
    switched_on = (name for name in _DEVICE_FLAGS if os.environ.get(name, "").lower() in ("1", "true"))
    return _DEVICE_FLAGS.get(next(switched_on, ""), "auto")


def choose_device(strategy: IpuStrategy, num_ipus: int, launch: Launch) -> Device:
    """Attaches to nothing, and warns of nothing: see `announce`."""
    asked = requested_device(strategy.device)
    device = Device(asked, num_ipus, IPU_VERSIONS[strategy.target], strategy.runtime)
    emulator = replace(device, kind="emulator", module=EMULATOR)
    if asked == "emulator":
        return _checked(emulator, strategy, launch)
    found = sdk.find(strategy.runtime)
    if found.module is None:
        if asked == "ipu" or (asked == "auto" and ipus_are_configured()):
            wish = "device='ipu' needs the Poplar SDK" if asked == "ipu" else "IPUs are configured here"
            raise DeviceError(
                f"{wish}, but {found.reason}. {found.fix} Or set device='emulator'.{host_report()}"
            )
        kind = "offline" if asked == "offline" else "emulator"
        reason = found.reason if found.status == "missing" else f"{found.reason} ({found.fix.rstrip('.')})"
        return _checked(replace(emulator, kind=kind, fallback_reason=reason), strategy, launch)
    if launch.launcher == "poprun" and asked != "ipu_model":
        return _checked(replace(device, kind="ipu" if asked == "auto" else asked), strategy, launch)
    return _checked(_on_sdk(device, emulator, strategy), strategy, launch)


def expects_emulator(strategy: IpuStrategy) -> bool:
    """What `choose_device` will say, as far as that is known without asking the hardware."""
    asked = requested_device(strategy.device)
    needs_sdk = asked == "ipu" or (asked == "auto" and ipus_are_configured())
    return asked == "emulator" or (not needs_sdk and sdk.find(strategy.runtime).module is None)


def device_problems(strategy: IpuStrategy, ipus_used: int, kind: str) -> list[Problem]:
    """The IPU counts that a device of this kind cannot have, on any host."""
    problems, replicas = [], strategy.replicated_graph_count
    # The strategy's own rules list this for device="ipu".
    if kind in ("ipu", "offline") and strategy.device != "ipu" and replicas & (replicas - 1):
        problems.append(_odd_replicas(replicas))
    if kind == "offline" and strategy.runtime == "poptorch" and ipus_used & (ipus_used - 1):
        problems.append(
            Problem(
                "config",
                f"The model is placed on {ipus_used} IPUs. PopTorch rounds that up to a power of two on hardware "
                "but not offline, so this executable could never be used.",
                f"Place it on {1 << ipus_used.bit_length()} IPUs, compile on the hardware, or use runtime='popart'.",
            )
        )
    return problems


def announce(device: Device) -> None:
    if device.fallback_reason:
        names = {
            "emulator": "the emulator",
            "ipu_model": "the IPU Model",
            "offline": "the emulator's compiler",
        }
        message = f"Using {names[device.kind]}, not an IPU: {device.fallback_reason}."
        hint = "" if device.kind == "offline" else f" Set device={device.kind!r} to choose it outright."
        warn(message + hint)


def ipus_are_configured() -> bool:
    return any(os.environ.get(name) for name in PARTITION_VARIABLES)


def visible_hardware(popart: ModuleType, num_ipus: int) -> list:
    """The devices of this size that the host can see, busy or not."""
    with translated_errors(popart, "Looking for IPUs"):
        return list(popart.DeviceManager().enumerateDevices(numIpus=num_ipus))


def _visible_version(device: Device, num_ipus: int) -> str:
    """The architecture of the visible devices of this size; empty if there is none."""
    module = importlib.import_module(device.module)
    if device.module != "poptorch":
        return next((str(found.ipuVersion) for found in visible_hardware(module, num_ipus)), "")
    with poptorch_errors(module, "Looking for IPUs"):
        return f"ipu{module.ipuHardwareVersion()}" if module.ipuHardwareIsAvailable(num_ipus) else ""


def _on_sdk(device: Device, emulator: Device, strategy: IpuStrategy) -> Device:
    reason = ""
    if device.kind != "ipu_model":
        sizes = (2**power for power in range(_LARGEST_POD.bit_length()))
        version = _visible_version(device, device.num_ipus)
        if version:
            kind = "offline" if device.kind == "offline" else "ipu"
            return replace(device, kind=kind, ipu_version=version)
        if device.kind == "offline":
            return device
        largest = max((size for size in sizes if _visible_version(device, size)), default=0)
        if largest:
            _require_power_of_two(strategy)
            raise DeviceError(
                f"The model needs {device.num_ipus} IPUs, and the largest device here has {largest}. "
                f"Use fewer IPUs or replicas, or ask for a larger partition.{host_report()}"
            )
        if ipus_are_configured():
            raise MachineFault(
                f"IPUs are configured here, but none answers, and the model needs {device.num_ipus}. "
                f"Check the partition with `gc-info -l`.{host_report()}"
            )
        if device.kind == "ipu":
            raise DeviceError(
                f"device='ipu', but this host sees no IPU, and the model needs {device.num_ipus}. "
                f"`ipu-kit doctor` looks for the cause.{host_report()}"
            )
        reason = "this host sees no IPU"
    lacking = _lacking_in_ipu_model(strategy)
    if lacking:
        reasons = filter(None, [reason, f"the IPU Model does not support {lacking}"])
        return replace(emulator, fallback_reason=", and ".join(reasons))
    return replace(device, kind="ipu_model", fallback_reason=reason)


def _lacking_in_ipu_model(strategy: IpuStrategy) -> str:
    from ipu_kit.strategy.session_options import session_option_values

    if strategy.replicated_graph_count > 1:
        return "replicas"
    values = session_option_values(strategy, training=True, ipus_per_replica=1, pipelined=False)
    if "TensorStorage.OffChip" in values.values():
        return "off-chip tensors"
    return "stochastic rounding" if strategy.enable_stochastic_rounding else ""


def _checked(device: Device, strategy: IpuStrategy, launch: Launch) -> Device:
    if launch.launcher == "torchrun" and not device.emulated:
        raise ConfigError("torchrun can only start the emulator. Use poprun, or set device='emulator'.")
    if (
        launch.launcher == "poprun"
        and launch.world_size > 1
        and (device.emulated or device.kind == "ipu_model")
    ):
        raise ConfigError("Several poprun instances need IPUs. Use torchrun to start several emulators.")
    if device.kind in ("ipu", "offline"):
        _require_power_of_two(strategy)
    return device


def _require_power_of_two(strategy: IpuStrategy) -> None:
    replicas = strategy.replicated_graph_count
    if replicas & (replicas - 1):
        raise_problems([_odd_replicas(replicas)])


def _odd_replicas(replicas: int) -> Problem:
    below = 2 ** (replicas.bit_length() - 1)
    message = f"replicated_graph_count is {replicas}, but IPUs come in powers of two."
    return Problem("config", message, f"Use {below} or {2 * below}.")
