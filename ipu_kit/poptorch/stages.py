"""Execution strategies: which stage and IPU each block of a model gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from typing_extensions import Self

from ipu_kit.poptorch.enums import AutoStage, Liveness
from ipu_kit.poptorch.poptorch_core import require, require_type


class Stage:
    def __init__(self, *block_ids: str) -> None:
        for block in block_ids:
            require_type(block, str, "Stage")
        self._blocks = block_ids
        self._ipu: int | None = None

    @property
    def blocks(self) -> Sequence[str]:
        return self._blocks

    def ipu(self, ipu: int) -> Self:
        require_type(ipu, int, "Stage.ipu")
        self._ipu = ipu
        return self


class Phase:
    def __init__(self, *arg: Any) -> None:
        self.stages = list(arg) if all(isinstance(each, Stage) for each in arg) else [Stage(*arg)]

    def stage(self, idx: int) -> Stage:
        return self.stages[idx]

    def ipus(self, *ipus: int) -> None:
        require(len(ipus) == len(self.stages), f"{len(self.stages)} stages cannot take {len(ipus)} IPUs.")
        for stage, ipu in zip(self.stages, ipus):
            stage.ipu(ipu)


class ExecutionStrategy:
    _MODE: int

    def __init__(self, stages: Sequence[Stage], auto_stage: AutoStage = AutoStage.SameAsIpu) -> None:
        self._stages, self._auto_stage = stages, auto_stage
        self._numbers: dict[str, int] = {}
        for number, stage in enumerate(stages):
            for block in stage.blocks:
                require(block not in self._numbers, f"The block {block!r} is listed twice.")
                self._numbers[block] = number

    def stage(self, block_id: str) -> Stage:
        require(
            block_id in self._numbers, f"No stage lists the block {block_id!r}, only {list(self._numbers)}."
        )
        return self._stages[self._numbers[block_id]]

    def backendOptions(self) -> dict[str, Any]:
        return {"execution_mode": self._MODE}

    def _place(self, block_id: str, ipu: int | None, seen: dict[str, int]) -> tuple[int, int]:
        """The block's stage and IPU. `seen` has the stages of the trace's earlier blocks."""
        if self._numbers:
            chosen = self.stage(block_id)._ipu
            ipu, stage = ipu if chosen is None else chosen, self._numbers[block_id]
        elif block_id in seen or self._auto_stage == AutoStage.AutoIncrement:
            stage = seen.setdefault(block_id, len(seen) + 1)
        else:
            require(ipu is not None, f"The block {block_id!r} needs an ipu_id, which is also its stage.")
            stage = seen[block_id] = ipu or 0
        return stage, stage if ipu is None else ipu


class PipelinedExecution(ExecutionStrategy):
    _MODE = 0

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], AutoStage):
            super().__init__([], args[0])
        else:
            listed = ([arg] if isinstance(arg, str) else arg for arg in args)
            super().__init__([arg if isinstance(arg, Stage) else Stage(*arg) for arg in listed])


class ShardedExecution(PipelinedExecution):
    _MODE = 1


class PhasedExecution(ExecutionStrategy):
    """It can be described, but a compile with it is not emulated."""

    _MODE = 2

    def __init__(self, *phases: Any) -> None:
        require(phases, "List the phases.")
        listed = (each if isinstance(each, (list, Phase)) else [each] for each in phases)
        self._phases = [each if isinstance(each, Phase) else Phase(*each) for each in listed]
        super().__init__([stage for phase in self._phases for stage in phase.stages])

    def phase(self, phase: int) -> Phase:
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        return self


class ParallelPhasedExecution(PhasedExecution):
    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        return self


class SerialPhasedExecution(PhasedExecution):
    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        return self
