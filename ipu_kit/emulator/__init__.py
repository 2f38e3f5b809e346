"""PopART's Python API, executing on PyTorch: `import ipu_kit.emulator as popart`.

It has PopART's names, keywords, refusals and quirks. What it does not emulate raises NotEmulatedError.
That class, `register_custom_op` and `allocated_bytes` are the only names that PopART lacks.
"""

from __future__ import annotations

from typing import Any

from ipu_kit import spec
from ipu_kit.emulator import bindings, enums, exceptions, functions
from ipu_kit.emulator.builder import Builder
from ipu_kit.emulator.data_flow import AnchorReturnType, DataFlow
from ipu_kit.emulator.devices import DeviceInfo, DeviceManager, syncPatternFromString, syncPatternToString
from ipu_kit.emulator.engine import register_custom_op
from ipu_kit.emulator.exceptions import NotEmulatedError
from ipu_kit.emulator.functions import OperatorIdentifier, getSupportedOperations, packageHash, versionString
from ipu_kit.emulator.host_io import PyStepIO, PyStepIOCallback, PyWeightsIO
from ipu_kit.emulator.log import getLogger
from ipu_kit.emulator.optimizers import SGD, Adam, Adaptive, ConstSGD
from ipu_kit.emulator.patterns import Patterns
from ipu_kit.emulator.session import InferenceSession, TrainingSession, allocated_bytes
from ipu_kit.emulator.settings import SessionOptions
from ipu_kit.emulator.tensor_info import TensorInfo, getTensorInfo
from ipu_kit.emulator.transformer import GraphTransformer

__version__ = versionString()

__all__ = [
    "SGD",
    "Adam",
    "Adaptive",
    "AnchorReturnType",
    "Builder",
    "ConstSGD",
    "DataFlow",
    "DeviceInfo",
    "DeviceManager",
    "GraphTransformer",
    "InferenceSession",
    "NotEmulatedError",
    "OperatorIdentifier",
    "Patterns",
    "PyStepIO",
    "PyStepIOCallback",
    "PyWeightsIO",
    "SessionOptions",
    "TensorInfo",
    "TrainingSession",
    "allocated_bytes",
    "getLogger",
    "getSupportedOperations",
    "getTensorInfo",
    "packageHash",
    "register_custom_op",
    "syncPatternFromString",
    "syncPatternToString",
    "versionString",
]


def _names_from_tables() -> dict[str, Any]:
    """The rest of PopART's names: enums, settings, exceptions, and refusals for what is left."""
    api = spec.popart_api()
    known = {**api["constants"], **enums.ENUMS, **bindings.CLASSES, **functions.RESERVED_NAMES}
    known.update({name: getattr(exceptions, name) for name in api["exceptions"]})
    return {
        name: known[name] if name in known else bindings.not_emulated(name)
        for section in ("constants", "enums", "exceptions", "functions", "classes")
        for name in api[section]
        if name.isidentifier() and not name.startswith("_") and name not in __all__
    }


_FROM_TABLES = _names_from_tables()
globals().update(_FROM_TABLES)
__all__.extend(_FROM_TABLES)


def __getattr__(name: str) -> Any:
    """Also tells type checkers that there are more names than they can see."""
    raise AttributeError(f"PopART has no attribute {name!r}")
