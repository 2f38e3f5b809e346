"""A stand-in for `popart` whose compiler acts out the script in SCRIPTED_COMPILE, holding the GIL as PopART does.

A script is words separated by spaces: a number is logged as progress, `ack` waits until the file `heard-<last
number>` exists in SCRIPTED_FOLDER, and `hang`, `crash`, `killed`, `oom` and `link` are ways to fail.
"""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

_c_library_with_gil = ctypes.PyDLL(None)


class popart_exception(Exception):
    pass


class OutOfMemoryException(popart_exception):
    pass


class poplar_system_runtime_error(Exception):
    pass


class poplar_application_runtime_error(Exception):
    pass


class DeviceManager(MagicMock):
    def enumerateDevices(self, numIpus):
        return []


class InferenceSession:
    def __init__(self, userOptions, fnModel, **_):
        self._cache, self._model = Path(userOptions.cachePath), fnModel

    def getAllTensorIds(self):
        import onnx

        self._shapes = {tensor.name: tensor.dims for tensor in onnx.load(self._model).graph.initializer}
        return set(self._shapes)

    def getInfo(self, name):
        return MagicMock(data_type_lcase=lambda: "float32", shape=lambda: self._shapes[name])

    def prepareDevice(self, loadEngine):
        folder = Path(os.environ["SCRIPTED_FOLDER"])
        helper = subprocess.Popen(["sleep", "600"])  # Poplar starts compilers of its own.
        (folder / "pids").write_text(f"{os.getpid()} {helper.pid}")
        percent = None
        for word in os.environ["SCRIPTED_COMPILE"].split():
            if word.isdigit():
                percent = word
                print(
                    f"2024-01-01T00:00:00Z popart:devicex 1.1 I: Compilation {word}% complete",
                    file=sys.stderr,
                    flush=True,
                )
            while word == "hang" or (word == "ack" and not (folder / f"heard-{percent}").exists()):
                _c_library_with_gil.usleep(20_000)
            if word in ("crash", "killed"):
                print("last words", file=sys.stderr, flush=True)
                os.kill(os.getpid(), signal.SIGUSR1 if word == "crash" else signal.SIGKILL)
            if word == "oom":
                raise OutOfMemoryException("tile 0 needs 826928 bytes")
            if word == "link":
                raise poplar_system_runtime_error("link 3 is down")
        (self._cache / "1.popef").write_text("executable")


def versionString():
    return "3.4.0"


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock(name=name)
