"""Has the PopTorch runtime take `ipu_kit.poptorch` for the SDK's, on a host whose IPUs can be busy or fail."""

import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import ipu_kit as ik
from ipu_kit import poptorch


@contextmanager
def installed():
    machine = SimpleNamespace(
        ipus=16, taken=0, executors=[], compile_seconds=0.0, compile_error=None, step_error=None
    )
    module = ModuleType("poptorch")
    vars(module).update({name: getattr(poptorch, name) for name in [*poptorch.__all__, "__version__"]})
    vars(module).update(
        machine=machine,
        trainingModel=lambda model, options, optimizer: _Executor(machine, model, options, True, optimizer),
        inferenceModel=lambda model, options: _Executor(machine, model, options, False),
        ipuHardwareIsAvailable=lambda num_ipus=1: num_ipus <= machine.ipus,
        ipuHardwareVersion=lambda: 2,
    )
    modules = {"poptorch": module, "popart": _popart_beside(machine)}
    sys.modules.update(modules)
    try:
        yield module
    finally:
        for name in modules:
            sys.modules.pop(name, None)


def native_error(kind, message, type_):
    error = kind(message)
    error.type = type_
    return error


class _Executor(poptorch.PoplarExecutor):
    def __init__(self, machine, *arguments):
        super().__init__(*arguments)
        self._machine, self._held, self.was_cached = machine, 0, False
        machine.executors.append(self)

    def compile(self, *inputs):
        bar, cache = self.options._progress_bar, self.options._Popart.options.get("cachePath")
        entry = cache and Path(cache, "1.popef")
        self.was_cached = bool(entry and entry.exists())
        for progress in (0, 3, 40, 41, 100):
            bar(progress, 100)
            time.sleep(self._machine.compile_seconds * (progress == 40))
        if self._machine.compile_error:  # after the bar has reached 100, as when memory runs out
            raise self._machine.compile_error
        with patch.dict(vars(self.options), _progress_bar=lambda *_: None):
            self.options._Popart.options["enableEngineCaching"] = False
            super().compile(*inputs)
        if entry:
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_bytes(b"executable")
        if self.isAttachedToDevice():
            self._take()

    def _take(self):
        needed = 0 if self.options.toDict().get("use_model") else self._session.device.num_ipus
        if needed > self._machine.ipus - self._machine.taken:
            raise poptorch.Error(f"Failed to acquire {needed} IPUs.")
        self._held, self._machine.taken = needed, self._machine.taken + needed

    def _release(self):
        self._held, self._machine.taken = 0, self._machine.taken - self._held

    def __call__(self, *inputs):
        if self._machine.step_error:
            raise self._machine.step_error
        return super().__call__(*inputs)

    def attachToDevice(self):
        self._take()
        super().attachToDevice()

    def detachFromDevice(self):
        super().detachFromDevice()
        self._release()

    def destroy(self):
        self.prepared = self._session._prepared
        super().destroy()
        self._release()


def _popart_beside(machine):
    """Just enough of PopART to ask whether IPUs are free."""

    def try_to_acquire(numIpus):
        return SimpleNamespace(detach=lambda: None) if numIpus <= machine.ipus - machine.taken else None

    manager = SimpleNamespace(tryAcquireAvailableDevice=try_to_acquire)
    return SimpleNamespace(DeviceManager=lambda: manager, SessionOptions=None, TrainingSession=None)


def on_poptorch(**options):
    return ik.IpuStrategy(
        **{"runtime": "poptorch", "compilation_progress_logger": lambda *_: None, **options}
    )
