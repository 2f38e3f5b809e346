"""The process that compiles: `python -m ipu_kit.backends.popart.compile_child REQUEST.json`.

It leaves the executable in the cache or in a file, and PopART's progress lines on stderr. A failure is written
beside the request, for the parent to raise.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ipu_kit.backends.executable import Program
from ipu_kit.backends.popart.variables import check_variables
from ipu_kit.errors import IpuKitError
from ipu_kit.graph.onnx_export import EXTERNAL_FILE
from ipu_kit.host.devices import Device, visible_hardware
from ipu_kit.host.engine_options import target_options
from ipu_kit.host.faults import translated_errors

FAILURE_FILE = "failure.json"


def compile_session(
    program: Program, model: Path, popart: ModuleType, device_info: Any, cache: Path | None
) -> Any:
    """A PopART session that is compiled, or loaded from `cache`, and has the variables that we expect."""
    weights = model.with_name(EXTERNAL_FILE)
    size = weights.stat().st_size if weights.exists() else None
    try:
        session = program.open(popart, model, device_info, cache)
        session.prepareDevice(False)
    finally:
        # PopART appends the optimizer's state to that file, for the sake of `modelToHost`, which we never call.
        if size is not None:
            os.truncate(weights, size)
    check_variables(session, program)
    return session


def compile_offline(
    program: Program, model: Path, device: Device, cache: Path | None, export: str | None = None
) -> None:
    """`export` is a PopEF file to write, with the weights."""
    popart = device.popart()
    with translated_errors(popart, "Compiling"):
        session = compile_session(program, model, popart, _offline_target(device), cache)
        if export is not None:
            session.saveExecutable(export, savePopartMetadata=True, saveVariables=True)


def _offline_target(device: Device) -> Any:
    """PopART hashes an offline copy of the visible hardware as it hashes the hardware itself."""
    popart = device.popart()
    hardware = visible_hardware(popart, device.num_ipus)
    if hardware:
        return popart.DeviceManager().createOfflineIpuFromDeviceInfo(hardware[0])
    options = {"numIPUs": device.num_ipus, "ipuVersion": device.ipu_version}
    if "gatewayMode" in target_options():  # PopART would turn it off.
        options["gatewayMode"] = target_options()["gatewayMode"]
    return popart.DeviceManager().createOfflineIPUDevice(options)


def _end_with_parent() -> None:
    """The parent holds stdin open. No Python runs here during a compile, so a shell watches for it to close."""
    if os.getpgrp() == os.getpid():
        subprocess.Popen(
            ["sh", "-c", "read _; kill -9 0"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )


def main(request_file: Path) -> int:
    request = json.loads(request_file.read_text(encoding="utf-8"))
    _end_with_parent()
    device = Device(**request["device"])
    device.popart().getLogger("devicex").setLevel("INFO")
    cache = request["cache"] and Path(request["cache"])
    try:
        compile_offline(
            Program(**request["program"]), Path(request["model"]), device, cache, request["export"]
        )
    except IpuKitError as error:
        failure = {"error": type(error).__name__, "message": str(error)}
        request_file.with_name(FAILURE_FILE).write_text(json.dumps(failure), encoding="utf-8")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
