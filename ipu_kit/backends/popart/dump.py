"""A dump: what PopART was given for one compile, so that it can be replayed or sent with a bug report."""

from __future__ import annotations

import json
import os
import shutil
import time
import uuid
from dataclasses import asdict
from pathlib import Path

import onnx

from ipu_kit.backends.executable import Program
from ipu_kit.errors import ConfigError
from ipu_kit.files import replacing_files
from ipu_kit.graph.onnx_export import EXTERNAL_FILE


def dump_root(dump_dir: str | None) -> str | None:
    return dump_dir or os.environ.get("IPU_KIT_DUMP_DIR") or None


def write_dump(root: str, model: Path, program: Program, num_ipus: int) -> None:
    """Into a new subfolder of `root`, which appears whole or not at all."""
    mode = "inference" if program.optimizer is None else "training"
    folder = Path(root).expanduser() / f"{time.strftime('%Y%m%d-%H%M%S')}-{mode}-{uuid.uuid4().hex[:8]}"
    described = {**asdict(program), "num_ipus": num_ipus}
    try:
        with replacing_files(folder) as staging:
            _copy_model(model, staging)
            (staging / "program.json").write_text(json.dumps(described, indent=1), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"dump_dir {root} cannot be written: {error.strerror}.") from error


def _copy_model(model: Path, folder: Path) -> None:
    """External data gets a relative location, so that the folder can be moved."""
    if not model.with_name(EXTERNAL_FILE).exists():
        shutil.copyfile(model, folder / "model.onnx")
        return
    shutil.copyfile(model.with_name(EXTERNAL_FILE), folder / EXTERNAL_FILE)
    proto = onnx.load(str(model), load_external_data=False)
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = EXTERNAL_FILE
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
