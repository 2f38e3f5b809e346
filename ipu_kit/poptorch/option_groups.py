"""The groups of `Options`: `Training`, `Precision`, `Distributed`, `TensorLocations`, `Jit` and `_Popart`."""

from __future__ import annotations

import os
from typing import Any

import torch
from typing_extensions import Self

from ipu_kit.poptorch._logging import logger
from ipu_kit.poptorch._settings import Freezable, OptionsDict
from ipu_kit.poptorch.enums import HalfFloatCastingBehavior, MeanReductionStrategy, ReductionType
from ipu_kit.poptorch.poptorch_core import require, require_type


class _PopartOptions(Freezable):
    """PopART's session options. As in PopTorch, they are checked at the compile."""

    def __init__(self) -> None:
        self.options: dict[str, Any] = {
            "instrumentWithHardwareCycleCounter": False,
            "rearrangeAnchorsOnHost": False,
        }

    def set(self, key: str, value: Any) -> Self:
        self.checkIsFrozen()
        self.options[key] = value
        return self

    def setEngineOptions(self, engine_options: dict[str, str]) -> Self:
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> Self:
        require_type(patterns, dict, "setPatterns")
        require_type(level, int, "level")
        return self.set("patterns_level", level).set("patterns", patterns)

    def __repr__(self) -> str:
        return f"_PopartOptions({self.options})"


class PopartSetters(OptionsDict):
    _popart: _PopartOptions

    def _with_popart(self, key: str, value: Any) -> Self:
        self._popart.set(key, value)
        return self


def _without_effect(name: str) -> None:
    logger.warning("%s has had no effect since PopTorch 3.1. Remove the call.", name)


class _JitOptions(OptionsDict):
    def traceModel(self, trace_model: bool) -> Self:
        if trace_model:
            raise ValueError("PopTorch 3.4 has no torch.jit.trace front end. Remove traceModel(True).")
        _without_effect("traceModel")
        return self


class _PrecisionOptions(PopartSetters):
    def __init__(self, popart_options: _PopartOptions) -> None:
        super().__init__()
        self._popart = popart_options

    def halfFloatCasting(self, half_float_casting: HalfFloatCastingBehavior) -> Self:
        _without_effect("halfFloatCasting")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        if not isinstance(value, bool):
            raise ValueError(f"runningStatisticsAlwaysFloat takes a bool, not {value!r}.")
        _without_effect("runningStatisticsAlwaysFloat")
        return self

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        require_type(enabled, bool, "enableFloatingPointExceptions")
        return self._with_popart("enableFloatingPointChecks", enabled)

    def enableStochasticRounding(self, enabled: bool) -> Self:
        return self._with_popart("enableStochasticRounding", enabled)

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        if dtype not in (torch.float, torch.half):
            raise ValueError(f"Partial sums are torch.float or torch.half, not {dtype!r}.")
        name = "half" if dtype == torch.half else "float"
        self._popart.set("partialsTypeMatMuls", name)
        return self._with_popart("convolutionOptions", {"partialsType": name})


class _TrainingOptions(PopartSetters):
    def __init__(self, popart_options: _PopartOptions) -> None:
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            meanAccumulationAndReplicationReductionStrategy=MeanReductionStrategy.Post,
        )
        self._popart = popart_options

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        return self._with(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(f"Gradients are joined by ReductionType.Mean or .Sum, not {reduction_type!r}.")
        return self._with(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        return self._with(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        return self._with_popart("automaticLossScalingSettings.enabled", enabled)

    def setConvolutionDithering(self, enabled: bool) -> Self:
        return self._with_popart("convolutionOptions", {"enableConvDithering": enabled})


class _DistributedOptions(OptionsDict):
    def __init__(self) -> None:
        super().__init__(num_distributed_processes=1, distributed_process_id=0, ipuof_configs={})
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        return self._with(distributed_process_id=process_id, num_distributed_processes=num_processes)

    def disable(self) -> Self:
        return self._with(distributed_process_id=0, num_distributed_processes=1)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        rank, size = os.environ.get(var_process_id, 0), os.environ.get(var_num_processes, 1)
        return self.configureProcessId(int(rank), int(size))

    @property
    def processId(self) -> int:
        return self.distributed_process_id

    @property
    def numProcesses(self) -> int:
        return self.num_distributed_processes


class TensorLocationSettings(OptionsDict):
    def _number(self, name: str, value: Any, kind: type) -> Self:
        require_type(value, kind, name)
        return self._with(**{name: int(value)})

    def minElementsForOffChip(self, min_elements: int) -> Self:
        return self._number("minElementsForOffChip", min_elements, int)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        return self._number("minElementsForReplicatedTensorSharding", min_elements, int)

    def useOnChipStorage(self, use: bool | None = True) -> Self:
        if use is None:
            self.deleteIfExists("onChip")
            return self
        return self._number("onChip", use, bool)

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        return self._number("useReplicatedTensorSharding", use, bool)

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        return self._number("useIOTilesToLoad", use, bool)

    def useIOTilesToStore(self, use: bool = True) -> Self:
        return self._number("useIOTilesToStore", use, bool)


class _TensorLocationOptions(OptionsDict):
    def _location(self, kind: str, location: TensorLocationSettings) -> Self:
        require_type(location, TensorLocationSettings, f"The {kind} location")
        return self._with(**{f"location_{kind}": location.toDict()})

    def numIOTiles(self, num_tiles: int) -> Self:
        require_type(num_tiles, int, "numIOTiles")
        require(num_tiles in range(32, 193, 2), f"numIOTiles is {num_tiles}. Use 32, 34 and so on up to 192.")
        return self._with(numIOTiles=num_tiles)

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        return self._location("activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        return self._location("weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        return self._location("optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        return self._location("accumulator", location)
