"""A stand-in for the SDK's `popart`. Put its parent folder on the path of a new process.

It forwards to the emulator, but allows only the names, keywords and types in the API table, and like PopART
refuses to load after onnx. STRICT_POPART_HARDWARE says what IPUs it shows: `available` (the default), `none` or
`busy`. Importing ipu_kit imports this, so the emulator is loaded only on the first call.
"""

import importlib
import sys

if "onnx" in sys.modules:
    raise ImportError("popart has to be imported before onnx, which is loaded already")

from popart._strict import API, StrictName

__version__ = API["popart_version"]

_CALLABLES = {name for name in (*API["classes"], *API["functions"]) if name.isidentifier()}
_VALUES = {*API["constants"], *API["enums"], *API["exceptions"]}


def __getattr__(name):
    if name in _VALUES:
        return getattr(importlib.import_module("ipu_kit.emulator"), name)
    if name in _CALLABLES and not name.startswith("_"):
        return globals().setdefault(name, StrictName(name))
    raise AttributeError(f"module 'popart' has no attribute {name!r}")
