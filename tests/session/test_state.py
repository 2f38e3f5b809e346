"""Buffers that forward writes, against the same model in eager PyTorch."""

import copy

import pytest
import torch
from support.small_models import Forward, emulated
from torch import nn

import ipu_kit as ik
from ipu_kit.capture.bundle import Bundle
from ipu_kit.prepare.export import export_bundle


class Tracked(nn.Module):
    """A moving average, a counter, a flag, a ring buffer, a recurrent state and a delay line."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 2)
        self.register_buffer("average", torch.zeros(3))
        self.register_buffer("count", torch.tensor(2**24 + 2))
        self.register_buffer("odd", torch.tensor([True, False]))
        self.register_buffer("ring", torch.zeros(3, 2, 3), persistent=False)
        for name in ("hidden", "last", "before_last"):
            self.register_buffer(name, torch.ones(2, 3))

    def forward(self, x):
        h = torch.tanh(self.first(x) * self.hidden + self.before_last)
        with torch.no_grad():
            self.average.mul_(0.9).add_(h.mean(0), alpha=0.1)
            self.ring[self.count % 3] = h
        self.count += 1
        self.odd = ~self.odd
        self.hidden, self.before_last, self.last = h.detach(), self.last, x
        return self.second(h - self.average + self.ring.sum(0)) * (1 + self.odd)


def tracked():
    torch.manual_seed(0)
    return Tracked(), torch.randn(4, 6, 3), torch.randn(4, 6, 2)


def eager(model, x):
    with torch.no_grad():
        return torch.cat([model(rows.clone()) for rows in x.split(2)])


@pytest.mark.parametrize(
    "options",
    [{}, {"scopes": {"second": {"ipu": 1}}}, {"scopes": {"second": {"ipu": 1}}, "enable_pipelining": True}],
    ids=["one IPU", "two IPUs", "pipeline"],
)
def test_inference_carries_state_over_micro_batches_runs_and_a_detach(options):
    model, xs, _ = tracked()
    reference = copy.deepcopy(model)
    with emulated(micro_batch_size=2, batches_per_step=3, **options).build(model, xs[0]) as session:
        for x in xs:
            torch.testing.assert_close(session.run(x)["output"], eager(reference, x))
            session.detach()
        torch.testing.assert_close(session.state_dict(), reference.state_dict())
        assert model.count == 2**24 + 2
        session.sync()
        torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))
        session.reset_state()
        torch.testing.assert_close(session.run(xs[0])["output"], eager(tracked()[0], xs[0]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scopes": {"first": {"recompute": True}}},
        {"scopes": {"second": {"ipu": 1}}, "enable_pipelining": True},
    ],
    ids=["plain", "recomputed", "pipeline"],
)
def test_training_follows_torch_and_reset_keeps_the_weights(options):
    model, xs, ys = tracked()
    reference, first = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer, own = (torch.optim.SGD(each.parameters(), 0.1) for each in (reference, model))
    strategy = emulated(micro_batch_size=2, accumulation_factor=3, **options)
    with strategy.build(model, (xs[0], ys[0]), loss="mse", optimizer=own) as session:
        for x, y in zip(xs, ys):
            session.run(x, y)
            optimizer.zero_grad()
            for rows, target in zip(x.split(2), y.split(2)):
                (nn.functional.mse_loss(reference(rows.clone()), target) / 3).backward()
            optimizer.step()
        torch.testing.assert_close(session.state_dict(), reference.state_dict())
        session.reset_state()
        torch.testing.assert_close(session.state_dict(), {**first, **dict(reference.named_parameters())})


def test_a_checkpoint_and_a_bundle_hold_the_state(tmp_path):
    model, xs, _ = tracked()
    strategy = emulated(micro_batch_size=2, batches_per_step=3)
    export_bundle(strategy, model, xs[0], tmp_path / "bundle")
    with strategy.build(Bundle(tmp_path / "bundle"), xs[0]) as session:
        torch.testing.assert_close(session.run(xs[0])["output"], eager(model, xs[0]))
        session.save(tmp_path / "saved")
        session.run(xs[1])
        session.load(tmp_path / "saved")
        torch.testing.assert_close(session.state_dict(), model.state_dict())


def with_buffer(forward, value, **members):
    model = Forward(forward, **members)
    model.register_buffer("total", value)
    return model


def test_an_output_may_be_the_old_value_and_a_total_stays_in_fp32():
    def forward(m, x):
        old = m.total.clone()
        m.total += x.sum()
        return old, x * 2

    x = torch.full((1, 2), 0.5)
    with emulated(enable_fp16=True).build(with_buffer(forward, torch.tensor([4096.0])), x) as session:
        assert next(iter(session.run(x).values())) == 4096
        session.run(x)
        assert session.state_dict()["total"] == 4098


def test_spectral_norm_trains_as_in_torch():
    model, x = nn.utils.spectral_norm(nn.Linear(3, 3)), torch.randn(4, 3)
    reference = nn.utils.spectral_norm(nn.Linear(3, 3))
    reference.load_state_dict(model.state_dict())
    optimizer, own = (torch.optim.SGD(each.parameters(), 0.5) for each in (reference, model))
    with emulated().build(model, (x, x), loss="mse", optimizer=own) as session:
        for _ in range(3):
            session.run(x, x)
            optimizer.zero_grad()
            nn.functional.mse_loss(reference(x), x).backward()
            optimizer.step()
        torch.testing.assert_close(session.state_dict(), reference.state_dict())


def test_reset_state_covers_batch_norm():
    model, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with emulated().build(model, (x, x), loss="mse", optimizer=optimizer) as session:
        session.run(x, x)
        session.sync()
        session.reset_state()
        torch.testing.assert_close(session.state_dict(), nn.BatchNorm1d(3).state_dict())


def test_orders_of_writes_that_would_differ_from_torch_are_refused():
    def forward(m, x):
        y = m.second(m.first(x + m.total))
        m.total.copy_(y.detach())
        return y

    model = with_buffer(forward, torch.zeros(2, 3), first=nn.Linear(3, 3), second=nn.Linear(3, 3))
    x, pipeline = torch.randn(2, 3), {"enable_pipelining": True, "accumulation_factor": 3}
    (problem,) = emulated(replicated_graph_count=2).check(model, x)
    assert "'total'" in problem.message and "replica" in problem.message
    (problem,) = emulated(scopes={"second": {"ipu": 1}}, **pipeline).check(model, x)
    assert "stage 0" in problem.message and "stage 1" in problem.message
    assert emulated(scopes={"second": {"ipu": 1}}).check(model, x) == []

    model, xs, ys = tracked()
    strategy = emulated(scopes={"second": {"ipu": 1}}, auto_recomputation="Pipeline", **pipeline)
    training = {"loss": "mse", "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    (problem,) = strategy.check(model, (xs[0, :2], ys[0, :2]), **training)
    assert "recomputes" in problem.message


def test_predict_does_not_feed_padding_to_the_state():
    model, xs, _ = tracked()
    with emulated(micro_batch_size=2).build(model, xs[0]) as session:
        with pytest.raises(ik.ModelError, match="multiple of 2"):
            session.predict(xs[0, :3])
        torch.testing.assert_close(session.predict(xs[0])["output"], eager(model, xs[0]))


def test_a_buffer_that_grows_is_refused():
    def forward(m, x):
        m.total = torch.cat([m.total, x])
        return m.total.sum(0)

    (problem,) = emulated().check(with_buffer(forward, torch.zeros(1, 3)), torch.randn(2, 3))
    assert "replaces 'total'" in problem.message and "fixed shape" in problem.fix
