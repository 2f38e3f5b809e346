"""The strategy that the `ipu_strategy` fixture gives."""

from __future__ import annotations

from typing import Any

from ipu_kit.strategy import IpuStrategy


class FixtureStrategy(IpuStrategy):
    """It is also a factory, as fixtures often are: `ipu_strategy(micro_batch_size=4)` is a changed copy."""

    def __call__(self, **options: Any) -> IpuStrategy:
        return self.copy(**options)
