"""Batch arithmetic: the rows and micro-batches of one step and one weight update."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class StepShape:
    """How many rows one call takes."""

    micro_batch_size: int
    accumulation_factor: int = 1
    replicas: int = 1
    batches_per_step: int = 1
    batched: bool = True  # if not, no batching option is set, and shapes are taken as they are

    @property
    def micro_batches(self) -> int:
        return self.accumulation_factor * self.replicas * self.batches_per_step

    @property
    def rows(self) -> int:
        return self.micro_batch_size * self.micro_batches

    def __str__(self) -> str:
        return (
            f"{self.rows} (micro_batch_size {self.micro_batch_size} x accumulation_factor {self.accumulation_factor}"
            f" x replicated_graph_count {self.replicas} x batches_per_step {self.batches_per_step})"
        )
