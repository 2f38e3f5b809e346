"""Loads the Python layer of a PopTorch checkout as `poptorch`, over a native module that computes with eager torch."""

import copy
import importlib
import re
import sys
import types
from pathlib import Path

import torch
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

_PASSING_ON = ("recomputation_checkpoint", "set_available_memory", "set_matmul_serialization")
_MARKERS = ("end_ipu_block", "pop_name_scope", "push_name_scope")


def load(checkout):
    package = sys.modules["poptorch"] = types.ModuleType("poptorch")
    # Its own __init__.py has placeholders for the build. This folder adds the parser and the update rules.
    package.__path__ = [str(checkout / "python"), str(Path(__file__).parent)]
    package.__version__ = "3.4.0"
    native = importlib.import_module("poptorch._native")
    core = package.poptorch_core = sys.modules["poptorch.poptorch_core"] = _Core(native)
    for name in ("enums", "ops", "options"):
        module = importlib.import_module(f"poptorch.{name}")
        vars(package).update(
            {key: value for key, value in vars(module).items() if isinstance(value, _DEFINITIONS)}
        )
    package.optim = _load_optimizers(checkout / "python" / "optim.py")

    layer = importlib.import_module("poptorch._poplar_executor")
    layer.isOnIpu = lambda _: True
    layer.PoplarExecutor._compileWithDispatch = lambda executor, inputs: _Executable(core, executor, inputs)
    package.trainingModel = lambda model, options, optimizer: layer.PoplarExecutor(
        copy.copy(model), options, True, package.__version__, optimizer, model
    )
    package.inferenceModel = lambda model, options: layer.PoplarExecutor(
        copy.copy(model), options, False, package.__version__
    )
    package.ipuHardwareIsAvailable, package.ipuHardwareVersion = lambda _: True, lambda: 2
    for name in native.API["native_exports"][:3]:
        setattr(package, name, getattr(native, name))
    return package


_DEFINITIONS = (type, types.FunctionType)


def _load_optimizers(file):
    """Without the closing comparisons with torch 2.0.1's constructors."""
    module = sys.modules["poptorch.optim"] = types.ModuleType("poptorch.optim")
    module.__package__ = "poptorch"
    source = re.sub(r"(?m)^_check_constructor_match_parent\(.*$", "", file.read_text(encoding="utf-8"))
    exec(compile(source, str(file), "exec"), vars(module))
    return module


class _Core(types.ModuleType):
    """`poptorch_core`, and the operators under `torch.ops.poptorch`."""

    def __init__(self, native):
        super().__init__("poptorch.poptorch_core")
        self.Error, self.parse_options = native.Error, native.parse_options
        self.place, self.places, self.called, self.loss = None, [], set(), None
        for name in (*_PASSING_ON, *_MARKERS):
            setattr(
                torch.ops.poptorch, name, lambda first=None, *_, name=name: self.called.add(name) or first
            )
        torch.ops.poptorch.begin_ipu_block = lambda stage, _phase, ipu: setattr(self, "place", (stage, ipu))
        torch.ops.poptorch.identity_loss = self._mark_loss

    def _mark_loss(self, loss, _reduction):
        self.places.append(self.place)
        self.loss = loss
        return loss

    def __getattr__(self, name):
        """A function whose first argument is the executable is that one's method."""
        if not hasattr(_Executable, name) or name.startswith("_"):
            raise AttributeError(name)
        return getattr(_Executable, name)

    def setLogLevel(self, _level):
        pass


class _NotingPlaces(TorchDispatchMode):
    def __init__(self, core):
        super().__init__()
        self._core = core

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.addmm.default:
            self._core.places.append(self._core.place)
        return func(*args, **(kwargs or {}))


class _Executable:
    """One device iteration, on one replica."""

    def __init__(self, core, executor, inputs):
        from poptorch._updates import Updater

        self._core, self._executor, self._attached = core, executor, False
        values = executor.options.toDict()
        core.parse_options(values)
        self._count, self._seed = values["gradient_accumulation"], 0
        host = dict(executor._model.named_parameters())
        self._weights = {
            name: torch.nn.Parameter(p.detach().clone(), p.requires_grad) for name, p in host.items()
        }
        self._trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        core.places = []
        with _NotingPlaces(core):
            executor._outputs_structure = self._forward(inputs.args)
        if executor._optimizer:
            self._updater = Updater(
                executor._optimizer, {id(p): name for name, p in host.items()}, self._trained
            )
        for progress in (0, 50, 50, 100):
            values["compilation_progress_bar_fn"](progress, 100)

    def _forward(self, inputs):
        strategy = self._executor.options._execution_strategy
        strategy.onStartTracing()
        try:
            return functional_call(self._executor._model, self._weights, tuple(inputs))
        finally:
            strategy.onEndTracing()

    def execute(self, inputs):
        assert self._attached
        results = []
        for rows in zip(*(tensor.chunk(self._count) for tensor in inputs)):
            results.append([torch.atleast_1d(output.detach()) for output in self._forward(rows)])
            (self._core.loss / self._count).backward()
        self._updater.update({name: weight.grad for name, weight in self._trained.items()}, self._count)
        for weight in self._trained.values():
            weight.grad = None
        return [torch.cat(parts) for parts in zip(*results)]

    def copyWeightsToHost_impl(self, names, tensors):
        assert self._attached
        for name, tensor in zip(names, tensors):
            tensor.data.copy_(self._weights[name].data)

    def copyWeightsToDevice_impl(self, names, tensors):
        assert self._attached
        for name, tensor in zip(names, tensors):
            self._weights[name].data.copy_(tensor.data)

    def updateOptimizers(self, _description):
        assert self._attached
        self._updater.take_values(self._executor._optimizer)

    def readOptimizerState(self):
        assert self._attached
        return self._updater.read()

    def writeOptimizerState(self, state):
        assert self._attached
        self._updater.write(state)

    def getRandomSeed(self):
        return self._seed

    def getRngState(self):
        return [0]

    def setRngState(self, seed, _generator):
        self._seed = seed

    def isAttachedToDevice(self):
        return self._attached

    def attachToDevice(self):
        self._attached = True

    loadEngineAndConnectStreams = attachToDevice

    def detachFromDevice(self):
        self._attached = False
        for tensor in [*self._weights.values(), *self._updater.state.values()]:
            tensor.data.fill_(99)  # The next job's data
