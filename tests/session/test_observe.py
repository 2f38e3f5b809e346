import copy
import warnings

import pytest
import torch
from support.small_models import assert_same_state, emulated, mlp, rows
from torch import nn

import ipu_kit as ik

PIPELINE = {"enable_pipelining": True, "accumulation_factor": 3, "scopes": {"blocks.1": {"ipu": 1}}}


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, weight_decay=0.1)


def momentum(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


@pytest.mark.parametrize(
    ("make", "options", "on_host"),
    [
        (adamw, {}, False),
        (adamw, {"batches_per_step": 2, "replicated_graph_count": 2, "loss_scaling": 64}, False),
        (adamw, {**PIPELINE, "replicated_graph_count": 2, "max_grad_norm": 0.05}, False),
        (sgd, {**PIPELINE, "loss_scaling": 8}, False),
        (sgd, {"accumulation_factor": 2, "replicated_graph_count": 2, "gradient_reduction": "sum"}, False),
        (adamw, {**PIPELINE, "batches_per_step": 2}, True),
        (momentum, {"accumulation_factor": 2, "loss_scaling": 8}, True),
        (torch.optim.RMSprop, {"scopes": {"embed": {"shard": {"weight": [0, -1]}}}, "mesh": [2]}, True),
    ],
)
def test_gradients_and_their_norm_are_eager_pytorchs(make, options, on_host):
    model, reference, strategy = mlp(), mlp(), emulated(micro_batch_size=2, **options)
    observe, optimizer = ["grad_norm", "grad:embed.weight", "blocks.1"], make(reference.parameters())
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        session = strategy.build(
            model, rows(2), loss="cross_entropy", optimizer=make(model.parameters()), observe=observe
        )
    assert any("crosses to the host" in str(warning.message) for warning in heard) == on_host
    x, y = rows(session.samples_per_step)
    result, updates = session.run(x, y), session.updates_per_run
    for update, (some_x, some_y) in enumerate(zip(x.chunk(updates), y.chunk(updates))):
        hidden = reference.blocks[:2](reference.embed(some_x))
        factor = len(some_x) / 2 if strategy.gradient_reduction == "sum" else 1
        optimizer.zero_grad()
        (nn.functional.cross_entropy(reference(some_x), some_y) * factor).backward()
        torch.testing.assert_close(result["blocks.1"].chunk(updates)[update], hidden)
        torch.testing.assert_close(result["grad:embed.weight"][update], reference.embed.weight.grad)
        norm = nn.utils.clip_grad_norm_(reference.parameters(), strategy.max_grad_norm or 1e9)
        torch.testing.assert_close(result["grad_norm"][update], norm)
        optimizer.step()
    assert_same_state(session.state_dict(), reference.state_dict(), 1e-4)


@pytest.mark.parametrize("loss_scaling", [256, "auto"])
def test_fp16_gradients_come_without_the_loss_scale(loss_scaling):
    model, (x, y) = mlp(), rows(8)
    strategy = emulated(
        micro_batch_size=4, accumulation_factor=2, enable_fp16=True, loss_scaling=loss_scaling
    )
    arguments = {"loss": "cross_entropy", "observe": ["grad_norm", "grad:head.bias"]}
    with strategy.build(model, (x, y), optimizer=adamw(model.parameters()), **arguments) as session:
        result = session.run(x, y)
    nn.functional.cross_entropy(model(x), y).backward()
    torch.testing.assert_close(result["grad:head.bias"][0], model.head.bias.grad, atol=2e-3, rtol=0)
    assert result["grad_norm"].item() == pytest.approx(
        nn.utils.clip_grad_norm_(model.parameters(), 1e9).item(), 1e-2
    )


@pytest.mark.parametrize(
    ("name", "trains", "text"),
    [
        ("block.1", True, "blocks.1"),
        ("grad:head.wieght", True, "head.weight"),
        ("grad_norm", False, "inference session"),
    ],
)
def test_check_lists_what_cannot_be_observed(name, trains, text):
    model = mlp()
    optimizer = adamw(model.parameters()) if trains else None
    (problem,) = emulated().check(model, rows(2), loss="cross_entropy", optimizer=optimizer, observe=[name])
    assert text in str(problem)


@pytest.mark.parametrize("make", [adamw, sgd, momentum])
def test_a_variable_loss_scale_changes_no_update_and_is_saved(make, tmp_path):
    model, reference, (x, y) = mlp(), mlp(), rows(4)
    strategy = emulated(micro_batch_size=2, accumulation_factor=2, loss_scaling=4, variable_loss_scaling=True)
    optimizer = make(reference.parameters())
    arguments = {"loss": "cross_entropy", "observe": ["grad:head.bias"]}
    with strategy.build(model, (x, y), optimizer=make(model.parameters()), **arguments) as session:
        for scale in (4, 1024, 16):
            session.loss_scaling = scale
            optimizer.zero_grad()
            nn.functional.cross_entropy(reference(x), y).backward()
            optimizer.step()
            torch.testing.assert_close(session.run(x, y)["grad:head.bias"][0], reference.head.bias.grad)
        assert_same_state(session.state_dict(), reference.state_dict())
        session.save(tmp_path / "saved")
        session.loss_scaling = 2
        session.load(tmp_path / "saved")
        assert session.loss_scaling == 16
    session = emulated().build(model, (x, y), optimizer=make(model.parameters()), **arguments)
    with pytest.raises(ik.ConfigError, match="variable_loss_scaling"):
        session.loss_scaling = 2


def test_weights_alone_load_under_another_optimizer(tmp_path):
    model, (x, y) = mlp(), rows(4)
    with emulated().build(
        model, (x, y), loss="cross_entropy", optimizer=adamw(model.parameters())
    ) as session:
        session.run(x, y)
        session.save(tmp_path / "saved")
        trained = copy.deepcopy(session.state_dict())
    with emulated().build(model, (x, y), loss="cross_entropy", optimizer=sgd(model.parameters())) as session:
        with pytest.raises(ik.CheckpointError, match="weights_only=True"):
            session.load(tmp_path / "saved")
        session.load(tmp_path / "saved", weights_only=True)
        assert session.step == 0
        assert_same_state(session.state_dict(), trained, 0)
