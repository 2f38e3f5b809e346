"""Puts the stand-in for PopTorch where `import poptorch` finds it."""

import importlib
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import ipu_kit as ik


@contextmanager
def installed():
    """A fresh one each time, with an idle machine."""
    with patch.object(sys, "path", [str(Path(__file__).parent), *sys.path]):
        poptorch = importlib.import_module("poptorch")
        sys.modules["popart"] = _popart_beside(poptorch._machine)
        try:
            yield poptorch
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] in ("popart", "poptorch")]:
                del sys.modules[name]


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
