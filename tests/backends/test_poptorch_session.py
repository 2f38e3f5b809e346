"""Sessions on the PopTorch runtime, against eager PyTorch and against the PopART runtime."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from support.poptorch_host import installed, on_poptorch
from support.small_models import Forward, assert_same_state, eager_update, emulated, mlp, rows
from torch import nn
from torch.nn import functional

import ipu_kit as ik
from ipu_kit.testing import assert_matches_torch

PIPELINE = {"enable_pipelining": True, "accumulation_factor": 3, "scopes": {"blocks.1": {"ipu": 1}}}
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.01),
    "nesterov": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
    "adam": lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.1),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, betas=(0.8, 0.9)),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.01, momentum=0.5, centered=True, eps=1e-3),
}


@pytest.fixture(autouse=True)
def poptorch():
    with installed() as module:
        yield module


def train(strategy, model, optimizer, count=4):
    return strategy.build(model, rows(count), loss="cross_entropy", optimizer=optimizer)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_passes_from_torch_to_poptorch_and_back_under_a_schedule(name):
    model, reference = mlp(), mlp()
    ours, theirs = (OPTIMIZERS[name](module.parameters()) for module in (model, reference))
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7) for optimizer in (ours, theirs)]
    eager_update(model, ours, *rows(12))
    eager_update(reference, theirs, *rows(12))
    strategy = on_poptorch(micro_batch_size=2, replicated_graph_count=2, loss_scaling=64, **PIPELINE)
    with train(strategy, model, ours) as session:
        assert session.device.kind == "ipu"
        for seed in range(3):
            loss = session.run(*rows(12, seed))["loss"]
            assert loss.shape == (6,)
            assert loss.mean().item() == pytest.approx(
                eager_update(reference, theirs, *rows(12, seed)), abs=1e-5
            )
            for schedule in schedules:
                schedule.step()
        session.sync()
    eager_update(model, ours, *rows(12))
    eager_update(reference, theirs, *rows(12))
    assert_same_state(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", ["nesterov", "adamw", "rmsprop"])
@pytest.mark.parametrize("runtimes", [(on_poptorch, emulated), (emulated, on_poptorch)])
def test_checkpoints_move_between_the_runtimes(name, runtimes, tmp_path):
    reference = mlp()
    optimizer = OPTIMIZERS[name](reference.parameters())
    for index, runtime in enumerate(runtimes):
        model = mlp(seed=index)
        with train(
            runtime(loss_scaling=8 * (index + 1)), model, OPTIMIZERS[name](model.parameters())
        ) as session:
            if index:
                session.load(tmp_path / "saved")
            for seed in range(2):
                session.run(*rows(4, seed))
                eager_update(reference, optimizer, *rows(4, seed))
            session.save(tmp_path / "saved")
            assert_same_state(session.state_dict(), reference.state_dict())


def test_the_exported_poptorch_state_is_the_one_that_poptorch_holds(poptorch):
    with train(on_poptorch(loss_scaling=32), mlp(), ik.Optimizer("momentum", lr=0.1)) as session:
        session.run(*rows(4))
        exported = session.optimizer_state_dict("poptorch")["ipu_state"]
        assert_same_state(exported, poptorch.machine.executors[-1]._optimizer.state_dict()["ipu_state"])


@pytest.mark.parametrize("options", [{}, {"use_no_bias_optimizer": True, "max_weight_norm": 0.5}])
def test_lamb_trains_as_on_popart(options):
    states = []
    for runtime in (on_poptorch, emulated):
        with train(runtime(**options), mlp(), ik.Optimizer("lamb", lr=0.01)) as session:
            for seed in range(2):
                session.run(*rows(4, seed))
            states.append(session.state_dict())
    assert_same_state(*states)


@pytest.mark.parametrize(("name", "options"), [("adamw", {}), ("sgd", {}), ("sgd", {"accum_type": "fp16"})])
def test_clipping_matches_torch(name, options):
    model, reference = mlp(), mlp()
    optimizer = OPTIMIZERS[name](reference.parameters())
    strategy = on_poptorch(
        micro_batch_size=2, accumulation_factor=2, loss_scaling=8, max_grad_norm=0.05, **options
    )
    with train(strategy, model, OPTIMIZERS[name](model.parameters())) as session:
        for seed in range(2):
            x, y = rows(4, seed)
            session.run(x, y)
            optimizer.zero_grad()
            functional.cross_entropy(reference(x), y).backward()
            nn.utils.clip_grad_norm_(reference.parameters(), 0.05)
            optimizer.step()
        assert_same_state(session.state_dict(), reference.state_dict())


def test_groups_differ_and_unlisted_weights_stay_frozen():
    def grouped(model):
        groups = [{"params": model.head.parameters(), "momentum": 0.9}, {"params": model.embed.parameters()}]
        return torch.optim.SGD(groups, lr=0.1)

    model, reference = mlp(), mlp()
    optimizer = grouped(reference)
    with train(on_poptorch(), model, grouped(model)) as session:
        for _ in range(2):
            session.run(*rows(4))
            eager_update(reference, optimizer, *rows(4))
            session.load_optimizer_state_dict(session.optimizer_state_dict())
        assert_same_state(session.state_dict(), reference.state_dict())


def test_a_poptorch_optimizer_is_honoured_and_left_alone(poptorch):
    model = mlp()
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01, loss_scaling=16.0, max_grad_norm=2.0)
    with train(on_poptorch(), model, optimizer):
        native = poptorch.machine.executors[-1]._optimizer
    assert native is not optimizer
    assert (native.loss_scaling, native.max_grad_norm) == (16.0, 2.0)


def test_the_model_is_unchanged_until_sync_and_batch_norm_follows_torch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).eval()
    before, reference = copy.deepcopy(model), copy.deepcopy(model).train()
    parameters = list(model.parameters())
    with train(on_poptorch(), model, ik.Optimizer("sgd", lr=0.1)) as session:
        session.run(*rows(4))
        assert type(model) is nn.Sequential and not model.training
        assert all(a is b and type(a) is nn.Parameter for a, b in zip(model.parameters(), parameters))
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
        assert_same_state(model.state_dict(), before.state_dict(), 0)
        session.sync()
    eager_update(reference, torch.optim.SGD(reference.parameters(), 0.1), *rows(4))
    assert_same_state(model.state_dict(), reference.state_dict())


def test_a_loss_that_holds_a_parameter_trains_it():
    def penalised(model):
        weight = model.head.weight
        return lambda output, target: functional.cross_entropy(output, target) + weight.square().sum()

    model, reference, (x, y) = mlp(), mlp(), rows(4)
    with on_poptorch().build(
        model, (x, y), loss=penalised(model), optimizer=ik.Optimizer("sgd", lr=0.1)
    ) as session:
        session.run(x, y)
        penalised(reference)(reference(x), y).backward()
        torch.optim.SGD(reference.parameters(), 0.1).step()
        assert_same_state(session.state_dict(), reference.state_dict())


def test_inference_gives_what_popart_gives_and_writes_back_to_the_inputs():
    def forward(self, x, shift):
        scores = self.net(x.mul_(2)) + shift
        return OrderedDict(logits=scores, best=scores.argmax(1), columns=scores.T, total=scores.sum())

    model, x = Forward(forward, net=mlp()), rows(8)[0].numpy()
    results = []
    for runtime in (on_poptorch, emulated):
        with runtime(micro_batch_size=2, accumulation_factor=2, replicated_graph_count=2).build(
            model, (x, 0.5)
        ) as session:
            given = x.copy()
            results.append([session.run(given), session.predict(x[:5].copy())])
            np.testing.assert_array_equal(given, 2 * x)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("loss", ["cross_entropy", "nll", "mse", "l1", "bce_with_logits"])
def test_named_losses_match_torch(loss):
    x, y = rows(4)
    target = y if loss in ("cross_entropy", "nll") else torch.rand(4, 3)
    assert_matches_torch(mlp(), {"x": x, "labels": target}, on_poptorch(), loss=loss)


def test_a_micro_batch_of_ignored_labels_adds_zero():
    x, y = rows(4)
    with train(on_poptorch(micro_batch_size=2, accumulation_factor=2), mlp(), ik.Optimizer("sgd")) as session:
        assert session.run(x, torch.cat([y[:2], torch.tensor([-100, -100])]))["loss"][1] == 0
        assert all(tensor.isfinite().all() for tensor in session.state_dict().values())


def test_a_model_with_its_own_loss_and_a_tied_weight():
    def forward(self, tokens):
        return functional.cross_entropy(self.head(self.embed(tokens)), tokens)

    model = Forward(forward, embed=nn.Embedding(5, 4), head=nn.Linear(4, 5, bias=False))
    model.head.weight = model.embed.weight
    assert_matches_torch(model, (torch.arange(4),), on_poptorch(), optimizer=ik.Optimizer("sgd"))


def test_assert_matches_torch_turns_dropout_off(poptorch):
    encoder = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5, batch_first=True)
    model = nn.Sequential(nn.Embedding(9, 8), encoder, nn.Flatten(), nn.Linear(24, 3))
    strategy = on_poptorch(
        **{**PIPELINE, "scopes": {"2": {"ipu": 1}}}, micro_batch_size=2, batches_per_step=2
    )
    assert_matches_torch(model, (torch.randint(9, (6, 3)), rows(6)[1]), strategy, loss="cross_entropy")
    assert len(poptorch.machine.executors) == 1


@pytest.mark.skipif(torch.__version__ < "2.2", reason="torch has no fp16 matmul on the CPU")
def test_a_mixed_model_keeps_its_types(poptorch):
    model = Forward(lambda m, x: m.head(m.body(x).float()), body=nn.Linear(6, 4).half(), head=nn.Linear(4, 2))
    x = rows(4)[0].half()
    with on_poptorch().build(model, (x,)) as session:
        # The body's results are fp16, which two libraries may round apart in the last place.
        torch.testing.assert_close(session.run(x)["output"], model(x).detach(), atol=2**-10, rtol=0)
        types = poptorch.machine.executors[-1]._session._prepared.graph.types
        assert [types[name].dtype.name for name in ("body.weight", "head.weight")] == ["float16", "float32"]


def test_fp16_follows_torch():
    strategy = on_poptorch(enable_fp16=True, loss_scaling=128, scopes={"blocks.1": {"precision": "fp32"}})
    assert_matches_torch(mlp(), rows(4), strategy, loss="cross_entropy")


@pytest.mark.parametrize("options", [{}, {"enable_stochastic_rounding": True}])
def test_a_run_with_dropout_resumes_exactly(options, tmp_path):
    def session(seed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Linear(8, 3))
        return train(on_poptorch(random_seed=seed, **options), model, ik.Optimizer("adam"))

    with session(1) as first, session(2) as second:
        assert first.run(*rows(4))["loss"] != second.run(*rows(4))["loss"]
        first.save(tmp_path / "saved")
        second.load(tmp_path / "saved")
        assert first.run(*rows(4))["loss"] == second.run(*rows(4))["loss"]


def test_sessions_take_turns_on_one_ipu_and_lose_nothing(poptorch):
    poptorch.machine.ipus = 1
    model, reference = mlp(), mlp()
    ours, theirs = (OPTIMIZERS["adamw"](module.parameters()) for module in (model, reference))
    x = rows(4)[0]
    with train(on_poptorch(), model, ours) as training, on_poptorch().build(model, (x,)) as inference:
        for seed in range(3):
            training.run(*rows(4, seed))
            eager_update(reference, theirs, *rows(4, seed))
            training.optimizer_state_dict()  # PopTorch caches this, with the learning rate in it.
            ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 0.1 / (seed + 1)
            training.optimizer_state_dict()
            inference.load_state_dict(training.state_dict())
            torch.testing.assert_close(inference.run(x)["output"], reference(x))
            training.load_optimizer_state_dict(training.optimizer_state_dict())
    assert poptorch.machine.taken == 0


def test_there_is_no_onnx_model():
    with on_poptorch().build(mlp(), rows(4)[:1]) as session, pytest.raises(ik.ConfigError, match="own graph"):
        assert session.onnx_model
