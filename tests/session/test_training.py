import copy
import random
import warnings

import numpy as np
import pytest
import torch
from support.small_models import Forward, assert_same_state, eager_update, emulated, mlp, rows
from torch import nn

import ipu_kit as ik

PLACEMENTS = [
    {},
    {"blocks.1": {"ipu": 1}},
    {"blocks.0": {"ipu": 1}, "head": {"ipu": 0}},
    {"blocks.0": {"ipu": 1}, "blocks.2": {"ipu": 2}},
]
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
    lambda parameters: torch.optim.Adam(parameters, lr=0.01, weight_decay=0.01),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
]


@pytest.mark.parametrize("seed", range(12))
def test_weights_equal_eager_pytorchs_at_the_same_global_batch(seed):
    draw = random.Random(seed)
    scopes = PLACEMENTS[seed % len(PLACEMENTS)]
    pipelined = bool(scopes) and seed < 8
    strategy = emulated(
        micro_batch_size=draw.randint(1, 4),
        accumulation_factor=draw.randint(1, 3) + (2 * len(scopes) if pipelined else 0),
        replicated_graph_count=draw.randint(1, 3),
        batches_per_step=draw.randint(1, 3),
        enable_pipelining=pipelined,
        scopes=scopes,
    )
    model, reference = mlp(seed), mlp(seed)
    optimizer, reference_optimizer = (OPTIMIZERS[seed % 3](m.parameters()) for m in (model, reference))
    with strategy.build(model, rows(2), loss=nn.CrossEntropyLoss(), optimizer=optimizer) as session:
        for step in range(3):
            x, y = rows(session.samples_per_step, seed=step)
            losses = session.run(x, y)["loss"].reshape(session.updates_per_run, -1).mean(1)
            batches = zip(x.chunk(session.updates_per_run), y.chunk(session.updates_per_run))
            expected = [eager_update(reference, reference_optimizer, *batch) for batch in batches]
            np.testing.assert_allclose(losses, expected, atol=1e-5)
        assert_same_state(session.state_dict(), reference.state_dict())
        assert session.step == 3 * strategy.batches_per_step


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_torch_then_a_session_then_torch_equals_torch_under_a_scheduler(make_optimizer):
    def start():
        model = mlp()
        optimizer = make_optimizer(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)

    def eager(model, optimizer, scheduler, steps):
        for step in steps:
            eager_update(model, optimizer, *rows(8, step))
            scheduler.step()

    reference = start()
    eager(*reference, range(9))
    model, optimizer, scheduler = start()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        eager(model, optimizer, scheduler, range(3))
        strategy = emulated(micro_batch_size=2, accumulation_factor=4)
        with strategy.build(model, rows(2), loss="cross_entropy", optimizer=optimizer) as session:
            for step in range(3, 6):
                session.run(*rows(8, step))
                scheduler.step()
            session.sync()
        eager(model, optimizer, scheduler, range(6, 9))
    assert_same_state(model.state_dict(), reference[0].state_dict())


def test_batch_norm_follows_each_micro_batch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 3))
    reference = copy.deepcopy(model)
    optimizer, reference_optimizer = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, reference))
    strategy = emulated(
        micro_batch_size=4, accumulation_factor=3, enable_pipelining=True, scopes={"3": {"ipu": 1}}
    )
    with strategy.build(model, rows(4), loss="cross_entropy", optimizer=optimizer) as session:
        for step in range(3):
            x, y = rows(12, step)
            session.run(x, y)
            reference_optimizer.zero_grad()
            for part_x, part_y in zip(x.chunk(3), y.chunk(3)):
                (nn.functional.cross_entropy(reference(part_x), part_y) / 3).backward()
            reference_optimizer.step()
        session.sync()
    assert_same_state(model.state_dict(), reference.state_dict())


def dropped_out(seed, steps=2):
    model = Forward(
        lambda m, x: {"kept": m.drop(x), "loss": m.fc(x).mean()}, drop=nn.Dropout(0.25), fc=nn.Linear(500, 1)
    )
    strategy = emulated(micro_batch_size=4, replicated_graph_count=2, random_seed=seed)
    ones = torch.ones(8, 500)
    with strategy.build(model, (ones,), optimizer=ik.Optimizer("sgd", lr=0.1), outputs=["kept"]) as session:
        return torch.stack([session.run(ones)["kept"] for _ in range(steps)])


def test_dropout_is_scaled_and_differs_between_steps_and_replicas():
    kept = dropped_out(seed=0)
    assert kept.unique().tolist() == pytest.approx([0, 1 / 0.75])
    assert (kept == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert not torch.equal(kept[0], kept[1])
    assert not torch.equal(kept[0, :4], kept[0, 4:])


def test_the_same_seed_gives_the_same_run():
    assert torch.equal(dropped_out(seed=0), dropped_out(seed=0))
    assert not torch.equal(dropped_out(seed=0), dropped_out(seed=1))


def test_torchs_seed_covers_a_session_with_none():
    runs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append(dropped_out(seed=None))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])


def test_frozen_parameters_and_those_left_out_of_the_optimizer_stay():
    model, reference = mlp(), mlp()
    for m in (model, reference):
        m.blocks[1].requires_grad_(False)
    optimizer, reference_optimizer = (
        torch.optim.AdamW([*m.embed.parameters(), *m.blocks.parameters()], weight_decay=0.5)
        for m in (model, reference)
    )
    with emulated().build(model, rows(4), loss="cross_entropy", optimizer=optimizer) as session:
        session.run(*rows(4))
        eager_update(reference, reference_optimizer, *rows(4))
        assert_same_state(session.state_dict(), reference.state_dict())


def test_a_comparison_of_activations_passes_no_gradient():
    def gated(m, x):
        hidden = m.fc(x)
        return hidden * (hidden > hidden.mean()).float()

    torch.manual_seed(0)
    model = Forward(gated, fc=nn.Linear(6, 3))
    reference = copy.deepcopy(model)
    with emulated().build(
        model, rows(4), loss="cross_entropy", optimizer=ik.Optimizer("sgd", lr=1.0)
    ) as session:
        session.run(*rows(4))
        eager_update(reference, torch.optim.SGD(reference.parameters(), lr=1.0), *rows(4))
        assert_same_state(session.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("name", "function", "target"),
    [
        ("mse", nn.functional.mse_loss, torch.linspace(-1, 1, 12).reshape(4, 3)),
        ("l1", nn.functional.l1_loss, torch.linspace(-1, 1, 12).reshape(4, 3)),
        ("bce_with_logits", nn.functional.binary_cross_entropy_with_logits, torch.eye(4, 3)),
        ("nll", nn.functional.nll_loss, torch.tensor([0, 2, -100, 1])),
        ("cross_entropy", nn.functional.cross_entropy, torch.tensor([0, 2, -100, 1])),
    ],
)
def test_named_losses_are_torchs(name, function, target):
    model, x = mlp(), rows(4)[0]
    with emulated().build(model, (x, target), loss=name, optimizer=ik.Optimizer("sgd", lr=1.0)) as session:
        loss, trained = session.run(x, target)["loss"], session.state_dict()
    expected = function(model(x), target)
    expected.backward()
    torch.testing.assert_close(loss, expected.detach().reshape(1))
    assert_same_state(trained, {key: value.detach() - value.grad for key, value in model.named_parameters()})


def test_a_micro_batch_of_ignored_targets_adds_zero():
    model, (x, y) = mlp(), rows(4)
    y[:2] = -100
    strategy = emulated(micro_batch_size=2, accumulation_factor=2)
    with strategy.build(
        model, (x, y), loss="cross_entropy", optimizer=ik.Optimizer("sgd", lr=1.0)
    ) as session:
        assert session.run(x, y)["loss"][0] == 0
        eager_update(model, torch.optim.SGD(model.parameters(), lr=0.5), x[2:], y[2:])
        assert_same_state(session.state_dict(), model.state_dict())


def test_a_loss_that_no_trained_weight_reaches_is_refused():
    model = Forward(lambda m, x: m.fc(x).detach(), fc=nn.Linear(6, 3))
    with pytest.raises(ik.ModelError, match="no weight that is trained"):
        emulated().build(model, rows(2), loss="cross_entropy", optimizer=ik.Optimizer("sgd"))


def test_a_batch_norm_that_nothing_depends_on_is_warned_of():
    model = Forward(
        lambda m, x: {"logits": m.head(x), "extra": m.norm(x)}, head=nn.Linear(6, 3), norm=nn.BatchNorm1d(6)
    )
    arguments = {"loss": "cross_entropy", "optimizer": ik.Optimizer("sgd")}
    with pytest.warns(ik.IpuKitWarning, match="running statistics of 'norm'"):
        emulated().build(model, rows(4), **arguments).close()
    with emulated().build(model, rows(4), outputs=["extra"], **arguments) as session:
        session.run(*rows(4))
        model(rows(4)[0])
        torch.testing.assert_close(session.state_dict()["norm.running_mean"], model.norm.running_mean)


def test_automatic_loss_scaling_accepts_fp16_that_the_model_brings():
    arguments = {"loss": "cross_entropy", "optimizer": ik.Optimizer("sgd")}
    x, y = rows(4)
    strategy = emulated(loss_scaling="auto")
    assert strategy.check(mlp().half(), (x.half(), y), **arguments) == []
    (problem,) = strategy.check(mlp(), (x, y), **arguments)
    assert "nothing is in fp16" in problem.message


def test_edits_to_the_model_that_the_session_cannot_see_draw_a_warning():
    model, batch = mlp(), rows(4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with emulated().build(model, batch, loss="cross_entropy", optimizer=optimizer) as session:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            session.run(*batch)
            session.sync()
            model.load_state_dict(mlp().state_dict())
            session.load_state_dict(model.state_dict())
            session.run(*batch)
        for notice in (lambda: session.run(*batch), session.sync):
            model.load_state_dict(mlp().state_dict())
            with pytest.warns(ik.IpuKitWarning, match="changed after the session took them"):
                notice()


def test_a_schedulers_state_survives_in_extra(tmp_path):
    def scheduled():
        optimizer = torch.optim.SGD(mlp().parameters(), lr=1.0)
        return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], gamma=0.5)

    with emulated().build(mlp(), rows(4)[:1]) as session:
        session.save(tmp_path, extra={"scheduler": scheduled()[1].state_dict(), "odd": {"__pairs__": 1}})
        extra = session.load(tmp_path)
    optimizer, scheduler = scheduled()
    scheduler.load_state_dict(extra["scheduler"])
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert (optimizer.param_groups[0]["lr"], extra["odd"]) == (0.25, {"__pairs__": 1})


def test_a_progress_logger_with_one_argument_is_refused():
    with pytest.raises(ik.ConfigError, match="two arguments"):
        ik.IpuStrategy(device="emulator", compilation_progress_logger=lambda done: None).build(
            mlp(), rows(4)[:1]
        )
