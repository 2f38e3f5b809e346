"""Looks over the host for what commonly stands between a user and the IPUs."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ipu_kit import sdk
from ipu_kit.errors import IpuKitError
from ipu_kit.host import engine_options
from ipu_kit.host.devices import choose_device, ipus_are_configured
from ipu_kit.host.launch import Launch
from ipu_kit.host.machine import (
    PARTITION_FOLDER,
    PARTITION_VARIABLES,
    installed_version,
    partition_files,
    stack_versions,
)
from ipu_kit.strategy import IpuStrategy

SUPPORTED_SDK = "3.4"
SDK_PYTHON = "3.8"
# The one release of torch that each PopTorch loads with.
POPTORCH_NEEDS = {"3.1": "1.13.0", "3.2": "1.13.1", "3.3": "2.0.1", "3.4": "2.0.1"}


@dataclass(frozen=True)
class Finding:
    topic: str
    status: str  # "ok", "note", "warning" or "error"
    message: str
    fix: str = ""


def diagnose() -> list[Finding]:
    """Attaches to no device and compiles nothing."""
    popart, poptorch = sdk.find("popart"), sdk.find("poptorch")
    return [
        Finding("stack", "ok", f"{stack_versions()}."),
        _module("popart", popart),
        _module("poptorch", poptorch),
        *_versions(popart, poptorch),
        _import_order(popart),
        _partition(),
        *_engine_options(),
        _auto_device(),
    ]


def _version(found: sdk.SdkModule) -> str:
    return str(getattr(found.module, "__version__", "of unknown version"))


def _release(found: sdk.SdkModule) -> str | None:
    match = re.match(r"\d+\.\d+", _version(found))
    return match.group() if match else None


def _module(name: str, found: sdk.SdkModule) -> Finding:
    if found.module is not None:
        return Finding(
            name, "ok", f"{name} {_version(found)}, from {getattr(found.module, '__file__', 'memory')}."
        )
    reason = f"{found.reason[0].upper()}{found.reason[1:]}."
    if found.status != "missing":
        return Finding(name, "error", reason, found.fix)
    if name == "poptorch":
        return Finding(
            name, "note", reason, "Only runtime='poptorch' needs it: install the wheel in the SDK's folder."
        )
    enabled = os.environ.get("POPLAR_SDK_ENABLED")
    if enabled:
        fix = "Source PopART's `enable.sh` too: some installations keep it apart from Poplar's."
        return Finding(
            name, "error", f"Poplar is enabled ({enabled}), but `popart` is not on Python's path.", fix
        )
    return Finding(name, "note", reason, f"The emulator needs no SDK. On an IPU host: {found.fix}")


def _versions(popart: sdk.SdkModule, poptorch: sdk.SdkModule) -> Iterator[Finding]:
    release, poptorch_release = _release(popart), _release(poptorch)
    python = ".".join(platform.python_version_tuple()[:2])
    if "broken" in (popart.status, poptorch.status) and python != SDK_PYTHON:
        fix = f"Make a Python {SDK_PYTHON} environment, and install ipu_kit there."
        yield Finding(
            "versions", "error", f"The SDK is built for Python {SDK_PYTHON}, and this is {python}.", fix
        )
    if release and release != SUPPORTED_SDK:
        message = f"This is SDK {release}, and ipu_kit was written against {SUPPORTED_SDK}."
        yield Finding(
            "versions", "warning", message, f"Enable SDK {SUPPORTED_SDK}, or run `ipu-kit doctor --selftest`."
        )
    if release and poptorch_release and release != poptorch_release:
        fix = f"Install the PopTorch wheel from the folder of SDK {release}."
        yield Finding("versions", "error", f"PopART is {release} but PopTorch is {poptorch_release}.", fix)
    # A PopTorch that refuses to load for this very reason still has its version on record.
    recorded = poptorch_release or ".".join(installed_version("poptorch").split(".")[:2])
    needed, torch = POPTORCH_NEEDS.get(recorded), installed_version("torch").partition("+")[0]
    if needed and needed != torch:
        message = f"PopTorch {recorded} needs torch {needed}, and this is {torch}."
        yield Finding(
            "versions", "error", message, "Install the PopTorch wheel again: it brings the right torch."
        )


def _import_order(popart: sdk.SdkModule) -> Finding:
    if popart.status == "import_order":
        fix = "Something that Python runs at start-up, such as a sitecustomize or .pth file, imports onnx. Remove it."
        return Finding("import order", "error", "onnx was loaded before ipu_kit, which PopART refuses.", fix)
    return Finding("import order", "ok", "Nothing loads onnx early. In scripts, import ipu_kit before onnx.")


def _partition() -> Finding:
    config, host, partition = (os.environ.get(name) for name in PARTITION_VARIABLES)
    if not ipus_are_configured() and (files := partition_files()):
        fix = "Set IPUOF_CONFIG_PATH to the one that you mean." if len(files) > 1 else ""
        return Finding("partition", "warning" if fix else "ok", f"Described by {', '.join(files)}.", fix)
    if not ipus_are_configured():
        fix = "On a Pod, the scheduler or your administrator sets them. PCIe cards need none."
        return Finding(
            "partition",
            "note",
            f"None of {', '.join(PARTITION_VARIABLES)} is set, and {PARTITION_FOLDER} has no file.",
            fix,
        )
    if config and not Path(config).exists():
        return Finding(
            "partition",
            "error",
            f"IPUOF_CONFIG_PATH names {config}, which does not exist.",
            "Correct or unset it.",
        )
    if not config and not (host and partition):
        missing = PARTITION_VARIABLES[2 if host else 1]
        return Finding(
            "partition",
            "warning",
            f"{missing} is not set.",
            "Set it too; `vipu list partitions` has the names.",
        )
    given = (f"{name}={os.environ[name]}" for name in PARTITION_VARIABLES if os.environ.get(name))
    return Finding("partition", "ok", ", ".join(given))


def _engine_options() -> Iterator[Finding]:
    for variable in (engine_options.VARIABLE, engine_options.TARGET_VARIABLE):
        try:
            engine_options.environment_options(variable)
        except IpuKitError as error:
            yield Finding("engine options", "error", str(error), f"Correct or unset {variable}.")


def _auto_device() -> Finding:
    try:
        device = choose_device(IpuStrategy(), 1, Launch())
    except IpuKitError as error:
        return Finding("device", "error", "device='auto' would fail.", str(error))
    because = f", because {device.fallback_reason}" if device.fallback_reason else ""
    return Finding(
        "device", "note" if because else "ok", f"device='auto' would take: {device.kind}{because}."
    )
