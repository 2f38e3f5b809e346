"""Devices, progress, the cache and faults under PopTorch."""

import sys
import threading

import pytest
import torch
from support.poptorch_host import installed, native_error, on_poptorch
from support.small_models import Forward, mlp, rows

import ipu_kit as ik
from ipu_kit.errors import MachineFault

X = rows(2)[:1]


@pytest.fixture
def poptorch():
    with installed() as module:
        yield module


@pytest.fixture
def machine(poptorch):
    return poptorch.machine


def test_without_the_sdk_the_emulator_stands_in_and_says_so():
    model = mlp()
    with pytest.warns(ik.IpuKitWarning, match="Using the emulator.*`poptorch` module is not installed"):
        session = on_poptorch().build(model, X)
    assert session.device.kind == "emulator"
    torch.testing.assert_close(session.run(*X)["output"], model(*X))
    with pytest.raises(ik.DeviceError, match="needs the Poplar SDK"):
        on_poptorch(device="ipu").build(model, X)


def test_without_hardware_the_ipu_model_is_used(machine):
    machine.ipus = 0
    model = mlp()
    with pytest.warns(ik.IpuKitWarning, match="Using the IPU Model"):
        session = on_poptorch().build(model, X)
    session.detach()
    torch.testing.assert_close(session.run(*X)["output"], model(*X))
    assert machine.executors[-1].options.toDict()["use_model"]


def test_progress_rises_and_ends_at_the_total(machine):
    heard = []
    on_poptorch(compilation_progress_logger=lambda done, total: heard.append(done)).build(mlp(), X)
    assert heard == [0, 3, 40, 41, 99, 100]


def test_running_out_of_memory_is_no_success(poptorch, machine):
    machine.compile_error, heard = (
        native_error(poptorch.Error, "Out of memory on tile 3", "popart_exception"),
        [],
    )
    with pytest.raises(ik.DeviceError, match=r"(?s)tile 3.*micro_batch_size"):
        on_poptorch(compilation_progress_logger=lambda done, total: heard.append(done)).build(mlp(), X)
    assert heard[-1] == 99 and machine.taken == 0


def test_a_stall_is_announced(machine):
    machine.compile_seconds = 0.6
    with pytest.warns(ik.IpuKitWarning, match="stalled at 40%"):
        on_poptorch(compile_stall_warning=0.1).build(mlp(), X)


def test_an_offline_compile_serves_a_later_run_but_not_another_constant(machine, tmp_path):
    def build(factor, lr, **options):
        model = Forward(lambda self, x: self.net(x) * factor, net=mlp())
        strategy = on_poptorch(cache_path=str(tmp_path), **options)
        return strategy.build(model, rows(2), loss="cross_entropy", optimizer=ik.Optimizer("adam", lr=lr))

    assert not build(2, 0.1, device="offline").cache_status.hit
    assert machine.taken == 0
    assert build(2, 0.2).cache_status.hit
    assert "constants" in build(3, 0.2).cache_status.reason
    assert [executor.was_cached for executor in machine.executors] == [False, True, False]


def test_busy_ipus_are_waited_for(machine, monkeypatch):
    def take_all_for_a_moment():
        machine.taken = machine.ipus
        threading.Timer(0.1, setattr, (machine, "taken", 0)).start()

    monkeypatch.setattr("ipu_kit.host.hardware._RETRY_SECONDS", 0.01)
    model = mlp()
    strategy = on_poptorch(attach_timeout=30)
    strategy.compilation_progress_logger = lambda done, total: done or take_all_for_a_moment()
    with strategy.build(model, X) as session:
        session.detach()
        take_all_for_a_moment()
        torch.testing.assert_close(session.run(*X)["output"], model(*X))


def test_a_session_outlives_a_wait_in_vain(machine):
    model = mlp()
    with on_poptorch().build(model, X) as session:
        session.detach()
        machine.taken = machine.ipus
        with pytest.raises(MachineFault, match="attach_timeout"):
            session.run(*X)
        machine.taken = 0
        torch.testing.assert_close(session.run(*X)["output"], model(*X))


def test_without_popart_sessions_still_take_turns_but_cannot_wait(machine):
    del sys.modules["popart"]
    machine.ipus, model = 1, mlp()
    with on_poptorch().build(model, X) as first, on_poptorch().build(model, X) as second:
        torch.testing.assert_close(first.run(*X), second.run(*X))
    machine.taken = 1
    with pytest.warns(ik.IpuKitWarning, match="attach_timeout has no effect"), pytest.raises(MachineFault):
        on_poptorch(attach_timeout=5).build(model, X)


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("RecoverableError", "poplar_recoverable_runtime_error", MachineFault),
        ("UnrecoverableError", "poplar_unrecoverable_runtime_error", MachineFault),
        ("Error", "poplar_application_runtime_error", ik.ModelError),
        ("Error", "poplibs_exception", ik.DeviceError),
    ],
)
def test_errors_are_sorted_and_keep_their_text(poptorch, machine, name, kind, expected):
    machine.step_error = native_error(getattr(poptorch, name), "tile 7 excepted", kind)
    with on_poptorch().build(mlp(), X) as session, pytest.raises(expected, match="tile 7 excepted") as caught:
        session.run(*X)
    assert caught.type is expected
