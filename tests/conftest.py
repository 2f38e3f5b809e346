import os

import pytest

# Tests run in parallel processes, and start more of their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")

_SURROUNDINGS = ("IPU_KIT_DEVICE", "IPU_COMPILE_ONLY", "IPUOF_", "POPART_", "POPLAR_", "POPTORCH_")


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    """The developer's own device settings must not decide what a test sees."""
    for name in [name for name in os.environ if name.startswith(_SURROUNDINGS)]:
        monkeypatch.delenv(name)
