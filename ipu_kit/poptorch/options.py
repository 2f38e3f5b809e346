"""`Options`: PopTorch's settings, under the keys that it keeps them by, since programs read those too."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from typing_extensions import Self

from ipu_kit.poptorch import enums
from ipu_kit.poptorch.enums import CommGroupType, ConnectionType, OutputMode, SyncPattern
from ipu_kit.poptorch.option_groups import (
    PopartSetters,
    _DistributedOptions,
    _JitOptions,
    _PopartOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
)
from ipu_kit.poptorch.poptorch_core import require, require_type
from ipu_kit.poptorch.stages import ExecutionStrategy, PipelinedExecution

_GROUPS = ("Distributed", "Jit", "Precision", "TensorLocations", "Training", "_Popart")


class ConfigFileError(Exception):
    pass


class _NoProgressBar:
    """The emulator's compile is too short for one."""

    def __call__(self, progress: int, total: int) -> None:
        pass


class Options(PopartSetters):
    def __init__(self) -> None:
        super().__init__(
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            broadcast_buffers=True,
            device_iterations=1,
            log_dir=".",
            max_repeat_logs=4,
            auto_round_num_ipus=False,
            anchored_tensors={},
            output_mode=int(OutputMode.Default),
            output_return_period=1,
            connection_type=int(ConnectionType.Always),
            sync_pattern=int(SyncPattern.Full),
            available_memory_proportion={},
        )
        self._popart = _PopartOptions()
        self._jit, self._distributed = _JitOptions(), _DistributedOptions()
        self._precision, self._training = _PrecisionOptions(self._popart), _TrainingOptions(self._popart)
        self._tensor_locations = _TensorLocationOptions()
        self._execution_strategy: ExecutionStrategy = PipelinedExecution()
        self._progress_bar: Callable[[int, int], Any] = _NoProgressBar()
        self._show_compilation_progress_bar = self._module_namescope_enabled = True
        self._relax_optimizer_checks = False
        self._source_location_excludes: list[str] = []
        if cache := os.environ.get("POPTORCH_CACHE_DIR"):
            self.enableExecutableCaching(cache)
        self.from_json(os.environ.get("POPTORCH_DEFAULT_OPTIONS", "{}"))

    Distributed = property(attrgetter("_distributed"))
    Jit = property(attrgetter("_jit"))
    Precision = property(attrgetter("_precision"))
    TensorLocations = property(attrgetter("_tensor_locations"))
    Training = property(attrgetter("_training"))
    _Popart = property(attrgetter("_popart"))

    def deviceIterations(self, device_iterations: int) -> Self:
        return self._with(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor: int) -> Self:
        return self._with(replication_factor=replication_factor)

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        if input_group_type == CommGroupType.NoGrouping:
            return self._with(input_group_size=1, input_cgt=CommGroupType.Consecutive)
        if input_group_type == CommGroupType.All or self.replication_factor % input_group_size:
            raise ValueError(
                f"Input groups are Consecutive or Orthogonal, and their size divides the {self.replication_factor} "
                f"replicas. Got {input_group_type!r} of {input_group_size}."
            )
        return self._with(input_group_size=input_group_size, input_cgt=input_group_type)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        return self._with(broadcast_buffers=broadcast_buffers)

    def updatableNamedBuffers(self, buffers: list[str]) -> Self:
        return self._with_popart("updatableNamedBuffers", buffers)

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        return self._with(auto_round_num_ipus=auto_round_num_ipus)

    def setExecutionStrategy(self, strategy: ExecutionStrategy) -> Self:
        require_type(strategy, ExecutionStrategy, "setExecutionStrategy")
        self._execution_strategy = strategy
        return self

    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Self:
        for key in available_memory_proportion:
            require(
                key.startswith("IPU"), f"The keys of the proportions are IPU0, IPU1 and so on, not {key!r}."
            )
        by_number = {int(key[len("IPU") :]): share for key, share in available_memory_proportion.items()}
        return self._with(available_memory_proportion=by_number)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        require_type(output_mode, OutputMode, "outputMode")
        has_period = (output_return_period or 0) > 0
        require(
            has_period or output_mode != OutputMode.EveryN, "EveryN needs an output_return_period above 0."
        )
        return self._with(output_mode=int(output_mode), output_return_period=output_return_period or 1)

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int | None = 1,
    ) -> None:
        period = output_return_period if output_mode == OutputMode.EveryN else 1
        self.anchored_tensors[short_name] = [long_name, output_mode is None, output_mode, period]

    def randomSeed(self, random_seed: int) -> Self:
        require_type(random_seed, int, "randomSeed")
        torch.manual_seed(random_seed)
        return self._with(random_seed=random_seed)

    def enableStableNorm(self, enabled: bool) -> Self:
        return self._with_popart("enableStableNorm", enabled)

    def enableSyntheticData(self, enabled: bool) -> Self:
        return self._with_popart("syntheticDataMode", 2 if enabled else 0)  # 2 is RandomNormal

    def enableExecutableCaching(self, path: str | None) -> Self:
        if path is not None:
            self._popart.set("cachePath", path)
        return self._with_popart("enableEngineCaching", path is not None)

    def enableProfiling(self, profile_dir: str | None = None) -> Self:
        report = {"autoReport.all": "true", "autoReport.directory": profile_dir or "."}
        earlier = self._popart.options.get("engineOptions", {})
        return self._with_popart("engineOptions", {**earlier, "debug.allowOutOfMemory": "true", **report})

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        return self._with_popart("instrumentWithHardwareCycleCounter", log_cycle_count)

    def useIpuModel(self, use_model: bool) -> Self:
        return self._with(use_model=use_model)

    def useIpuId(self, ipu_id: int) -> Self:
        require_type(ipu_id, int, "useIpuId")
        return self._with(ipu_id=ipu_id)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        return self.connectionType(ConnectionType.Never)._with(ipu_version=ipu_version)

    def connectionType(self, connection_type: ConnectionType) -> Self:
        require_type(connection_type, ConnectionType, "connectionType")
        return self._with(connection_type=int(connection_type))

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        require_type(sync_pattern, SyncPattern, "syncPattern")
        return self._with(sync_pattern=int(sync_pattern))

    def logDir(self, log_dir: str) -> Self:
        return self._with(log_dir=log_dir)

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        return self._with(max_repeat_logs=2**64 - 1 if max_lines is None else max_lines)

    def modelName(self, name: str) -> Self:
        return self._with(model_name=name)

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        self._show_compilation_progress_bar = show
        return self

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        self._relax_optimizer_checks = relax
        return self

    def disableModuleNamescope(self) -> Self:
        self._module_namescope_enabled = False
        return self

    def sourceLocationExcludes(self, excludes: list[str]) -> Self:
        self._source_location_excludes = excludes
        return self

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        return self.sourceLocationExcludes([*self._source_location_excludes, *excludes])

    def from_json(self, string: str) -> Self:
        """Each key names a method, and its value is the argument or a list of them."""
        for method, value in json.loads(string).items():
            enum, _, member = str(value).partition(".")
            value = getattr(vars(enums).get(enum), "__members__", {}).get(member, value)
            attrgetter(method)(self)(*(value if isinstance(value, list) else [value]))
        return self

    def loadFromFile(self, filepath: str) -> Self:
        """Each line is Python, a call such as `deviceIterations(4)`."""
        from ipu_kit import poptorch

        for number, line in enumerate(map(str.strip, Path(filepath).read_text("utf-8-sig").splitlines()), 1):
            if line and not line.startswith("#"):
                try:
                    exec(f"options.{line}", {"poptorch": poptorch, "options": self})
                except SyntaxError as error:
                    raise ConfigFileError(f"{filepath}:{number}: {error.msg}: {line}") from None
        return self

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def toDict(self) -> dict[str, Any]:
        require(not self.defaultOutputMode(), "Choose an outputMode first.")
        values = {**self._execution_strategy.backendOptions(), **self._popart.options}
        for group in (
            self._values,
            *(g.toDict() for g in (self.Training, self.Distributed, self.TensorLocations)),
        ):
            require(values.keys().isdisjoint(group), f"_Popart.set repeats {values.keys() & group.keys()}.")
            values.update(group)
        if self._show_compilation_progress_bar:
            values["compilation_progress_bar_fn"] = self._progress_bar
        return values

    def _shown(self) -> dict[str, Any]:
        return {**self._values, **{name: getattr(self, name) for name in _GROUPS}}


def micro_batches_given(options: Options) -> int:
    """How many micro-batches a call's inputs hold. The replicas of an input group share theirs."""
    groups = options.replication_factor // options.input_group_size
    return options.device_iterations * options.Training.gradient_accumulation * groups
