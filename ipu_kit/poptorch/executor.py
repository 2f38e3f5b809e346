"""`PoplarExecutor`: a model that is compiled at its first call, and the rules by which its state moves."""

from __future__ import annotations

import pickle
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ipu_kit.errors import IpuKitError
from ipu_kit.files import replace_file
from ipu_kit.poptorch import optim
from ipu_kit.poptorch._arguments import Parameters
from ipu_kit.poptorch._compiled import Compiled
from ipu_kit.poptorch._device_optimizer import DeviceOptimizer
from ipu_kit.poptorch._host_weights import HostWeights, fetch_stale, own_class, trainer_of, wrap
from ipu_kit.poptorch._strategy import is_offline, scales_automatically
from ipu_kit.poptorch._tracing import shallow_copy
from ipu_kit.poptorch.blocks import module_repr
from ipu_kit.poptorch.enums import MeanReductionStrategy, OutputMode
from ipu_kit.poptorch.options import Options
from ipu_kit.poptorch.poptorch_core import Error, NotEmulatedError, as_poptorch_errors, require
from ipu_kit.session.session import Session

_FILE_MARK = b"ipu_kit.poptorch 1\n"


class _Parameter:
    """What an executor gives for a parameter of its top module. As in PopTorch, it is no tensor."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter = parameter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parameter, name)

    def replicaGrouping(self, comm_group_type: Any, shards: int, variable_retrieval_mode: Any) -> None:
        raise NotEmulatedError("A weight that differs among replicas")


class PoplarExecutor:
    def __init__(
        self, model: nn.Module, options: Options | None, training: bool, optimizer: Any = None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        if not isinstance(options, (Options, type(None))):
            raise Error(f"options must be a poptorch.Options, not {type(options).__name__}.")
        if options is not None:
            options._freeze()
        options = Options() if options is None else options.clone()
        if options.defaultOutputMode():
            options.outputMode(OutputMode.Final if training else OutputMode.All)
        if not training and options.Training.gradient_accumulation != 1:
            raise Error(
                "An inferenceModel takes no gradientAccumulation. Use deviceIterations for more batches."
            )
        # As in PopTorch, it is a copy of the top module that is compiled, with the mode and the trainer that it has
        # now. Only an inference executor's own attributes lead to that copy.
        self._model = shallow_copy(model, type(model))
        self._user_model = model if training else self._model
        self._options, self._training, self._parameters = options, training, Parameters(model)
        self._compiled: Compiled | None = None
        self._is_attached = False
        self._host = HostWeights(self._model, self.copyWeightsToHost)
        self._copies_to_host = 0
        self._followed: tuple[Any, int] | None = (
            None  # the trainer whose weights the device has, and which copy
        )
        self._anchored: dict[str, Tensor] = {}
        self._compile_seconds = self._call_seconds = 0.0
        self._optimizer: Any = None
        self._to_compile: DeviceOptimizer | None = None
        if training:
            self.setOptimizer(optimizer or optim.SGD(model.parameters(), lr=0.01))
            wrap(model, self)
        options._freeze()

    @property
    def model(self) -> nn.Module:
        return self._user_model

    @property
    def options(self) -> Options:
        return self._options

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_user_model" not in vars(self):
            raise AttributeError(name)
        value = getattr(self._user_model, name)
        return _Parameter(value) if isinstance(value, nn.Parameter) else value

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    def __reduce__(self) -> tuple[Any, ...]:
        return PoplarExecutor, (self._user_model, self._options, self._training, self._optimizer)

    @property
    def _session(self) -> Session:
        if self._compiled is None:
            raise Error("The model is not compiled: call it or its compile() first, as also after destroy().")
        return self._compiled.session

    @property
    def _device_optimizer(self) -> DeviceOptimizer | None:
        return self._compiled.optimizer if self._compiled else None

    def compile(self, *args: Any, **kwargs: Any) -> None:
        if self._compiled is None:
            self._compile(self._parameters.bind(args, kwargs))

    def _compile(self, arguments: dict[str, Any]) -> Compiled:
        start = time.perf_counter()
        with as_poptorch_errors():
            self._compiled = Compiled(self._model, self._options, arguments, self._to_compile)
        self._compile_seconds = time.perf_counter() - start
        self._is_attached, self._followed = not is_offline(self._options), self._trainers_copy()
        if isinstance(self._optimizer, optim.Optimizer) and self._is_attached:
            self._optimizer.ipu_state_is_dirty = self._optimizer.has_state()
            self._optimizer.host_state_is_dirty = not self._optimizer.has_state()
            self._write_optimizer_state()
        return self._compiled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        require(
            not is_offline(self._options), "With an offline target a model can be compiled, but not called."
        )
        arguments = self._parameters.bind(args, kwargs)
        compiled = self._compiled or self._compile(arguments)
        start, tensors = time.perf_counter(), compiled.inputs.tensors(arguments)
        if not self._is_attached:
            self.attachToDevice()
        if self._training:
            self._write_optimizer_state()
        elif (copy := self._trainers_copy()) != self._followed:
            self.copyWeightsToDevice()
            self._followed = copy
        try:
            result, self._anchored = compiled.run(tensors)
        except IpuKitError as error:
            raise Error(str(error)) from error
        if self._training:
            self._host.mark_stale()
            if isinstance(self._optimizer, optim.Optimizer):
                self._optimizer.host_state_is_dirty = True
        self._call_seconds = time.perf_counter() - start
        return result

    def _trainers_copy(self) -> tuple[Any, int] | None:
        trainer = None if self._training else trainer_of(self._user_model)
        if trainer is None:
            return self._followed
        trainer.copyWeightsToHostIfNeeded()
        return trainer, trainer._copies_to_host

    def copyWeightsToHostIfNeeded(self) -> bool:
        was_stale = self._host.is_stale
        if was_stale:
            self.copyWeightsToHost()
        return was_stale

    def copyWeightsToHost(self) -> None:
        session = self._session
        self._host.mark_fresh()
        self._copies_to_host += 1
        if not self._options._Popart.options.get("syntheticDataMode"):  # Else nothing comes back.
            with as_poptorch_errors():
                session.sync(weights_only=True)

    def copyWeightsToDevice(self) -> None:
        """Training that was not copied to the host is lost."""
        session = self._session
        self._host.mark_fresh()
        fetch_stale(self._model)
        with as_poptorch_errors():
            session.load_state_dict(self._model.state_dict())

    def copyNamedBuffersToDevice(self) -> None:
        session, names = self._session, self._options._Popart.options.get("updatableNamedBuffers")
        if not names:
            raise Error("List the buffers in Options.updatableNamedBuffers before the compile.")
        with as_poptorch_errors(), torch._C.DisableTorchFunctionSubclass():
            session.load_state_dict(
                {**session.state_dict(), **{name: self._model.get_buffer(name) for name in names}}
            )

    def load_state_dict(self, state_dict: dict[str, Tensor], strict: bool = True) -> Any:
        result = self._user_model.load_state_dict(state_dict, strict)
        if self._is_attached:
            self.copyWeightsToDevice()
        return result

    def setOptimizer(self, optimizer: Any) -> None:
        if not self._training:
            raise Error("An inferenceModel has no optimizer.")
        new = DeviceOptimizer(optimizer, scales_automatically(self._options))
        if self._device_optimizer:
            if optimizer is not self._optimizer:
                self._read_optimizer_state()
            with as_poptorch_errors():
                self._device_optimizer.update(new, self._session)
        else:
            if new.accumulates_in_half:
                averaging = {"meanAccumulationAndReplicationReductionStrategy": MeanReductionStrategy.Running}
                self._options.Training._values.update(averaging)
        self._to_compile = new
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer._read_device = None
        if isinstance(optimizer, optim.Optimizer):
            optimizer._read_device = self._read_optimizer_state
            optimizer.ipu_state_is_dirty |= optimizer is not self._optimizer
        self._optimizer = optimizer
        if self._is_attached:
            self._write_optimizer_state()

    def _read_optimizer_state(self) -> None:
        optimizer = self._optimizer
        if self._device_optimizer and getattr(optimizer, "host_state_is_dirty", False):
            with as_poptorch_errors():
                optimizer._state_dict = self._device_optimizer.read_state(self._session, self._names())
            optimizer.host_state_is_dirty = optimizer.ipu_state_is_dirty = False

    def _write_optimizer_state(self) -> None:
        optimizer = self._optimizer
        if self._device_optimizer and getattr(optimizer, "ipu_state_is_dirty", False):
            if optimizer.has_state():
                with as_poptorch_errors():
                    self._device_optimizer.write_state(
                        self._session, optimizer.get_state_dict(), self._names()
                    )
            optimizer.ipu_state_is_dirty = False

    def _names(self) -> dict[int, str]:
        return {id(weight): name for name, weight in self._model.named_parameters()}

    def isCompiled(self) -> bool:
        return self._compiled is not None

    def isAttachedToDevice(self) -> bool:
        return self._is_attached

    def detachFromDevice(self) -> None:
        session = self._session
        if not self._is_attached:
            raise Error("The model is detached already.")
        self.copyWeightsToHostIfNeeded()
        self._read_optimizer_state()
        session.detach()
        self._is_attached = False

    def attachToDevice(self) -> None:
        session = self._session
        require(not is_offline(self._options), "With an offline target there is no device to attach to.")
        if self._is_attached:
            raise Error("The model is attached already.")
        session.attach()
        self._is_attached = True
        self.copyWeightsToDevice()

    def destroy(self) -> None:
        if self._compiled is None:
            return
        self.copyWeightsToHostIfNeeded()
        self._read_optimizer_state()
        self._compiled.session.close()
        self._compiled, self._is_attached = None, False
        if trainer_of(self._user_model) is self:
            self._user_model.__class__ = own_class(self._user_model)

    @property
    def rng_state(self) -> list[int]:
        state = self._session.device_state_dict()
        return [state["seed"], *state.get("generator", ())]

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        self._session.load_device_state_dict({"seed": state[0], "generator": state[1:]})

    def getAnchoredTensor(self, short_name: str) -> Tensor:
        require(
            short_name in self._anchored, f"No call has returned an anchored tensor named {short_name!r}."
        )
        return self._anchored[short_name]

    def getTensorNames(self) -> list[str]:
        """Those that `anchorTensor` takes."""
        require(self._compiled, "The tensors have names only once the model is compiled.")
        return self._session.tensor_names

    def getLatency(self) -> tuple[float, float, float]:
        """The least, greatest and mean time of an iteration of the last call. It is the emulator's, not an IPU's."""
        seconds = self._call_seconds / self._options.device_iterations
        return seconds, seconds, seconds

    getComputeLatency = getLatency

    def getHostIpuLatency(self) -> tuple[float, float, float]:
        raise NotEmulatedError("The latency of the host link")

    getIpuHostLatency = getPerfCounters = getHostIpuLatency

    def cycleCount(self) -> int:
        raise Error("Only an IPU counts cycles, under Options.logCycleCount.")

    def compilationTime(self) -> timedelta:
        if not (self._compiled and self._options._show_compilation_progress_bar):
            raise Error("The time is known after a compile with showCompilationProgressBar on.")
        return timedelta(seconds=self._compile_seconds)

    def compileAndExport(self, filename: str, *args: Any, export_model: bool = True, **kwargs: Any) -> None:
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def save(self, filename: str, export_model: bool = True, save_rng_state: bool = True) -> None:
        """The file holds no executable, but what it takes to compile the same one again."""
        rng_state = self.rng_state
        assert self._compiled is not None
        saved: dict[str, Any] = {"rng_state": rng_state if save_rng_state else None}
        self._read_optimizer_state()
        saved.update(
            arguments=self._compiled.inputs.arguments, options=self._options, training=self._training
        )
        if export_model:
            saved.update(model=self._user_model, optimizer=self._optimizer)
        path = Path(filename, "model.poptorch") if Path(filename).is_dir() else Path(filename)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_file(path) as staged:
            staged.write_bytes(_FILE_MARK + pickle.dumps(saved))

    def loadExecutable(self, filename: str) -> None:
        self._compile(_read(filename)["arguments"])


def _read(filename: str) -> dict[str, Any]:
    content = Path(filename).read_bytes()
    if not content.startswith(_FILE_MARK):
        raise NotEmulatedError(f"Loading an executable that was compiled elsewhere, as {filename} was,")
    return pickle.loads(content[len(_FILE_MARK) :])


def load(filename: str, edit_opts_fn: Any = None) -> PoplarExecutor:
    """As in PopTorch the file is a pickle, which can run code."""
    saved = _read(filename)
    require(
        "model" in saved, f"{filename} was saved without its model. Wrap the model, and call loadExecutable."
    )
    options = saved["options"].clone()
    if edit_opts_fn:
        edit_opts_fn(options)
    executor = PoplarExecutor(saved["model"], options, saved["training"], saved["optimizer"])
    executor._compile(saved["arguments"])
    if saved["rng_state"]:
        executor.rng_state = saved["rng_state"]
    return executor


def trainingModel(model: Any, options: Options | None = None, optimizer: Any = None) -> PoplarExecutor:
    model = model.model if isinstance(model, PoplarExecutor) else model
    if trainer_of(model) is not None:
        raise RuntimeError(
            "This model has a trainingModel already. Call model.destroy() before you make another."
        )
    return PoplarExecutor(model, options, True, optimizer)


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    return PoplarExecutor(model.model if isinstance(model, PoplarExecutor) else model, options, False)
