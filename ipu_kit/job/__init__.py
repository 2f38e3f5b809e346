"""The YAML job: its keys, its data and its training loop. Importing this loads neither pydantic nor torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipu_kit.job.inference import infer
    from ipu_kit.job.loading import load_job
    from ipu_kit.job.schema import Job
    from ipu_kit.job.signals import Stopped
    from ipu_kit.job.training import train

__all__ = ["Job", "Stopped", "infer", "load_job", "train"]

_HOMES = {
    "Job": "schema",
    "Stopped": "signals",
    "infer": "inference",
    "load_job": "loading",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ipu_kit.job' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ipu_kit.job.{_HOMES[name]}"), name)
