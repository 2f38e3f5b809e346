import sys
import types

import pytest
from support.cli import run_cli
from support.sdk_stand_ins import STRICT, popart_from

from ipu_kit import emulator, sdk


def findings(status):
    result = run_cli("doctor", "--json")
    chosen = [item for item in result.json["findings"] if item["status"] == status]
    assert status == "ok" or all(item["fix"] or item["topic"] == "device" for item in chosen)
    return result.code, "\n".join(f"{item['topic']}: {item['message']} {item['fix']}" for item in chosen)


def test_a_laptop_is_healthy_and_told_of_the_emulator():
    code, notes = findings("note")
    assert code == 0
    assert "would take: emulator, because" in notes


def test_a_host_with_ipus_is_healthy():
    with popart_from(STRICT):
        code, fine = findings("ok")
    assert (code, "popart 3.4" in fine, "would take: ipu." in fine) == (0, True, True)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"POPLAR_SDK_ENABLED": "/opt/poplar"}, "not on Python's path"),
        ({"IPUOF_CONFIG_PATH": "/no/such.conf"}, "does not exist"),
        ({"IPUOF_VIPU_API_HOST": "localhost"}, "device='auto' would fail"),
        ({"POPLAR_ENGINE_OPTIONS": "{'a': 1}"}, "JSON object"),
        ({"IPU_KIT_DEVICE": "emulater"}, "Did you mean 'emulator'"),
    ],
)
def test_a_wrong_environment_is_an_error_with_a_fix(monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    code, errors = findings("error")
    assert (code, message in errors) == (1, True)


def test_an_unrelated_popart_and_an_early_onnx_are_found(monkeypatch):
    monkeypatch.syspath_prepend(STRICT)
    monkeypatch.setattr(sdk, "_failed_imports", {})
    assert "import order: onnx was loaded before" in findings("error")[1]
    monkeypatch.setitem(sys.modules, "popart", types.ModuleType("popart"))
    assert "pip uninstall popart" in findings("error")[1]


def test_mismatched_versions_are_found(monkeypatch):
    poptorch = types.SimpleNamespace(__version__="3.1.0+1", Options=0, inferenceModel=0, trainingModel=0)
    monkeypatch.setitem(sys.modules, "poptorch", poptorch)
    with popart_from(STRICT):
        errors = findings("error")[1]
    assert "PopART is 3.4 but PopTorch is 3.1" in errors
    assert "needs torch 1.13.0" in errors


def test_the_selftest_passes_on_the_emulator():
    result = run_cli("doctor", "--selftest", "--json")
    assert (result.code, {(item["status"], item["device"]) for item in result.json["selftest"]}) == (
        0,
        {("passed", "emulator")},
    )


def test_the_selftest_catches_a_device_that_behaves_otherwise(monkeypatch):
    monkeypatch.setattr(emulator.TrainingSession, "updateOptimizerFromHost", lambda *_: None)
    result = run_cli("doctor", "--selftest", "--json")
    failed = [item["name"] for item in result.json["selftest"] if item["status"] == "failed"]
    assert (result.code, failed) == (1, ["AdamW state to the device and back"])
