"""PopART's session options in the forms that PopTorch's native parser takes. None of this needs the SDK."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ipu_kit.errors import Problem
from ipu_kit.strategy import popart_types
from ipu_kit.strategy.paddle_aliases import as_paddle_value
from ipu_kit.strategy.session_options import requests

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

USE_POPART = "Leave it out, or use runtime='popart'."
LOCATIONS = {
    "activationTensorLocationSettings": "setActivationLocation",
    "weightTensorLocationSettings": "setWeightLocation",
    "optimizerStateTensorLocationSettings": "setOptimizerLocation",
    "accumulatorTensorLocationSettings": "setAccumulatorLocation",
}
_MOST_IO_TILES = 192
# The beginnings of the paths for which PopTorch 3.4 has no setter (popart_compiler/source/SessionOptions.cpp).
_UNREACHABLE = (
    "_enableRngStateManagement",
    "automaticLossScalingSettings.toTrackTensors",
    "bufferingDepthMap",
    "createImplicitPipeliningFwdOnlyProgram",
    "enableConstantFoldingOfMultipleConsumers",
    "enableEfficientOverlapIOTopoCons",
    "enableVariablesCaching",
    "executionPhaseSettings.accumulatorIOSchedule",
    "executionPhaseSettings.activationIOSchedule",
    "executionPhaseSettings.optimizerStateIOSchedule",
    "executionPhaseSettings.schedule",
    "executionPhaseSettings.weightIOSchedule",
    "experimentalSettings.",
    "replicatedCollectivesSettings.mergeAllGatherCollectives",
    "replicatedCollectivesSettings.mergeReduceScatterCollectives",
    "stashAllTensorsInferencePipeline",
    "tensorLocationSettingsOverride",
    "throwIfLog2ScaleTensorNotInRange",
    "useLoopCandidateCreator",
    "virtualGraphSplitRatios",
    *(f"{location}.location.shardingDomain." for location in LOCATIONS),
)


def native_value(path: str, value: Any) -> Any:
    """The parser picks its setter by the Python type: an enum is an int, and a list holds text."""
    if popart_types.leaves()[path]["type"] in popart_types.TEXT_TYPES:
        return value
    value = as_paddle_value(value)
    return [str(item) for item in value] if isinstance(value, list) else value


def obstacle(path: str, value: Any) -> str:
    """Why PopTorch cannot be given this value, if it cannot."""
    if path.startswith(_UNREACHABLE):
        return f"PopTorch cannot set PopART's {path}"
    if type(value) is int and value < 0:
        return "PopTorch cannot pass a negative number to PopART"
    if path == "numIOTiles" and value > _MOST_IO_TILES:
        return f"PopTorch allows at most {_MOST_IO_TILES} IO tiles"
    return ""


def option_problems(strategy: IpuStrategy, *, training: bool) -> list[Problem]:
    """The options that PopTorch cannot honour, whatever the model."""
    return [Problem("config", message, fix) for message, fix in _faults(strategy, training)]


def _faults(strategy: IpuStrategy, training: bool) -> Iterator[tuple[str, str]]:
    for name, path, value in requests(strategy):
        reason = obstacle(path, value)
        # PopART's default holds without being passed on.
        if reason and value != popart_types.default_of(path):
            yield f"{name} is {value!r}, but {reason}.", USE_POPART
        if path == "enableLoadAndOffloadRNGState" and not value:
            yield f"{name} is off, but PopTorch reads the random state whenever it detaches.", USE_POPART
    if strategy.mesh and max(strategy.mesh) > 1:
        yield "mesh is set, but PopTorch cannot shard a tensor over IPUs.", USE_POPART
    if strategy.custom_ops:
        yield "custom_ops is set, but PopTorch would trace the operator's Python placeholder.", USE_POPART
    if strategy.compile_timeout is not None:
        yield "compile_timeout is set, but a compile by PopTorch cannot be stopped.", USE_POPART
    if strategy.patterns and not training:
        yield (
            "patterns is set, but PopTorch ignores patterns in inference.",
            "Infer with strategy.copy(patterns={}), or use runtime='popart'.",
        )
