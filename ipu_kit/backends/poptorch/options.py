"""From a strategy to `poptorch.Options`."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Mapping
from datetime import timedelta
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable

import torch

from ipu_kit import sdk
from ipu_kit.errors import ConfigError, DeviceError, raise_problems, warn
from ipu_kit.host.devices import IPU_VERSIONS, requested_device
from ipu_kit.host.engine_options import engine_options
from ipu_kit.host.launch import Launch, current_launch
from ipu_kit.prepare.poptorch_rules import LOCATIONS, native_value, obstacle, option_problems
from ipu_kit.strategy.rules import config_problems
from ipu_kit.strategy.session_options import session_option_values
from ipu_kit.strategy.step import StepShape

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy


_MOST_IPUS = 64  # in one process
# PopTorch works these out from its own options and from the blocks.
_DERIVED_BY_POPTORCH = (
    "accumulationAndReplicationReductionType",
    "accumulationFactor",
    "enableGradientAccumulation",
    "enablePipelining",
    "enableReplicatedGraphs",
    "replicatedGraphCount",
    "virtualGraphMode",
)
# Below a location's settings: the setter of `TensorLocationSettings`, and the value that means True.
_LOCATION_SETTERS = {
    "location.storage": ("useOnChipStorage", "TensorStorage.OnChip"),
    "location.replicatedTensorSharding": ("useReplicatedTensorSharding", "ReplicatedTensorSharding.On"),
    "location.loadTileSet": ("useIOTilesToLoad", "TileSet.IO"),
    "location.storageTileSet": ("useIOTilesToStore", "TileSet.IO"),
    "minElementsForOffChip": ("minElementsForOffChip", None),
    "minElementsForReplicatedTensorSharding": ("minElementsForReplicatedTensorSharding", None),
}
# Where PopTorch takes what is not among its options.
_ELSEWHERE = {
    "the DataLoader": "micro_batch_size",
    "the model": "scopes auto_split num_ipus enable_fp16",
    "the session": "attach_timeout compile_stall_warning variable_loss_scaling",
    "the optimizer": "loss_scaling max_grad_norm max_weight_norm use_no_bias_optimizer "
    "accum_type accl1_type accl2_type accl3_type",
}


def to_poptorch(strategy: IpuStrategy, training: bool = True) -> Any:
    """Options for the user's own `trainingModel` or `inferenceModel`, whose blocks are stages in their order."""
    launch = current_launch()
    raise_problems(
        [*config_problems(strategy, training=training), *option_problems(strategy, training=training)]
    )
    poptorch, kind = require_poptorch(), requested_device(strategy.device)
    if kind == "emulator":
        raise ConfigError(
            "device is 'emulator', which PopTorch does not have. Use 'ipu_model', or call `build` instead."
        )
    if launch.local_replicas and strategy.replicated_graph_count not in (1, launch.local_replicas):
        raise ConfigError(
            "replicated_graph_count differs from what poprun gives each instance. Leave it out."
        )
    strategy = strategy.copy(replicated_graph_count=launch.local_replicas or strategy.replicated_graph_count)
    _warn_of_what_stays_behind(strategy, training)

    ipus = (strategy.num_ipus or 0) // strategy.replicated_graph_count
    options = make_options(poptorch, strategy, launch, training=training, ipus=ipus)
    set_execution(poptorch, options, strategy, poptorch.AutoStage.AutoIncrement)
    set_device(options, kind, IPU_VERSIONS[strategy.target])
    if strategy.cache_path is not None:
        options.enableExecutableCaching(os.path.expanduser(strategy.cache_path))
    if strategy.random_seed is not None:
        set_seed(options, strategy.random_seed)
    if strategy.compilation_progress_logger is not None:
        relay_progress(options, strategy.compilation_progress_logger)
    return options


def require_poptorch() -> ModuleType:
    found = sdk.find("poptorch")
    if found.module is None:
        raise DeviceError(
            f"PopTorch is needed, but {found.reason}. {found.fix} Its wheel is in the SDK's folder."
        )
    return found.module


def make_options(
    poptorch: ModuleType, strategy: IpuStrategy, launch: Launch, *, training: bool, ipus: int
) -> Any:
    """All but the stages, device, cache, seed and logger. `ipus` counts one replica's, and is 0 if unknown."""
    if launch.launcher == "poprun":
        ipus = importlib.import_module("popdist").getNumIpusPerReplica()
        options = importlib.import_module("popdist.poptorch").Options(ipus_per_replica=ipus)
    else:
        options = poptorch.Options().replicationFactor(strategy.replicated_graph_count)
        options.Distributed.disable()  # Else any MPI launcher's variables would make it wait for peers.
    step = StepShape.of(strategy)
    options.deviceIterations(step.device_iterations(training))
    options.Training.gradientAccumulation(step.accumulation(training))
    options.Training.accumulationAndReplicationReductionType(
        getattr(poptorch.ReductionType, strategy.gradient_reduction.capitalize())
    )
    options.outputMode(poptorch.OutputMode.All)
    options.autoRoundNumIPUs(True)
    options.broadcastBuffers(False)  # Left on, PopTorch refuses a replicated model that updates a buffer.
    if strategy.available_memory_proportion is not None:
        options.setAvailableMemoryProportion(_proportions(strategy.available_memory_proportion, ipus))
    if strategy.patterns:
        options._Popart.setPatterns(dict(strategy.patterns))
    _pass_on(poptorch, options, popart_values(strategy, training))
    return options


def popart_values(strategy: IpuStrategy, training: bool) -> dict[str, Any]:
    """The session options to pass on. Each dict is whole, since setting one replaces all its entries."""
    values = session_option_values(
        strategy, training=training, ipus_per_replica=1, pipelined=strategy.enable_pipelining
    )
    # Left unset, PopTorch turns recomputation on in every pipeline.
    values.setdefault("autoRecomputation", "RecomputationType.NoRecompute")
    values["engineOptions"] = engine_options(values.get("engineOptions", {}), strategy.profile_dir)
    return {
        path: value
        for path, value in values.items()
        if path not in _DERIVED_BY_POPTORCH and not obstacle(path, value)
    }


def set_execution(poptorch: ModuleType, options: Any, strategy: IpuStrategy, *stages: Any) -> None:
    """PopTorch would pipeline by default."""
    kind = poptorch.PipelinedExecution if strategy.enable_pipelining else poptorch.ShardedExecution
    options.setExecutionStrategy(kind(*stages))


def set_device(options: Any, kind: str, ipu_version: str) -> None:
    if kind != "auto":
        options.useIpuModel(kind == "ipu_model")
    if kind == "offline":
        options.useOfflineIpuTarget(int(ipu_version[len("ipu") :]))


def set_seed(options: Any, seed: int) -> None:
    with torch.random.fork_rng(devices=[]):  # `randomSeed` seeds torch as well.
        options.randomSeed(seed)


def _proportions(given: float | list[float], ipus: int) -> dict[str, float]:
    """PopTorch passes over entries for IPUs that are not in use, so one number can go to all that it allows."""
    listed = given if isinstance(given, list) else [given] * (ipus or _MOST_IPUS)
    return {f"IPU{index}": float(value) for index, value in enumerate(listed)}


def _pass_on(poptorch: ModuleType, options: Any, values: Mapping[str, Any]) -> None:
    locations: dict[str, Any] = {}
    for path, value in values.items():
        owner, _, member = path.partition(".")
        if owner in LOCATIONS:
            setter, means_true = _LOCATION_SETTERS[member]
            settings = locations.setdefault(owner, poptorch.TensorLocationSettings())
            getattr(settings, setter)(value if means_true is None else value == means_true)
        elif path == "meanAccumulationAndReplicationReductionStrategy":
            mean = getattr(poptorch.MeanReductionStrategy, value.partition(".")[2])
            options.Training.setMeanAccumulationAndReplicationReductionStrategy(mean)
        elif path == "logDir":
            options.logDir(value)
        else:
            options._Popart.set(path, native_value(path, value))
    for owner, settings in locations.items():
        getattr(options.TensorLocations, LOCATIONS[owner])(settings)


def _warn_of_what_stays_behind(strategy: IpuStrategy, training: bool) -> None:
    defaults = type(strategy)()

    def is_set(name: str) -> bool:
        return getattr(strategy, name) not in (getattr(defaults, name), "auto")

    places = {place: list(filter(is_set, names.split())) for place, names in _ELSEWHERE.items()}
    if not training:
        del places["the optimizer"]
    parts = [f"{', '.join(names)} (in {place})" for place, names in places.items() if names]
    if parts:
        warn(
            f"poptorch.Options cannot hold {'; '.join(parts)}. Apply these yourself, or have `build` do it "
            "with runtime='poptorch'."
        )


class ProgressRelay:
    """PopTorch deep-copies its options, pickles them to save a model, and asks the bar how long it took."""

    def __init__(self, report: Callable[[int, int], Any], stock_bar: type) -> None:
        self.compilation_time: timedelta | None = None
        self._report, self._stock_bar = report, stock_bar
        self._last: int | None = None
        self._started = 0.0

    def __call__(self, progress: int, total: int) -> None:
        if self._last is None or progress < self._last:  # The same options may serve several compiles.
            self._started = time.monotonic()
        self.compilation_time = timedelta(seconds=time.monotonic() - self._started)
        if progress != self._last:
            self._last = progress
            self._report(progress, total)

    def __deepcopy__(self, _: Any) -> ProgressRelay:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return self._stock_bar, ()


def relay_progress(options: Any, report: Callable[[int, int], Any]) -> None:
    options.showCompilationProgressBar(True)
    options._progress_bar = ProgressRelay(report, type(options._progress_bar))
