"""What keeps a session's results safe: threads, weights that are not finite, resuming, and the host's memory."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.small_models import Forward, emulated, mlp, rows
from torch import nn

import ipu_kit as ik
from ipu_kit.session.checkpoint import read_checkpoint


def test_threads_take_turns_and_each_save_holds_one_step(tmp_path):
    strategy, batch = emulated(micro_batch_size=2, accumulation_factor=2), rows(4)
    serial, shared = (
        strategy.build(mlp(), batch, loss="cross_entropy", optimizer=ik.Optimizer("adamw")) for _ in range(2)
    )
    expected = [serial.state_dict()]
    for _ in range(24):
        serial.run(*batch)
        expected.append(serial.state_dict())

    def work(index):
        shared.run(*batch)
        if index % 6 == 0:
            shared.save(tmp_path / str(index))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(24)))
    torch.testing.assert_close(shared.state_dict(), expected[-1], rtol=0, atol=0)
    for saved in map(read_checkpoint, tmp_path.iterdir()):
        torch.testing.assert_close(saved.weights, expected[saved.meta["step"]], rtol=0, atol=0)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_weights_that_are_not_finite_are_named_each_time(tmp_path, value):
    x = torch.ones(2, 3)
    with emulated().build(nn.Linear(3, 3), (x, x), loss="mse", optimizer=ik.Optimizer("sgd")) as session:
        session.run(x, x * value)
        for call in (session.sync, session.sync, session.state_dict, lambda: session.save(tmp_path)):
            with pytest.warns(ik.IpuKitWarning, match="'weight'.*not finite"):
                call()


@pytest.mark.filterwarnings("error")
def test_a_mask_may_be_infinite():
    model = Forward(lambda m, x: (x + m.mask).softmax(1))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    with emulated().build(model, (torch.ones(1, 2),)) as session:
        assert session.state_dict()["mask"].tolist() == [0, -math.inf]


@pytest.mark.parametrize("accumulation", [1, 3])
def test_automatic_loss_scaling_keeps_its_place_in_the_period(tmp_path, accumulation):
    strategy = emulated(
        micro_batch_size=2,
        accumulation_factor=accumulation,
        enable_fp16=True,
        loss_scaling="auto",
        popart_options={"automaticLossScalingSettings.updatePeriod": 3},
    )
    factors = []
    for step in range(7):
        with strategy.build(mlp(), rows(2), loss="cross_entropy", optimizer=ik.Optimizer("sgd")) as session:
            if step:
                session.load(tmp_path)
            session.detach()
            session.run(*rows(2 * accumulation))
            session.save(tmp_path)
        factors.append(read_checkpoint(tmp_path).meta["device_state"]["loss_scale_factor"])
    assert factors == [2, 2, 2, 4, 4, 4, 8]


def test_a_model_with_external_weights_runs_and_saves_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr("ipu_kit.graph.onnx_export.INLINE_LIMIT", 0)
    monkeypatch.setattr("ipu_kit.session.weights._VALUES_IN_A_PART", 20)
    x, first = rows(2)[0], mlp()
    second = copy.deepcopy(first)
    with torch.no_grad(), emulated().build(first, (x,)) as session:
        for parameter in second.parameters():
            parameter.normal_()
        session.save(tmp_path)
        torch.testing.assert_close(load_file(tmp_path / "weights.safetensors"), first.state_dict())
        session.load_state_dict(second.state_dict())
        expected = second(x)
        for tensor in [*second.parameters(), *session.state_dict().values()]:
            tensor.zero_()  # The session shares no memory with either.
        torch.testing.assert_close(session.run(x)["output"], expected)
        session.load(tmp_path)
        (tmp_path / "weights.safetensors").write_bytes(b"")
        torch.testing.assert_close(session.run(x)["output"], first(x))


@pytest.mark.parametrize("option", ["micro_batch_size", "batches_per_step"])
def test_a_size_that_cannot_work_is_a_config_error(option):
    strategy = emulated(**{option: 2 * 10**9})
    (problem,) = strategy.check(nn.ReLU(), (torch.ones(2, 999),))
    assert problem.kind == "config" and option in str(problem) and "GB" in problem.message
    with pytest.raises(ik.ConfigError, match=option):
        strategy.build(nn.ReLU(), (torch.ones(2, 999),))


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_host_memory_is_called_that(allocate, monkeypatch):
    (problem,) = emulated().check(Forward(lambda m, x: x + allocate(2**50)[0]), rows(2)[:1])
    assert problem.kind == "memory" and "host ran out of memory" in problem.message
    with emulated().build(mlp(), rows(2)[:1]) as session:
        monkeypatch.setattr("ipu_kit.emulator.engine.Program.run", lambda *_: allocate(2**50))
        with pytest.raises(ik.ModelError, match="host ran out of memory"):
            session.run(rows(2)[0])
