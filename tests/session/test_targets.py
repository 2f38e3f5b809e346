"""Losses over the targets that count: in an update, and in `predict`."""

import copy
import warnings

import pytest
import torch
from support.small_models import Forward, assert_same_state, emulated
from torch import nn
from torch.nn import functional

import ipu_kit as ik
from ipu_kit.backends.popart.backend import PopartBackend

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0, 0.5, 2.0])


def cross_entropy(scores, y, **options):
    return functional.cross_entropy(scores.flatten(0, 1), y.flatten(), **options)


LOSSES = {
    "plain": cross_entropy,
    "shifted": lambda scores, y: cross_entropy(scores, functional.pad(y, (0, 1), value=-100)[:, 1:]),
    "class weights": lambda scores, y: cross_entropy(scores, y, weight=CLASS_WEIGHTS),
    "smoothed": lambda scores, y: cross_entropy(scores, y, label_smoothing=0.1),
    "mask": lambda scores, y: (scores.square().sum(-1) * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1),
    "three terms": lambda scores, y: (
        (cross_entropy(scores[:, :2], y[:, :2]) + cross_entropy(scores, y)) / 2 + scores.square().mean()
    ),
}


def tagger(loss):
    def forward(self, x, y):
        scores = self.linear(x)
        return {"logits": scores, "loss": loss(scores, y)}

    torch.manual_seed(0)
    return Forward(forward, linear=nn.Linear(4, 5))


def ragged(count):
    generator = torch.Generator().manual_seed(count)
    x, y = torch.randn(count, 6, 4, generator=generator), torch.randint(5, (count, 6), generator=generator)
    y[torch.arange(6) >= torch.randint(2, 7, (count, 1), generator=generator)] = -100
    y[2:4] = -100
    return x, y


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("size", [1, 2])
def test_an_update_is_that_of_one_big_batch(name, size):
    model = tagger(LOSSES[name])
    reference = copy.deepcopy(model)
    strategy = emulated(
        micro_batch_size=size,
        accumulation_factor=3,
        replicated_graph_count=2,
        batches_per_step=2,
        loss_normalization="update",
    )
    x, y = ragged(12 * size)
    with strategy.build(model, (x, y), optimizer=torch.optim.SGD(model.parameters(), 0.5)) as session:
        assert len(session.input_names) == 2
        losses, state = session.run(x, y)["loss"], session.state_dict()
    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    for ours, *batch in zip(losses.chunk(2), x.chunk(2), y.chunk(2)):
        optimizer.zero_grad()
        loss = reference(*batch)["loss"]
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(ours.mean(), loss)
    assert_same_state(state, reference.state_dict())


def test_targets_that_the_device_draws_are_refused():
    model = tagger(lambda scores, y: cross_entropy(scores, y.masked_fill(scores[..., 0] > 0, -100)))
    strategy = emulated(accumulation_factor=2, loss_normalization="update")
    (problem,) = strategy.check(model, ragged(2), optimizer=ik.Optimizer("sgd"))
    assert "known only on the device" in problem.message


@pytest.mark.parametrize(("options", "expected"), [({}, 1), ({"loss_normalization": "micro_batch"}, 0)])
def test_unequal_numbers_of_targets_warn_once(options, expected):
    x, y = ragged(4)
    strategy = emulated(micro_batch_size=2, accumulation_factor=2, **options)
    session = strategy.build(tagger(LOSSES["shifted"]), (x, y), optimizer=ik.Optimizer("sgd"))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        session.run(x, y.abs() % 5)
        assert not heard
        session.run(x, y)
        session.run(x, y)
    assert len(heard) == expected


@pytest.mark.parametrize(
    ("name", "calls"), [("plain", 1), ("shifted", 1), ("class weights", 7), ("mask", 7), ("smoothed", 7)]
)
def test_predict_is_exact_and_pads_with_ignored_labels_where_it_can(name, calls, monkeypatch):
    model, (x, y), seen = tagger(LOSSES[name]), ragged(7), []
    run = PopartBackend.run
    monkeypatch.setattr(PopartBackend, "run", lambda *arguments: seen.append(1) or run(*arguments))
    with emulated(micro_batch_size=8).build(model, (x, y)) as session:
        torch.testing.assert_close(session.predict(x, y), model(x, y))
        assert len(seen) == calls
        torch.testing.assert_close(session.predict(x), {"logits": model.linear(x)})
        assert len(seen) == calls + 1
        assert list(session.run(ragged(8)[0])) == ["logits"]
        if name == "shifted":
            assert session.count_terms(x, y) == {"loss": (y[:, 1:] >= 0).sum()}


def test_predict_warns_where_a_sum_of_means_is_inexact():
    model = tagger(lambda *arguments: LOSSES["plain"](*arguments) + LOSSES["shifted"](*arguments))
    x, y = ragged(8)
    with emulated(micro_batch_size=4).build(model, (x[:4], y[:4])) as session:
        assert sorted(session.count_targets(x, y)["loss"]) == [(y[:, 1:] >= 0).sum(), (y >= 0).sum()]
        with pytest.warns(ik.IpuKitWarning, match="'loss' is computed from means over unequal numbers"):
            session.predict(x, y)
        with warnings.catch_warnings():
            warnings.simplefilter("error", ik.IpuKitWarning)
            torch.testing.assert_close(session.predict(x, y.clamp(min=0)), model(x, y.clamp(min=0)))


def test_only_the_inputs_of_means_may_be_left_out():
    model = Forward(lambda _, a, b: (a + 1, b + 1))
    session = emulated().build(model, (torch.ones(2), torch.ones(2)))
    with pytest.raises(ik.ModelError, match="takes the inputs"):
        session.run(torch.ones(2))
