"""Deploy PyTorch and ONNX models on Graphcore IPUs. Importing this loads neither torch nor onnx."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

# Loads PopART, if it is there, before the caller's next import can bring in onnx.
import ipu_kit.sdk  # noqa: F401
from ipu_kit.errors import (
    CheckpointError,
    ConfigError,
    DeviceError,
    IpuKitError,
    IpuKitWarning,
    MachineFault,
    ModelError,
    Problem,
)

if TYPE_CHECKING:
    from ipu_kit.optim import Optimizer
    from ipu_kit.plan import Plan
    from ipu_kit.runtime.session import Session
    from ipu_kit.strategy import IpuStrategy, NameScopeHelper, ipu_shard_guard, set_ipu_shard

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DeviceError",
    "IpuKitError",
    "IpuKitWarning",
    "IpuStrategy",
    "MachineFault",
    "ModelError",
    "NameScopeHelper",
    "Optimizer",
    "Plan",
    "Problem",
    "Session",
    "ipu_shard_guard",
    "set_ipu_shard",
]

_HOMES = {
    "IpuStrategy": "strategy",
    "NameScopeHelper": "strategy",
    "Optimizer": "optim",
    "Plan": "plan",
    "Session": "runtime.session",
    "ipu_shard_guard": "strategy",
    "set_ipu_shard": "strategy",
}
_PUBLIC_PACKAGES = ("emulator", "parallel", "quant", "testing")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_PACKAGES:
        return importlib.import_module(f"ipu_kit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ipu_kit' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"ipu_kit.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
