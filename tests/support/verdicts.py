"""The record of what PopART's graph compiler made of our graphs, and the same questions put to the emulator."""

import json
import tarfile
from pathlib import Path
from typing import NamedTuple

import ipu_kit.emulator as popart
from ipu_kit.backends.executable import Program

RECORD = Path(__file__).parent.parent / "data" / "popart-verdicts.tar.xz"


class Case(NamedTuple):
    name: str
    model: bytes
    program: dict
    num_ipus: int
    verdict: dict  # a kind of "refusal"; or the "variables", the weights "updated" and the tensors "stashed"


def recorded_cases():
    with tarfile.open(RECORD) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    return [
        Case(name[: -len(".json")], files[name.replace(".json", ".onnx")], **json.loads(text))
        for name, text in files.items()
        if name.endswith(".json")
    ]


def emulated(case, folder):
    """The emulator's session for a case. It raises where PopART's constructor would."""
    model = folder / "model.onnx"
    model.write_bytes(case.model)
    device = popart.DeviceManager().createOfflineIPUDevice({"numIPUs": case.num_ipus})
    return Program(**case.program).open(popart, model, device, None)
