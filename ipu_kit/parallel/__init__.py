"""Spread a model over several IPUs: sharded tensors and mixtures of experts."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipu_kit.parallel import spmd
    from ipu_kit.parallel.exchange import global_gather, global_scatter
    from ipu_kit.parallel.experts import MixtureOfExperts, MixtureOutput

__all__ = ["MixtureOfExperts", "MixtureOutput", "global_gather", "global_scatter", "spmd"]

_HOMES = {
    "MixtureOfExperts": "experts",
    "MixtureOutput": "experts",
    "global_gather": "exchange",
    "global_scatter": "exchange",
}


def __getattr__(name: str) -> Any:
    if name == "spmd":
        return importlib.import_module(f"{__name__}.spmd")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
