"""Puts the stand-in for PopTorch where `import poptorch` finds it."""

import importlib
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import ipu_kit as ik


@contextmanager
def installed():
    """A fresh one each time, with an idle machine."""
    with patch.object(sys, "path", [str(Path(__file__).parent), *sys.path]):
        try:
            yield importlib.import_module("poptorch")
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "poptorch"]:
                del sys.modules[name]


def on_poptorch(**options):
    return ik.IpuStrategy(
        **{"runtime": "poptorch", "compilation_progress_logger": lambda *_: None, **options}
    )
