"""Batch arithmetic: the rows and micro-batches of one step and one weight update."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ipu_kit.strategy.ipu_strategy import IpuStrategy


@dataclass(frozen=True)
class StepShape:
    """What one call takes, in one process."""

    micro_batch_size: int
    accumulation_factor: int = 1
    replicas: int = 1
    batches_per_step: int = 1
    batched: bool = True  # if not, no batching option is set, and shapes are taken as they are

    @classmethod
    def of(cls, strategy: IpuStrategy) -> StepShape:
        """With a micro-batch of one row, if the strategy leaves its size to the example."""
        counts = strategy.accumulation_factor, strategy.replicated_graph_count, strategy.batches_per_step
        batched = strategy.micro_batch_size is not None or max(counts) > 1
        return cls(strategy.micro_batch_size or 1, *counts, batched)

    @property
    def micro_batches_per_update(self) -> int:
        return self.accumulation_factor * self.replicas

    @property
    def micro_batches(self) -> int:
        return self.micro_batches_per_update * self.batches_per_step

    @property
    def rows_per_update(self) -> int:
        return self.micro_batch_size * self.micro_batches_per_update

    @property
    def rows(self) -> int:
        return self.micro_batch_size * self.micro_batches

    def accumulation(self, training: bool) -> int:
        """PopART does not accumulate in inference, where the factor goes into the device iterations."""
        return self.accumulation_factor if training else 1

    def device_iterations(self, training: bool) -> int:
        """PopART's batches per step."""
        return self.batches_per_step * self.accumulation_factor // self.accumulation(training)

    def pipeline_length(self, training: bool) -> int:
        """The micro-batches that pass through a pipeline before it drains."""
        return self.accumulation_factor if training else self.device_iterations(training)

    @staticmethod
    def least_accumulation(stages: int) -> int:
        """A training pipeline holds one micro-batch in each forward and backward stage. The last does both."""
        return 2 * stages - 1

    def __str__(self) -> str:
        return (
            f"{self.rows} (micro_batch_size {self.micro_batch_size} x accumulation_factor {self.accumulation_factor}"
            f" x replicated_graph_count {self.replicas} x batches_per_step {self.batches_per_step})"
        )
