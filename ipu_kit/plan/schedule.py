"""The pipeline schedule. In each cycle every IPU runs all its stages once, and then waits for the slowest IPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """One stage's forward or backward pass over a micro-batch."""

    stage: int
    ipu: int
    seconds: float
    backward: bool
    delay: int  # cycles after the micro-batch entered


@dataclass(frozen=True)
class Span:
    step: Step
    micro_batch: int
    start: float


@dataclass(frozen=True)
class Schedule:
    steps: Sequence[Step]
    micro_batches: int
    pipelined: bool

    @property
    def cycles_to_fill(self) -> int:
        return 1 + max((step.delay for step in self.steps), default=0)

    @property
    def seconds(self) -> float:
        """From the first micro-batch entering to the last one leaving."""
        simulated = min(self.micro_batches, self.cycles_to_fill)
        ramps = max((span.start + span.step.seconds for span in self.spans(simulated)), default=0.0)
        return ramps + (self.micro_batches - simulated) * self._steady_cycle()

    @property
    def busy_share(self) -> float:
        """Of the time of the IPUs in use."""
        work = self.micro_batches * sum(step.seconds for step in self.steps)
        ipus = len({step.ipu for step in self.steps})
        return min(1.0, work / (ipus * self.seconds)) if work else 1 / max(ipus, 1)

    def spans(self, micro_batches: int) -> Iterator[Span]:
        # Without pipelining a micro-batch enters only when the one before has left.
        interval = 1 if self.pipelined else self.cycles_to_fill
        cycles: dict[int, list[tuple[Step, int]]] = defaultdict(list)
        for micro_batch in range(micro_batches):
            for step in self.steps:
                cycles[micro_batch * interval + step.delay].append((step, micro_batch))
        clock = 0.0
        for cycle in sorted(cycles):
            elapsed: dict[int, float] = defaultdict(float)
            for step, micro_batch in cycles[cycle]:
                yield Span(step, micro_batch, clock + elapsed[step.ipu])
                elapsed[step.ipu] += step.seconds
            clock += max(elapsed.values())

    def _steady_cycle(self) -> float:
        if not self.pipelined:
            return max((span.start + span.step.seconds for span in self.spans(1)), default=0.0)
        totals: dict[int, float] = defaultdict(float)
        for step in self.steps:
            totals[step.ipu] += step.seconds
        return max(totals.values(), default=0.0)
