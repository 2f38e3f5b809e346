"""Finds the Poplar SDK's Python modules.

Real `popart` refuses to load after `onnx`, so importing this module loads it. `ipu_kit/__init__.py` imports
this module first, which puts it ahead of every `import onnx` in the package.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from dataclasses import dataclass
from types import ModuleType

# PyPI has unrelated packages under these names. Only the SDK's own have these attributes.
_MARKS = {
    "popart": ("DeviceManager", "SessionOptions", "TrainingSession"),
    "poptorch": ("Options", "inferenceModel", "trainingModel"),
    "popdist": ("getNumInstances", "getInstanceIndex"),
}
_ENABLE_SDK = "Source the Poplar SDK's `enable` script before starting Python."


@dataclass(frozen=True)
class SdkModule:
    """One of the SDK's modules, or why it cannot be used.

    `status` is "found", "missing", "unrelated", "import_order" or "broken".
    """

    status: str
    module: ModuleType | None = None
    reason: str = ""
    fix: str = ""


_failed_imports: dict[str, SdkModule] = {}


def find(name: str) -> SdkModule:
    """Look for `popart`, `poptorch` or `popdist`."""
    if is_emulated(name):
        return SdkModule("missing", None, f"`{name}` is ipu_kit's emulation here, not the SDK's", _ENABLE_SDK)
    module = sys.modules.get(name)
    if module is None:
        found = importlib.util.find_spec(name)
        if found is None or found.origin is None:  # A mere folder of that name, such as a checkout, has none.
            reason = f"the Poplar SDK's `{name}` module is not installed"
            return SdkModule("missing", None, reason, _ENABLE_SDK)
        if name in _failed_imports:
            return _failed_imports[name]
        after_onnx = "onnx" in sys.modules
        try:
            module = importlib.import_module(name)
        except (
            Exception
        ) as error:  # A native library can fail in any way, and must not stop `import ipu_kit`.
            return _failed_imports.setdefault(name, _diagnose(name, error, after_onnx))
    if not all(hasattr(module, mark) for mark in _MARKS[name]):
        return SdkModule(
            "unrelated",
            reason=f"the installed `{name}` is an unrelated package, not the Poplar SDK's",
            fix=f"Run `pip uninstall {name}`. The real one comes with the SDK and is not on PyPI.",
        )
    if name == "poptorch":
        _spell_flag_as_number("POPTORCH_IPU_MODEL")
    return SdkModule("found", module)


def is_emulated(name: str) -> bool:
    return _shim_folder(name) in sys.path


def emulate(*, always: bool) -> list[str]:
    """Have `import poptorch` and `import popart` give our emulations, here and in child processes.

    Unless `always`, the SDK's own modules are left in place. Returns the names that are emulated.
    """
    names = [
        name for name in ("poptorch", "popart") if always or find(name).status in ("missing", "unrelated")
    ]
    for name in (name for name in names if not is_emulated(name)):
        for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
            del sys.modules[loaded]
        sys.path.insert(0, _shim_folder(name))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
    return names


def _shim_folder(name: str) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "shims", f"for_{name}")


def _spell_flag_as_number(variable: str) -> None:
    """We also take true and false, on which PopTorch's parser crashes."""
    value = os.environ.get(variable)
    if value is not None and not value.isdigit():
        os.environ[variable] = str(int(value.lower() == "true"))


def _diagnose(name: str, error: Exception, after_onnx: bool) -> SdkModule:
    if name == "popart" and after_onnx and "onnx" in str(error).lower():
        return SdkModule(
            "import_order",
            reason="`popart` cannot be loaded, because `onnx` was imported before it",
            fix="Put `import ipu_kit` above every import that brings in onnx.",
        )
    return SdkModule("broken", None, f"`import {name}` failed ({type(error).__name__}: {error})", _ENABLE_SDK)


# Without it, a Pod's RDMA driver hangs when a process forks, as for a data worker. PopART does not set it.
os.environ.setdefault("RDMAV_FORK_SAFE", "1")
find("popart")
