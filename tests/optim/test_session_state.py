"""Optimizers in a session, against the uninterrupted run in eager PyTorch."""

import numpy as np
import pytest
import torch
from support.optimizer_cases import (
    TORCH_OPTIMIZERS,
    assert_same_state,
    assert_same_weights,
    batches,
    grouped_optimizer,
    mlp,
    train_in_torch,
)
from torch import nn, optim

import ipu_kit as ik

pytestmark = pytest.mark.filterwarnings("error::ipu_kit.IpuKitWarning", "error:.*lr_scheduler.step")

SPLIT = {"micro_batch_size": 2, "accumulation_factor": 2, "replicated_graph_count": 2}
PIPELINED = {
    "micro_batch_size": 2,
    "accumulation_factor": 4,
    "enable_pipelining": True,
    "scopes": {"2": {"ipu": 1}},
}


def build(model, optimizer, **options):
    strategy = ik.IpuStrategy(device="emulator", **options)
    return strategy.build(model, batches(1)[0], loss=nn.MSELoss(), optimizer=optimizer)


def train_in_session(session, data, scheduler=None):
    for x, y in data:
        session.run(x, y)
        if scheduler:
            scheduler.step()


def scheduled(name):
    """OneCycle moves the momentum, or the first beta, along with the rate."""
    model = mlp()
    optimizer = grouped_optimizer(name, model)
    has_momentum = bool(optimizer.defaults.get("momentum") or optimizer.defaults.get("betas"))
    rates = [group["lr"] for group in optimizer.param_groups]
    return model, optimizer, optim.lr_scheduler.OneCycleLR(optimizer, rates, 12, cycle_momentum=has_momentum)


@pytest.mark.parametrize(("before", "options"), [(0, {}), (3, {**SPLIT, "loss_scaling": 256.0})])
@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_torch_to_session_to_torch(name, before, options):
    data = batches(9)
    reference, original, schedule = scheduled(name)
    train_in_torch(reference, original, data, schedule)
    model, optimizer, scheduler = scheduled(name)
    train_in_torch(model, optimizer, data[:before], scheduler)
    with build(model, optimizer, **options) as session:
        train_in_session(session, data[before:6], scheduler)
        session.sync()
    train_in_torch(model, optimizer, data[6:], scheduler)
    assert_same_weights(model, reference)
    assert_same_state(optimizer.state_dict(), original.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["adamw", "adamax", "rmsprop_momentum"])
def test_torch_state_dicts_cross_both_ways_beyond_step_1000(name):
    data, reference = batches(7), mlp()
    original = grouped_optimizer(name, reference)
    train_in_torch(reference, original, data[:3])
    for slots in original.state.values():
        slots["step"] += 1200
    original.param_groups[0]["lr"] = 0.01
    model = mlp()
    model.load_state_dict(reference.state_dict())
    with build(model, grouped_optimizer(name, model), micro_batch_size=8, batches_per_step=2) as session:
        session.load_optimizer_state_dict(original.state_dict(), "torch")
        session.run(*(torch.cat(rows) for rows in zip(*data[3:5])))
        model.load_state_dict(session.state_dict())
        optimizer = grouped_optimizer(name, model)
        optimizer.load_state_dict(session.optimizer_state_dict("torch"))
    train_in_torch(model, optimizer, data[5:])
    train_in_torch(reference, original, data[3:])
    assert_same_weights(model, reference)
    assert [slots["step"] for slots in optimizer.state.values()] == [1207] * 4


@pytest.mark.parametrize("format", ["popart", "poptorch", "paddle"])
@pytest.mark.parametrize("name", ["momentum", "adam"])
def test_state_moves_between_sessions_with_other_loss_scales(name, format):
    data, reference, model = batches(6), mlp(), mlp()
    train_in_torch(reference, grouped_optimizer(name, reference), data)
    with build(model, grouped_optimizer(name, model), loss_scaling=64.0) as session:
        train_in_session(session, data[:3])
        state = session.optimizer_state_dict(format)
        session.sync()
    with build(model, grouped_optimizer(name, model), **PIPELINED) as session:
        session.load_optimizer_state_dict(state, format)
        train_in_session(session, data[3:])
        session.sync()
    assert_same_weights(model, reference)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {**SPLIT, "loss_scaling": 128.0},
        PIPELINED,
        {**SPLIT, "popart_options": {"meanAccumulationAndReplicationReductionStrategy": "Running"}},
    ],
)
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_clipping_equals_torchs(name, options):
    data, reference, unclipped, model = batches(5), mlp(), mlp(), mlp()
    train_in_torch(reference, grouped_optimizer(name, reference), data, max_grad_norm=0.5)
    train_in_torch(unclipped, grouped_optimizer(name, unclipped), data)
    assert (reference[0].weight - unclipped[0].weight).abs().max() > 1e-3
    with build(model, grouped_optimizer(name, model), max_grad_norm=0.5, **options) as session:
        train_in_session(session, data)
        session.sync()
    assert_same_weights(model, reference)


def test_a_named_optimizer_has_groups_takes_changes_and_continues_after_sync():
    data, reference, model = batches(4), mlp(), mlp()
    original = grouped_optimizer("adamw", reference)
    groups = [{"params": ["**.bias"], "weight_decay": 0, "lr": 0.03}]
    optimizer = ik.Optimizer("adamw", lr=0.02, weight_decay=0.1, groups=groups)
    for part in (data[:2], data[2:]):
        with build(model, optimizer) as session:
            for each in (original, optimizer):
                each.param_groups[1]["weight_decay"] *= 2
            train_in_session(session, part)
            session.sync()
        train_in_torch(reference, original, part)
    assert_same_weights(model, reference)


def test_dampening_is_exact_after_a_first_step_in_torch():
    data, reference, model = batches(4), mlp(), mlp()
    original, optimizer = (
        optim.SGD(m.parameters(), 0.1, momentum=0.9, dampening=0.3) for m in (reference, model)
    )
    train_in_torch(reference, original, data)
    train_in_torch(model, optimizer, data[:1])
    with pytest.warns(ik.IpuKitWarning, match="dampening"), build(model, optimizer) as session:
        train_in_session(session, data[1:])
        session.sync()
    assert_same_weights(model, reference)


def test_state_of_a_sharded_weight_is_whole():
    data, reference, model = batches(6), mlp(), mlp()
    original, optimizer = grouped_optimizer("adamw", reference), grouped_optimizer("adamw", model)
    train_in_torch(reference, original, data)
    train_in_torch(model, optimizer, data[:3])
    with build(model, optimizer, mesh=[2], scopes={"0": {"shard": {"weight": [-1, 0]}}}) as session:
        train_in_session(session, data[3:])
        assert_same_state(session.optimizer_state_dict("torch"), original.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["momentum", "adamw", "adadelta"])
def test_half_state_stays_close_to_torchs(name):
    data, reference, model = batches(6), mlp(), mlp()
    train_in_torch(reference, grouped_optimizer(name, reference), data)
    optimizer = grouped_optimizer(name, model)
    train_in_torch(model, optimizer, data[:3])
    with build(model, optimizer, enable_fp16=True, loss_scaling=64.0, accl1_type="FLOAT16") as session:
        train_in_session(session, data[3:])
        assert session.optimizer_state_dict("popart")["Accl1___0.bias"].dtype == np.float16
        session.sync()
    assert_same_weights(model, reference, 2e-3)


def test_without_bias_correction_the_steps_are_still_counted():
    model, (x, y) = mlp(), batches(1)[0]
    before = model[2].bias.detach().clone()
    (gradient,) = torch.autograd.grad(nn.functional.mse_loss(model(x), y), model[2].bias)
    optimizer = optim.Adam(model.parameters(), lr=0.1, betas=(0.5, 0.99))
    with build(model, optimizer, use_no_bias_optimizer=True) as session:
        session.run(x, y)
        session.sync()
    torch.testing.assert_close(model[2].bias.data, before - 0.1 * 0.5 / 0.01**0.5 * gradient.sign())
    assert optimizer.state[model[2].bias]["step"] == 1


def test_a_refused_state_leaves_the_session_as_it_was():
    model = mlp()
    with build(model, grouped_optimizer("adam", model)) as session:
        train_in_session(session, batches(2))
        before = session.optimizer_state_dict("popart")
        damaged = {key: array + 1 for key, array in before.items() if key != "Accl2___2.bias"}
        with pytest.raises(ik.CheckpointError, match=r"missing: 'Accl2___2\.bias'"):
            session.load_optimizer_state_dict(damaged, "popart")
        np.testing.assert_equal(session.optimizer_state_dict("popart"), before)
