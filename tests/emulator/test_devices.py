"""Devices, the engine cache, saved executables and the progress log."""

import logging
import re

import numpy as np
import pytest
from support.popart_models import (
    assert_same,
    batches,
    initial_weights,
    read,
    run,
    training_session,
    two_layers,
)

import ipu_kit.emulator as popart

MANAGER = popart.DeviceManager()


def sgd(rate=0.01, const=False):
    return popart.SGD({"defaultLearningRate": (rate, const)})


@pytest.fixture
def cache(tmp_path):
    return {"enableEngineCaching": True, "cachePath": str(tmp_path)}


def test_device_requests_are_checked():
    for request in (
        lambda: MANAGER.acquireAvailableDevice(3),
        lambda: MANAGER.acquireAvailableDevice(connectionType=popart.DeviceConnectionType.Never),
        lambda: MANAGER.createIpuModelDevice({"numIpus": 2}),
        lambda: MANAGER.createOfflineIPUDevice({}).attach(),
    ):
        with pytest.raises(popart.popart_exception):
            request()
    assert MANAGER.createIpuModelDevice({"numIPUs": "3"}).tilesPerIPU == 4


def test_a_device_is_acquired_by_id_once():
    with MANAGER.acquireDeviceById(1) as device:
        assert device.numIpus == 2 and MANAGER.tryAcquireDeviceById(1) is None
    assert MANAGER.tryAcquireDeviceById(1) is not None


def test_a_detach_loses_the_device_state():
    device = MANAGER.acquireAvailableDevice(connectionType=popart.DeviceConnectionType.OnDemand)
    session = training_session(sgd(), device=device)
    run(session, batches())
    device.detach()
    with pytest.raises(popart.poplar_runtime_error, match="detached"):
        run(session, batches())
    session.loadEngineAndConnectStreams()
    with pytest.raises(popart.NotEmulatedError, match="not on the device"):
        run(session, batches())
    session.weightsFromHost()
    assert device.isAttached
    assert_same(read(session), initial_weights(), 0)


def test_sessions_on_one_device_take_turns():
    device = MANAGER.acquireAvailableDevice()
    first, second = (training_session(sgd(), device=device) for _ in range(2))
    expected = run(second, batches())
    with pytest.raises(popart.NotEmulatedError, match="not on the device"):
        run(first, batches())
    first.weightsFromHost()
    assert_same(run(first, batches()), expected, 0)


def test_an_offline_compilation_is_a_hit_on_hardware(cache, tmp_path, caplog):
    offline = MANAGER.createOfflineIpuFromDeviceInfo(MANAGER.acquireAvailableDevice())
    compiler = training_session(sgd(), device=offline, prepare=False, **cache)
    compiler.prepareDevice(False)
    with pytest.raises(popart.popart_runtime_error, match="offline"):
        run(compiler, batches())
    (entry,) = tmp_path.iterdir()
    assert re.fullmatch(r"\d+\.popef", entry.name)

    weights = {name: value + 1 for name, value in initial_weights().items()}
    session = training_session(sgd(0.5), two_layers(weights=weights), prepare=False, **cache)
    with pytest.raises(popart.popart_runtime_error, match="prepareDevice first"):
        session.initAnchorArrays()
    with caplog.at_level(logging.INFO, "ipu_kit.emulator.devicex"):
        session.prepareDevice()
    session.weightsFromHost()
    assert caplog.messages == ["Compilation 100% complete"]
    assert_same(read(session), weights, 0)


def test_a_hit_keeps_stale_constants(cache):
    old, stale = (
        run(training_session(sgd(), two_layers(offset=offset), **cache), batches()) for offset in (0, 1)
    )
    fresh = run(training_session(sgd(), two_layers(offset=1)), batches())
    assert_same(stale, old, 0)
    assert not np.allclose(*stale.values(), *fresh.values())


def test_what_misses_and_what_does_not_cache(cache, tmp_path):
    training_session(sgd(), device=MANAGER.createIpuModelDevice({}), **cache)
    assert not list(tmp_path.iterdir())
    training_session(sgd(), **cache)
    training_session(sgd(0.1, const=True), **cache)
    training_session(sgd(0.2, const=True), **cache)
    training_session(sgd(), accumulation=2, **cache)
    training_session(sgd(), two_layers(dropout=0.1), **cache)
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"\x01"]
)
def test_a_damaged_entry_is_an_error(cache, tmp_path, damage):
    training_session(sgd(), **cache)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.raises(popart.popart_runtime_error, match="Delete it"):
        training_session(sgd(), **cache)


def test_an_exported_executable_fits_only_its_own_session(tmp_path):
    training_session(sgd(), prepare=False).compileAndExport(str(tmp_path))
    path, session = (
        str(tmp_path / "executable.popef"),
        training_session(sgd(), two_layers(offset=1), prepare=False),
    )
    session.loadExecutable(path)
    session.prepareDevice()
    session.weightsFromHost()
    assert_same(run(session, batches()), run(training_session(sgd()), batches()), 0)
    with pytest.raises(popart.popart_exception, match="another model"):
        training_session(sgd(), accumulation=2, prepare=False).loadExecutable(path)


def test_progress_lines_have_poparts_format(capsys):
    training_session(sgd())
    assert not capsys.readouterr().err
    popart.getLogger("devicex").setLevel("INFO")
    try:
        training_session(sgd())
    finally:
        popart.getLogger().setLevel("WARN")
    line = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z popart:devicex \d+\.\d+ I: Compilation (\d+)% complete"
    percents = [int(re.fullmatch(line, text)[1]) for text in capsys.readouterr().err.splitlines()]
    assert len(percents) > 3 and percents == sorted(set(percents)) and percents[-1] == 100
