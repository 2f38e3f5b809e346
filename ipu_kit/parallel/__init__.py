"""Spread a model over several IPUs: sharded tensors and mixtures of experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipu_kit.lazy import lazy_exports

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
    "spmd": "spmd",
}
__getattr__ = lazy_exports(__name__, _HOMES)
