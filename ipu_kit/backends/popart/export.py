"""Exports an executable as PopEF. It is never taken from the cache, whose entries keep their first weights."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from ipu_kit.backends.executable import export_model
from ipu_kit.backends.popart.compile_watch import compile_in_child
from ipu_kit.backends.popart.compiler import begin_compile, program_for
from ipu_kit.errors import DeviceError
from ipu_kit.host.devices import Device
from ipu_kit.host.launch import current_launch
from ipu_kit.prepare.prepared import Prepared


def export_executable(prepared: Prepared, device: Device, path: Path) -> None:
    graph = prepared.graph
    program = program_for(
        prepared, device, current_launch(), {name: graph.types[name] for name in graph.weights}
    )
    with tempfile.TemporaryDirectory(prefix="ipu_kit-") as folder:
        model = Path(folder, "model.onnx")
        model.write_bytes(export_model(prepared, external_data_dir=model.parent).SerializeToString())
        with begin_compile(prepared, device, model, program) as progress:
            compile_in_child(program, model, device, None, progress, export=path.resolve())
    # PopART does not check its writes.
    if not path.is_file() or not path.stat().st_size or not shutil.disk_usage(path.parent).free:
        raise DeviceError("PopART could not write the whole executable. Free some space on that disk.")
