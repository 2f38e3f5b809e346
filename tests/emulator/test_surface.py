"""The emulator's names and option types against the API table, and the strict stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ipu_kit.emulator as popart
from ipu_kit import spec

API = spec.popart_api()
STAND_IN = Path(__file__).parents[1] / "support" / "strict_popart"


def test_names_are_poparts_and_three_more():
    sections = ("constants", "functions", "exceptions", "enums", "classes")
    names = {name for section in sections for name in API[section] if name.isidentifier() and name[0] != "_"}
    assert set(popart.__all__) ^ names == {"NotEmulatedError", "allocated_bytes", "register_custom_op"}
    for name, base in API["exceptions"].items():
        assert getattr(popart, name).__base__.__name__ == base


def test_classes_have_no_public_member_that_popart_lacks():
    def members(name):
        entry = API["classes"].get(name, {})
        inherited = [members(base) for base in [*entry.get("bases", []), entry.get("delegates_to")] if base]
        properties = API["session_options"] if name == "SessionOptions" else entry.get("properties", {})
        return {*entry.get("methods", {}), *properties}.union(*inherited)

    for name in API["classes"].keys() & popart.__all__:
        cls = getattr(popart, name)
        if isinstance(cls, type) and not issubclass(cls, (Exception, tuple)):
            assert {member for member in dir(cls) if member[0] != "_"} <= members(name), name


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("compilationProgressLogger", print, AttributeError),
        ("accumulationFactor", 2.0, TypeError),
        ("enablePipelining", "yes", TypeError),
        ("virtualGraphMode", 1, TypeError),
        ("engineOptions", {"opt.internalExchangeOptimisationTarget": 1}, TypeError),
        ("defaultBufferingDepth", -1, TypeError),
    ],
)
def test_options_are_typed(name, value, error):
    with pytest.raises(error):
        setattr(popart.SessionOptions(), name, value)


def test_which_changes_reach_the_options():
    options = popart.SessionOptions()
    options.engineOptions["a.b"] = "kept"
    options.engineOptions.update({"c.d": "lost"})
    options.customCodelets.append("lost")
    options.automaticLossScalingSettings.enabled = True
    assert (options.engineOptions, options.customCodelets) == ({"a.b": "kept"}, [])
    assert options.automaticLossScalingSettings.enabled
    assert not popart.SessionOptions().automaticLossScalingSettings.enabled


def test_patterns():
    patterns = popart.Patterns()
    assert patterns.enablePattern("TiedGather", True).isPatternEnabled("TiedGather")
    assert patterns.InPlace and not popart.Patterns(popart.PatternsLevel.Minimal).InPlace
    for name in ("MatMulOp", "NoSuchPattern"):
        with pytest.raises(popart.popart_exception, match=name):
            patterns.enablePattern(name, False)


def test_what_is_missing_says_so():
    with pytest.raises(popart.NotEmulatedError, match="NumericsReport"):
        popart.NumericsReport("a", "b", "c", "d")


STRICT_USE = """
import os, sys, numpy, pytest, ipu_kit, popart
assert ipu_kit.sdk.find("popart").module is popart and "onnx" not in sys.modules
manager, options = popart.DeviceManager(), popart.SessionOptions()
for error, use in [
    (AttributeError, lambda: popart.NotEmulatedError),
    (AttributeError, lambda: options._values),
    (TypeError, lambda: setattr(options, "enablePipelining", 1)),
    (TypeError, lambda: manager.createIpuModelDevice(options={})),
]:
    pytest.raises(error, use)
builder = popart.Builder()
x = builder.addInputTensor(popart.TensorInfo("FLOAT", [1]))
flow = popart.DataFlow(1, {builder.aiOnnx.neg([x]): popart.AnchorReturnType("All")})
def prepare():
    device = manager.acquireAvailableDevice(1, connectionType=popart.DeviceConnectionType.OnDemand)
    session = popart.InferenceSession(builder.getModelProto(), flow, device, userOptions=options)
    session.prepareDevice()
    return session
session = prepare()
anchors = session.initAnchorArrays()
session.run(popart.PyStepIO({x: numpy.full(1, 2, "f")}, anchors))
assert anchors["Neg:0"] == -2
for state, listed in (("busy", 1), ("none", 0)):
    os.environ["STRICT_POPART_HARDWARE"] = state
    assert len(manager.enumerateDevices()) == listed and manager.tryAcquireAvailableDevice() is None
    pytest.raises(popart.popart_exception, prepare)
del sys.modules["popart"]
pytest.raises(ImportError, __import__, "popart")
"""


def test_the_strict_stand_in():
    environment = {**os.environ, "PYTHONPATH": str(STAND_IN)}
    result = subprocess.run(
        [sys.executable, "-c", STRICT_USE], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
