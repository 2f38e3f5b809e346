"""A Lightning strategy for IPUs. It needs the `lightning` extra."""

from ipu_kit.lightning.strategy import Strategy

__all__ = ["Strategy"]
