"""Deploy PyTorch and ONNX models on Graphcore IPUs. Importing this loads neither torch nor onnx."""

from __future__ import annotations

from typing import TYPE_CHECKING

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
from ipu_kit.lazy import lazy_exports

if TYPE_CHECKING:
    from ipu_kit.capture.module.taps import identity_loss
    from ipu_kit.generation import Generator
    from ipu_kit.optim import Optimizer
    from ipu_kit.plan import Plan
    from ipu_kit.session.session import Session
    from ipu_kit.strategy import IpuStrategy, NameScopeHelper, ipu_shard_guard, set_ipu_shard

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DeviceError",
    "Generator",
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
    "identity_loss",
    "ipu_shard_guard",
    "set_ipu_shard",
]

_HOMES = {
    "Generator": "generation",
    "IpuStrategy": "strategy",
    "NameScopeHelper": "strategy",
    "Optimizer": "optim",
    "Plan": "plan",
    "Session": "session.session",
    "identity_loss": "capture.module.taps",
    "ipu_shard_guard": "strategy",
    "set_ipu_shard": "strategy",
    **{package: package for package in ("emulator", "parallel", "quant", "testing")},
}
__getattr__ = lazy_exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
