"""The YAML job: its keys, its data and its training loop. Importing this loads neither pydantic nor torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipu_kit.lazy import lazy_exports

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
__getattr__ = lazy_exports(__name__, _HOMES)
