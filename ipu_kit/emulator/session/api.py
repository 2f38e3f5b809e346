"""InferenceSession and TrainingSession: PopART's calls, and the order that it wants them in."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from ipu_kit.emulator import log
from ipu_kit.emulator.bindings import bound, convert
from ipu_kit.emulator.data_flow import DataFlow
from ipu_kit.emulator.devices import DeviceInfo, is_ipu_target
from ipu_kit.emulator.engine import compile_graph, isolated
from ipu_kit.emulator.enums import DeviceConnectionType, DeviceType, SyntheticDataMode
from ipu_kit.emulator.exceptions import (
    NotEmulatedError,
    popart_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
)
from ipu_kit.emulator.host_io import IStepIO, IWeightsIO
from ipu_kit.emulator.optimizers import Optimizer
from ipu_kit.emulator.patterns import Patterns
from ipu_kit.emulator.session import distributed, executable, saved_models
from ipu_kit.emulator.session.blueprint import Blueprint
from ipu_kit.emulator.session.steps import StepRunner
from ipu_kit.emulator.session.streams import Streams
from ipu_kit.emulator.settings import SessionOptions
from ipu_kit.emulator.tensor_info import InputShapeInfo, TensorInfo

_FIRST_PERCENT = 3


def _instance(value: Any, cls: type) -> Any:
    if not isinstance(value, cls):
        raise TypeError(f"expected {cls.__name__}, got {value!r:.80}")
    return value


class Session:
    def __init__(
        self,
        model: str | bytes,
        data_flow: DataFlow,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        patterns: Patterns | None,
        options: SessionOptions | None,
        loss: str | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        if device is None:
            raise popart_exception("A session needs a device.")
        self._device: DeviceInfo = _instance(device, DeviceInfo)
        self._blueprint = Blueprint(
            model,
            convert(data_flow, "DataFlow"),
            device,
            _instance(shapes or InputShapeInfo(), InputShapeInfo),
            _instance(patterns or Patterns(), Patterns),
            convert(options or SessionOptions(), "SessionOptions"),
            loss,
            optimizer,
        )
        self._cache_entry = executable.cache_entry(self._blueprint)
        # After a cache hit PopART skips its own passes, so there is nothing to ask until the entry is loaded.
        self._awaits_cache = self._cache_entry is not None and self._cache_entry.is_file()
        # With synthetic data nothing passes between the host and the device, so there is nothing to compute.
        self._uses_host_data = self._blueprint.options.syntheticDataMode is SyntheticDataMode.Off
        self._from_file = False
        self._host_seed = time.time_ns()
        self._runner: StepRunner | None = None
        self._weights_sent = self._has_run = False

    @property
    def dataFlow(self) -> DataFlow:
        return self._blueprint.data_flow

    @property
    def replicationFactor(self) -> int:
        return self._blueprint.replicas

    @property
    def accumulationFactor(self) -> int:
        return self._blueprint.options.accumulationFactor

    def getInfo(self, name: str, /) -> TensorInfo:
        tensor = self._executable().types.get(name)
        if tensor is None:
            raise popart_exception(f"This session has no tensor '{name}'.")
        return TensorInfo(tensor.dtype, tensor.shape)

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        anchors = Streams(self._executable()).anchors
        return {name: np.empty(anchor.host_shape, anchor.type.dtype) for name, anchor in anchors.items()}

    def prepareDevice(self, loadEngine: bool = True) -> None:
        if self._awaits_cache:
            self._load_cache_entry()
        if self._runner is None:
            self._compile()
        if loadEngine and self._blueprint.options.compileEngine:
            self.loadEngineAndConnectStreams()

    def loadEngineAndConnectStreams(self) -> None:
        device = self._device
        if device.connectionType is DeviceConnectionType.Never:
            raise popart_runtime_error("An offline device cannot load an engine. Use prepareDevice(False).")
        runner = self._prepared()
        if device.connectionType is DeviceConnectionType.OnDemand and not device.tryAttachUntilTimeout():
            raise popart_runtime_error("Failed to attach to the device before the timeout.")
        if device.type is DeviceType.Ipu and not device.isAttached:
            raise poplar_application_runtime_error(
                "The device is detached. Attach it before loading an engine."
            )
        if runner.processes > 1:
            distributed.require_processes(runner.processes)
        device._load(runner)
        runner.seeds.start(self._host_seed)

    def run(self, stepio: IStepIO, debugName: str = "", *rest: str) -> None:
        if isinstance(stepio, str):
            raise NotEmulatedError("Running a program by its handle")
        _instance(stepio, IStepIO)
        if self._device.connectionType is DeviceConnectionType.Never:
            raise popart_runtime_error("An offline device only compiles. It cannot run.")
        if self._blueprint.graph.training and self._blueprint.initializers and not self._weights_sent:
            raise popart_runtime_error("A TrainingSession needs weightsFromHost before run.")
        runner = self._loaded("run")
        if not self._has_run:
            runner.streams.check_sizes(stepio)
        if self._uses_host_data:
            with isolated():
                runner.run(stepio)
        self._has_run = True

    def weightsFromHost(self) -> None:
        with isolated():
            self._loaded("weightsFromHost").upload()
        self._weights_sent = True

    def weightsToHost(self) -> None:
        self._loaded("weightsToHost")
        if self._uses_host_data:
            self._blueprint.variables.download()

    def readWeights(self, weights: IWeightsIO, /) -> None:
        self._executable().variables.read(_instance(weights, IWeightsIO)._arrays)

    def writeWeights(self, weights: IWeightsIO, /) -> None:
        self._writable("writeWeights").variables.write(_instance(weights, IWeightsIO)._arrays)

    def modelToHost(self, path: str, /) -> None:
        self.weightsToHost()
        saved_models.save(self._blueprint, path)

    def resetHostWeights(
        self,
        modelProtoOrFilename: str | bytes,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        blueprint = self._writable("resetHostWeights")
        saved_models.reset(
            blueprint, modelProtoOrFilename, ignoreWeightsInModelWithoutCorrespondingHostWeight
        )
        self._weights_sent = False

    def updateExternallySavedTensorLocations(self, source: str, target: str, /) -> None:
        saved_models.relocate(self._blueprint, source, target)

    def setRandomSeed(self, seedValue: int) -> None:
        seed = convert(seedValue, "uint64_t")
        if self._is_random():
            self._host_seed = seed
            self._loaded("setRandomSeed").seeds.start(seed)

    def getRandomSeed(self) -> int:
        return self._loaded("getRandomSeed").seeds.current() if self._is_random() else 0

    def getRNGState(self) -> list[int]:
        runner = self._with_rng_state("getRNGState")
        return runner.seeds.state() if self._uses_host_data else []

    def setRNGState(self, rngValue: list[int]) -> None:
        self._with_rng_state("setRNGState").seeds.restore(convert(rngValue, "std::vector<unsigned>"))

    def compileAndExport(self, filename: str) -> None:
        filename = os.path.expanduser(filename)
        if not os.path.isdir(filename):
            os.makedirs(
                os.path.dirname(filename), exist_ok=True
            )  # As in PopART, a bare file name fails here.
        self._require_ipu_target()
        self.prepareDevice(False)
        self.saveExecutable(filename)

    def saveExecutable(self, path: str, savePopartMetadata: bool = True, saveVariables: bool = True) -> None:
        self._require_ipu_target()
        self._prepared()
        if not savePopartMetadata:
            raise NotEmulatedError("An executable without PopART's metadata")
        target = Path(path) / "executable.popef" if os.path.isdir(path) else Path(path)
        executable.write(target, self._blueprint, self._host_seed)

    def loadExecutable(self, filename: str) -> None:
        self._host_seed = executable.load(Path(filename), self._blueprint)
        self._from_file, self._awaits_cache, self._runner = True, False, None

    def _compile(self) -> None:
        blueprint, progress = self._blueprint, log.CompilationProgress()

        def report(done: int, total: int) -> None:
            if not self._from_file:
                progress.report(_FIRST_PERCENT + (99 - _FIRST_PERCENT) * done // max(total, 1))

        report(0, 1)
        blueprint.check_at_compilation()
        runner = StepRunner(blueprint, compile_graph(blueprint.graph, report, blueprint.tracked))
        if blueprint.options.compileEngine:
            progress.report(100)
            if self._cache_entry is not None and not self._from_file:
                executable.write(self._cache_entry, blueprint, self._host_seed)
            self._runner = runner

    def _load_cache_entry(self) -> None:
        log.write("session", "INFO", f"Loading the cached executable {self._cache_entry}")
        try:
            self.loadExecutable(str(self._cache_entry))
        except popart_exception as error:
            # PopART does not recover either: having matched the file's name, it has no graph left to compile.
            log.write("session", "WARN", str(error))
            raise popart_runtime_error(f"{error} Delete it, and construct the session again.") from None

    def _executable(self) -> Blueprint:
        if self._awaits_cache:
            raise popart_runtime_error(
                "This session's executable is still in the cache. Call prepareDevice first."
            )
        return self._blueprint

    def _writable(self, call: str) -> Blueprint:
        if self._executable().options.constantWeights and not self._blueprint.graph.training:
            raise popart_runtime_error(
                f"{call} on an InferenceSession needs the option constantWeights=False."
            )
        return self._blueprint

    def _prepared(self) -> StepRunner:
        if self._runner is None:
            raise popart_runtime_error("This session has no compiled engine. Call prepareDevice first.")
        return self._runner

    def _loaded(self, call: str) -> StepRunner:
        """The engine, for a `call` that runs one of its programs.

        It takes the device over from another session by itself, but like PopART does not notice a detach.
        """
        runner = self._prepared()
        if self._device._last_loaded() is not runner:
            self.loadEngineAndConnectStreams()
        elif self._device._wiped:
            raise poplar_application_runtime_error(
                "The device was detached. Attach it, then call loadEngineAndConnectStreams and weightsFromHost."
            )
        if runner.processes > 1:
            distributed.meet(call)
        return runner

    def _is_random(self) -> bool:
        random = self._blueprint.needs_seed and not self._awaits_cache
        if not random:
            log.write("session", "WARN", "This session has no random behaviour, and so no seed.")
        return random

    def _with_rng_state(self, call: str) -> StepRunner:
        if not self._blueprint.options.enableLoadAndOffloadRNGState:
            raise popart_runtime_error("The RNG state needs the option enableLoadAndOffloadRNGState.")
        return self._loaded(call)

    def _require_ipu_target(self) -> None:
        self._executable()
        if not is_ipu_target(self._device):
            raise popart_exception(
                f"Only Ipu and OfflineIpu devices save executables, not {self._device.type.name}."
            )


@bound("InferenceSession", "_InferenceSessionCore")
class InferenceSession(Session):
    def __init__(
        self,
        fnModel: str | bytes,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions)

    def getAllTensorIds(self) -> set[str]:
        return set(self._executable().types)


@bound("TrainingSession", "_TrainingSessionCore")
class TrainingSession(Session):
    def __init__(
        self,
        fnModel: str | bytes,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        objective = (convert(loss, "TensorId"), _instance(optimizer, Optimizer))
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, *objective)

    def getTensorIds(self) -> set[str]:
        return set(self._executable().types)

    def updateOptimizerFromHost(self, optimizer: Optimizer, /) -> None:
        updater = self._executable().updater
        if updater is not None:
            updater.replace(_instance(optimizer, Optimizer))
        self._loaded("updateOptimizerFromHost")

    def broadcastWeights(self, rootRank: int = 0) -> None:
        """Replace every process's copy to upload with that of `rootRank`."""
        blueprint = self._executable()
        processes = blueprint.options.getGlobalReplicationFactor() // blueprint.replicas
        if processes > 1:
            distributed.require_processes(processes)
            distributed.meet("broadcastWeights")
            for variable in blueprint.variables.by_name.values():
                if variable.role != "accumulator":
                    variable.value = distributed.broadcast(variable.value, rootRank)
