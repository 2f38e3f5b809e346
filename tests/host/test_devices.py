import json
import os
import subprocess
import sys
import types
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from support.sdk_stand_ins import STRICT, popart_from
from support.small_models import assert_same_state, eager_update, emulated, mlp, rows

import ipu_kit as ik
from ipu_kit import emulator, sdk
from ipu_kit.backends.popart import compile_child
from ipu_kit.emulator.devices import DeviceInfo
from ipu_kit.host.devices import Device, choose_device
from ipu_kit.host.diagnosis import diagnose
from ipu_kit.host.launch import Launch

DIGITS = Path(__file__).parents[2] / "configs" / "digits_pipeline.yaml"


def chosen(**options):
    return choose_device(ik.IpuStrategy(**options), 2, Launch())


def test_without_the_sdk_auto_falls_back_and_says_so_once():
    with pytest.warns(
        ik.IpuKitWarning, match="Using the emulator.*`popart` module is not installed"
    ) as caught:
        assert emulated(device="auto").build(mlp(), rows(2)[:1]).device.kind == "emulator"
    assert [warning.filename for warning in caught] == [__file__]


def test_the_emulator_asked_for_is_no_fall_back(monkeypatch):
    monkeypatch.setenv("IPU_KIT_DEVICE", "emulator")
    with warnings.catch_warnings():
        warnings.simplefilter("error", ik.IpuKitWarning)
        assert emulated(device="auto").build(mlp(), rows(2)[:1]).device.kind == "emulator"


def test_without_the_sdk_hardware_is_an_error(monkeypatch):
    with pytest.raises(ik.DeviceError, match="needs the Poplar SDK"):
        chosen(device="ipu")
    monkeypatch.setenv("IPUOF_VIPU_API_PARTITION_ID", "mine")
    with pytest.raises(ik.DeviceError, match="IPUs are configured here"):
        chosen()


def test_an_unrelated_popart_is_recognised(monkeypatch):
    monkeypatch.setitem(sys.modules, "popart", types.ModuleType("popart"))
    assert "pip uninstall popart" in chosen().fallback_reason


def test_onnx_imported_first_is_diagnosed(monkeypatch):
    monkeypatch.syspath_prepend(STRICT)
    monkeypatch.setattr(sdk, "_failed_imports", {})
    with pytest.raises(ik.DeviceError, match="Put `import ipu_kit` above"):
        chosen(device="ipu")


@pytest.mark.parametrize(
    ("environment", "options", "kind", "reason"),
    [
        ({}, {}, "ipu", ""),
        ({"STRICT_POPART_HARDWARE": "none"}, {}, "ipu_model", "sees no IPU"),
        (
            {"STRICT_POPART_HARDWARE": "none"},
            {"replicated_graph_count": 2},
            "emulator",
            "does not support replicas",
        ),
        ({}, {"device": "ipu_model", "optimizer_state_offchip": True}, "emulator", "off-chip"),
        ({"POPLAR_IPUMODEL": "True", "IPU_COMPILE_ONLY": "1"}, {}, "ipu_model", ""),
        ({"POPTORCH_IPU_MODEL": "0", "IPU_COMPILE_ONLY": "1"}, {}, "offline", ""),
        ({"IPU_KIT_DEVICE": "emulator"}, {"device": "ipu"}, "ipu", ""),
    ],
)
def test_what_is_chosen_with_an_sdk(monkeypatch, environment, options, kind, reason):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with popart_from(STRICT):
        device = chosen(**options)
    assert (device.kind, reason in device.fallback_reason, bool(device.fallback_reason)) == (
        kind,
        True,
        bool(reason),
    )


def test_configured_ipus_that_do_not_answer_are_a_machine_fault(monkeypatch):
    monkeypatch.setenv("STRICT_POPART_HARDWARE", "none")
    monkeypatch.setenv("IPUOF_CONFIG_PATH", "partition.conf")
    with popart_from(STRICT), pytest.raises(ik.MachineFault, match="none answers"):
        chosen()


@pytest.fixture
def one_device(monkeypatch):
    """The emulated host has a single device. `holders` lists who has it, or the turns left to a stranger."""
    holders, attach, detach = [], DeviceInfo.attach, DeviceInfo.detach

    def attach_if_free(info):
        if holders and holders[0] == "stranger":
            holders.pop()
            return False
        if not holders:
            holders.append(info)
        return holders == [info] and attach(info)

    def release(info):
        holders[:] = [holder for holder in holders if holder is not info]
        detach(info)

    def acquire(manager, numIpus):
        (info,) = manager.enumerateDevices(numIpus=numIpus)
        return info if info.attach() else None

    monkeypatch.setattr(DeviceInfo, "attach", attach_if_free)
    monkeypatch.setattr(DeviceInfo, "detach", release)
    monkeypatch.setattr(emulator.DeviceManager, "tryAcquireAvailableDevice", acquire)
    monkeypatch.setattr("ipu_kit.host.hardware._RETRY_SECONDS", 0.01)
    monkeypatch.setattr("ipu_kit.host.hardware.holders", weakref.WeakSet())
    return holders


def test_training_and_evaluation_take_turns_and_lose_nothing(one_device):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    training = emulated().build(mlp(), rows(2), loss="cross_entropy", optimizer=ik.Optimizer("adam"))
    evaluation = emulated().build(model, rows(2)[:1])
    for step in range(3):
        x, y = rows(2, step)
        training.run(x, y)
        eager_update(model, optimizer, x, y)
        evaluation.load_state_dict(training.state_dict())
        torch.testing.assert_close(evaluation.run(x)["output"], model(x).detach())
    assert_same_state(training.state_dict(), model.state_dict())


def test_busy_ipus_are_waited_for(one_device, capsys):
    one_device += ["stranger"] * 5
    with pytest.raises(ik.MachineFault, match="attach_timeout"):
        emulated().build(mlp(), rows(2)[:1])
    emulated(attach_timeout=60).build(mlp(), rows(2)[:1]).close()
    assert (one_device, capsys.readouterr().err.count("Waiting")) == ([], 1)


@pytest.fixture
def given_options(monkeypatch):
    """The SessionOptions of each session that is made."""
    seen = []
    for name in ("InferenceSession", "TrainingSession"):

        def spy(make=getattr(emulator, name), **arguments):  # noqa: B008
            seen.append(arguments["userOptions"])
            return make(**arguments)

        monkeypatch.setattr(emulator, name, spy)
    return seen


def test_engine_options_are_merged_and_the_variable_is_left_alone(monkeypatch, given_options, tmp_path):
    variable = '{"debug.allowOutOfMemory": true}'
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", variable)
    strategy = emulated(profile_dir=tmp_path, engine_options={"opt.useAutoloader": "true"})
    with pytest.warns(ik.IpuKitWarning, match="only Poplar can write a profile"):
        strategy.build(mlp(), rows(2)[:1])
    assert dict(given_options[0].engineOptions) == {
        "opt.useAutoloader": "true",
        "autoReport.all": "true",
        "autoReport.directory": str(tmp_path),
        "debug.allowOutOfMemory": "true",
    }
    assert os.environ["POPLAR_ENGINE_OPTIONS"] == variable
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "autoReport.all=true")
    with pytest.raises(ik.ConfigError, match="JSON object"):
        emulated().build(mlp(), rows(2)[:1])


def test_under_poprun_replicas_and_the_device_come_from_popdist(monkeypatch, given_options):
    calls = []
    with popart_from(STRICT) as popart:
        popdist = types.SimpleNamespace(
            isPopdistEnvSet=lambda: True,
            isBackendInitialized=lambda: "init" in calls,
            init=lambda: calls.append("init"),
            getInstanceIndex=lambda: 0,
            getNumInstances=lambda: 1,
            getNumLocalReplicas=lambda: 2,
        )
        bindings = types.SimpleNamespace(
            getDevice=lambda ipus: (
                calls.append(ipus) or popart.DeviceManager().acquireAvailableDevice(2 * ipus)
            ),
            configureSessionOptions=lambda options: calls.append("options"),
        )
        monkeypatch.setitem(sys.modules, "popdist", popdist)
        monkeypatch.setitem(sys.modules, "popdist.popart", bindings)
        strategy, model = emulated(device="auto", scopes={"head": {"ipu": 1}}), mlp()
        with strategy.build(
            model, rows(2), loss="cross_entropy", optimizer=ik.Optimizer("sgd", lr=0.1)
        ) as session:
            session.run(*rows(4))
            eager_update(model, torch.optim.SGD(model.parameters(), lr=0.1), *rows(4))
            assert_same_state(session.state_dict(), model.state_dict())
        assert (calls, session.device.kind, given_options[0].replicatedGraphCount) == (
            ["init", 2, "options"],
            "ipu",
            2,
        )
        with pytest.raises(ik.ConfigError, match="poprun gives each instance 2"):
            strategy.copy(replicated_graph_count=4).build(model, rows(2)[:1])


def strict_job(tmp_path, hardware, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(STRICT), "STRICT_POPART_HARDWARE": hardware}
    overrides = [
        f"train.output_dir={tmp_path / 'run'}",
        f"strategy.cache_path={tmp_path / 'cache'}",
        "train.epochs=1",
    ]
    command = [
        sys.executable,
        "-m",
        "ipu_kit",
        arguments[0],
        str(DIGITS),
        *overrides,
        *arguments[1:],
        "--json",
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    return result.returncode, json.loads(result.stdout)


def test_the_whole_job_runs_through_a_strict_popart(tmp_path):
    assert strict_job(tmp_path, "none", "compile")[0] == 0
    compiled = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*.popef")}
    code, report = strict_job(tmp_path, "busy", "train")
    assert (code, "free" in json.dumps(report)) == (75, True)
    code, report = strict_job(tmp_path, "available", "train", "--resume")
    assert (code, report["device"]) == (0, "ipu")
    assert report["eval"]["accuracy"] > 0.5
    assert len(compiled) == 2
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*.popef")} == compiled


def test_a_session_whose_ipus_were_taken_moves_to_others(monkeypatch):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    session = emulated().build(mlp(), rows(2), loss="cross_entropy", optimizer=ik.Optimizer("adam"))
    released, attach, detach = [], DeviceInfo.attach, DeviceInfo.detach
    monkeypatch.setattr(DeviceInfo, "detach", lambda info: released.append(info) or detach(info))
    monkeypatch.setattr(DeviceInfo, "attach", lambda info: info not in released and attach(info))
    for step in range(3):
        session.run(*rows(2, step))
        eager_update(model, optimizer, *rows(2, step))
        session.detach()
    assert len(set(released)) == 3
    assert_same_state(session.state_dict(), model.state_dict())


def test_a_lack_of_ipus_is_reported_as_an_administrator_would_ask(monkeypatch):
    acquire = emulator.DeviceManager.acquireAvailableDevice
    monkeypatch.setattr(
        emulator.DeviceManager,
        "tryAcquireAvailableDevice",
        lambda manager, numIpus: acquire(manager, numIpus) if numIpus <= 2 else None,
    )
    monkeypatch.setenv("IPUOF_VIPU_API_PARTITION_ID", "p7")
    with pytest.raises(ik.MachineFault) as raised:
        emulated(replicated_graph_count=8).build(mlp(), rows(2)[:1])
    facts = [
        "needed: 8",
        "free as one device: 2",
        "PARTITION_ID=p7",
        "API_HOST=(unset)",
        f"ipu_kit {ik.__version__}",
    ]
    assert [fact for fact in facts if fact not in str(raised.value)] == []


def test_a_profile_switch_that_is_off_does_not_reach_popart(monkeypatch, given_options):
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.outputExecutionProfile": false}')
    emulated().build(mlp(), rows(2)[:1])
    emulated(engine_options={"autoReport.all": "true"}).build(mlp(), rows(2)[:1])
    assert [len(options.engineOptions) for options in given_options] == [0, 2]


def test_target_options_shape_the_offline_device_and_the_key(monkeypatch, tmp_path):
    strategy, seen = emulated(cache_path=tmp_path), []
    strategy.build(mlp(), rows(2)[:1]).close()
    monkeypatch.setenv("POPLAR_TARGET_OPTIONS", '{"gatewayMode": true}')
    assert "gatewayMode" in strategy.build(mlp(), rows(2)[:1]).cache_status.reason
    monkeypatch.setattr(emulator.DeviceManager, "enumerateDevices", lambda *_, **__: [])
    monkeypatch.setattr(emulator.DeviceManager, "createOfflineIPUDevice", lambda _, given: seen.append(given))
    compile_child._offline_target(Device("offline", 2, "ipu2", emulator.__name__))
    assert seen == [{"numIPUs": 2, "ipuVersion": "ipu2", "gatewayMode": "true"}]


def test_forks_are_made_safe_before_popart_loads(tmp_path):
    (tmp_path / "popart.py").write_text("import os; print(os.environ['RDMAV_FORK_SAFE'])")
    variables = {name: value for name, value in os.environ.items() if name != "RDMAV_FORK_SAFE"}
    done = subprocess.run(
        [sys.executable, "-c", "import ipu_kit"], cwd=tmp_path, env=variables, capture_output=True
    )
    assert done.stdout.strip() == b"1"


def test_poptorch_is_given_its_flag_as_a_number(monkeypatch):
    module = types.SimpleNamespace(Options=None, inferenceModel=None, trainingModel=None)
    monkeypatch.setitem(sys.modules, "poptorch", module)
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "true")
    assert (chosen(runtime="poptorch").kind, os.environ["POPTORCH_IPU_MODEL"]) == ("ipu_model", "1")


def test_doctor_finds_a_partition_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ipuof.conf.d").mkdir()
    (tmp_path / ".ipuof.conf.d" / "p7_ipuof.conf").touch()
    (finding,) = (finding for finding in diagnose() if finding.topic == "partition")
    assert (finding.status, "p7_ipuof.conf" in finding.message) == ("ok", True)
