"""Puts a stand-in for the Poplar SDK where `import popart` finds it, here and in child processes."""

import importlib
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

STRICT = Path(__file__).parent / "strict_popart"
SCRIPTED = Path(__file__).parent / "scripted_popart"


@contextmanager
def popart_from(folder):
    with patch.object(sys, "path", [str(folder), *sys.path]):
        onnx = sys.modules.pop("onnx", None)
        try:
            popart = importlib.import_module("popart")
        finally:
            if onnx is not None:
                sys.modules["onnx"] = onnx
        try:
            yield popart
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "popart"]:
                del sys.modules[name]
