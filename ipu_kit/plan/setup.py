"""A plan's settings: what it needs to know beside the graph."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ipu_kit.graph.ir import TensorType
from ipu_kit.optim.settings import StateSettings
from ipu_kit.optim.spec import OptimizerSpec
from ipu_kit.plan.hardware import TARGETS, Target
from ipu_kit.strategy import popart_types
from ipu_kit.strategy.session_options import accumulates, session_option_values
from ipu_kit.strategy.step import StepShape

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


@dataclass(frozen=True)
class Location:
    """PopART's TensorLocationSettings for one kind of variable."""

    off_chip_from: float  # elements
    sharded_from: float
    shards: int

    def split(self, tensor: TensorType) -> tuple[int, int]:
        """The bytes that one replica holds on the chip and off it."""
        elements = -(-tensor.size // self.shards) if tensor.size >= self.sharded_from else tensor.size
        held = elements * tensor.dtype.itemsize
        return (0, held) if tensor.size >= self.off_chip_from else (held, 0)


@dataclass(frozen=True)
class Setup:
    strategy: IpuStrategy
    optimizer: OptimizerSpec | None = None
    row_share: float = 1.0  # plan for this share of the micro-batch that was captured

    @property
    def training(self) -> bool:
        return self.optimizer is not None

    @cached_property
    def pipelined(self) -> bool:
        return bool(self.strategy.enable_pipelining)

    @cached_property
    def accumulating(self) -> bool:
        return self.training and accumulates(self.strategy)

    @cached_property
    def target(self) -> Target:
        return TARGETS[self.strategy.target]

    @property
    def micro_batches(self) -> int:
        """How many pass through before the pipeline drains."""
        return StepShape.of(self.strategy).pipeline_length(self.training)

    @cached_property
    def state_settings(self) -> StateSettings:
        settings = StateSettings.from_strategy(self.strategy)
        return settings if self.optimizer is None else settings.merged_with(self.optimizer)

    def option(self, path: str) -> Any:
        """The value that PopART's SessionOptions will have."""
        return self._options[path] if path in self._options else popart_types.default_of(path)

    def location(self, kind: str) -> Location:
        """`kind` is "weight", "accumulator" or "optimizerState"."""

        def setting(name: str) -> Any:
            return self.option(f"{kind}TensorLocationSettings.{name}")

        off_chip = setting("location.storage") == "TensorStorage.OffChip"
        sharded = setting("location.replicatedTensorSharding") == "ReplicatedTensorSharding.On"
        return Location(
            setting("minElementsForOffChip") if off_chip else float("inf"),
            setting("minElementsForReplicatedTensorSharding") if sharded else float("inf"),
            setting("location.shardingDomain.replicaGroupSize") or self.strategy.replicated_graph_count,
        )

    @cached_property
    def _options(self) -> dict[str, Any]:
        return session_option_values(
            self.strategy, training=self.training, ipus_per_replica=1, pipelined=self.pipelined
        )
