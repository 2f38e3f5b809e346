import functools
import inspect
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


@pytest.fixture(autouse=True, scope="session")
def _validated_passes():
    """Whatever graph any test builds, lowering and each pass must leave it well formed."""
    from ipu_kit.graph.ir import Graph
    from ipu_kit.graph.validate import violations
    from ipu_kit.prepare import passes

    def validated(function):
        @functools.wraps(function)
        def run(*arguments, **keywords):
            result = function(*arguments, **keywords)
            if isinstance(result, Graph):
                found = list(violations(result))
                assert not found, f"After {function.__name__}: {found}"
            return result

        return run

    with pytest.MonkeyPatch.context() as patch:
        for name, function in inspect.getmembers(passes, inspect.isfunction):
            if function.__module__ != passes.__name__:
                patch.setattr(passes, name, validated(function))
        yield
