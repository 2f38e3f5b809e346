"""`value_guards`, and inputs that forward writes to, against eager PyTorch."""

import numpy as np
import pytest
import torch
from support.small_models import Forward, emulated
from support.zoo import assert_same_gradients
from torch import nn

import ipu_kit as ik


def _assign(h, n):
    h = h.clone()
    h[n > 1] = h[:2] * 3
    return h


# Each takes floats of [4, 3] and the integers below. The last integers go another way, and the middle ones do not.
EXAMPLE, ALIKE, UNLIKE = torch.tensor([[2, 0, 3, 1], [2, 3, 1, 0], [1, 0, 0, 4]])
READS = {
    "branch": lambda h, n: h * 2 if n.sum() > 5 else -h,
    "item": lambda h, n: h * n.max().item(),
    "compared_item": lambda h, n: h * ((n[0] * 9 + n[1]).item() > 10),
    "float": lambda h, n: h * float(n.float().mean()),
    "tolist": lambda h, n: h * sum(n.sort()[0].tolist()),
    "numpy": lambda h, n: h * float(n[:1].numpy().sum()),
    "range": lambda h, n: sum(h * step for step in range(n[0])),
    "contains": lambda h, n: h * (3 in n),
    "equal": lambda h, n: h * torch.equal(n[0], n.max() - 1),
    "slice": lambda h, n: h[: n[0]],
    "size": lambda h, n: h.reshape(n[0], -1) + torch.arange(n.sum()).sum(),
    "mask": lambda h, n: h[n > 1],
    "nonzero": lambda h, n: h.sum() * (n.view(2, 2) > 1).nonzero(),
    "masked_select": lambda h, n: h.masked_select(n[:, None] > 1),
    "assignment": _assign,
    "repeats": lambda h, n: h.repeat_interleave(n, 0),
    "bincount": lambda h, n: h.sum() * n.bincount(),
    "unique": lambda h, n: h.sum() * n[:1].unique(),
}


def _model(read):
    torch.manual_seed(0)
    return Forward(lambda m, x, n: read(m.linear(x), n), linear=nn.Linear(3, 3))


@pytest.mark.parametrize("name", READS)
def test_a_read_is_offered_guards_and_then_checked(name):
    model, x = _model(READS[name]), torch.randn(4, 3)
    assert "value_guards=True" in emulated().check(model, (x, EXAMPLE))[0].fix
    with emulated(value_guards=True).build(model, (torch.randn(4, 3), EXAMPLE)) as session:
        assert session.output_names == list(session.batch_axes) == ["output"]
        with pytest.raises(ik.ModelError, match="No weights were updated") as raised:
            session.run(x, UNLIKE)
        torch.testing.assert_close(session.run(x, ALIKE), {"output": model(x, ALIKE).detach()})
    path, line = raised.value.problems[0].source.rsplit(":", 1)
    assert path == __file__ and 0 <= int(line) - READS[name].__code__.co_firstlineno <= 2


def test_gradients_pass_through_guarded_reads():
    model = _model(lambda h, n: {name: read(h, n) for name, read in READS.items()})
    assert_same_gradients(model, (torch.randn(4, 3), EXAMPLE), (torch.randn(4, 3), ALIKE), value_guards=True)


def test_a_random_branch_is_not_guarded():
    model = _model(lambda h, n: h if torch.rand([]) < 0.5 else -h)
    (problem,) = emulated(value_guards=True).check(model, (torch.randn(4, 3), EXAMPLE))
    assert "value_guards" not in problem.fix


class Clamping(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        if x.abs().max() > 100 or self.weight.isnan().any():
            x = x.clamp(-100, 100)
        return x


PIPELINE = {
    "enable_pipelining": True,
    "scopes": {"1": {"ipu": 1}},
    "micro_batch_size": 2,
    "accumulation_factor": 3,
}


def test_training_in_a_pipeline_says_that_the_weights_were_updated():
    model, x, y = nn.Sequential(Clamping(3, 3), Clamping(3, 2)), torch.randn(6, 3), torch.randn(6, 2)
    assert_same_gradients(model, (x[:2],), (x,), value_guards=True, **PIPELINE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    with emulated(value_guards=True, **PIPELINE).build(
        model, (x, y), loss="mse", optimizer=optimizer
    ) as session:
        assert list(session.run(x, y)) == ["loss"]
        x[4] = 1e5
        with pytest.raises(ik.ModelError, match=r"Micro-batch 2 .* weights were updated with") as raised:
            session.run(x, y)
        assert raised.value.problems[0].scope == "0" and session.step == 2


def test_predict_and_verify_with_guards():
    model, x = nn.Sequential(Clamping(3, 2)), torch.randn(5, 3)
    strategy = emulated(value_guards=True, micro_batch_size=2)
    assert strategy.check(model, (x,), verify=True) == []
    with strategy.build(model, (x,)) as session:
        torch.testing.assert_close(session.predict(x), {"output": model(x).detach()})
        x[4] = 1e5
        with pytest.raises(ik.ModelError, match="another way"):
            session.predict(x)


def test_a_bundle_keeps_its_guards(tmp_path):
    from ipu_kit.capture.bundle import Bundle
    from ipu_kit.prepare.export import export_bundle

    model, x = nn.Sequential(Clamping(3, 2)), torch.randn(2, 3)
    export_bundle(emulated(value_guards=True), model, (x,), tmp_path / "bundle")
    with emulated().build(Bundle(tmp_path / "bundle")) as session:
        torch.testing.assert_close(session.run(x), {"output": model(x).detach()})
        with pytest.raises(ik.ModelError, match=r"test_guards\.py:\d+"):
            session.run(x * 1e6)


def _step(m, x, state):
    state[:, :1] += x
    return state * 2


@pytest.mark.parametrize("make", [torch.zeros, lambda shape: np.zeros(shape, np.float32)])
def test_a_write_to_an_input_reaches_the_caller(make):
    x, state, twin = torch.ones(4, 1), make((4, 2)), torch.zeros(4, 2)
    strategy = emulated(micro_batch_size=2, batches_per_step=2)
    assert strategy.check(Forward(_step), (x, state), verify=True) == []
    with strategy.build(Forward(_step), (x, state)) as session:
        assert not state.any() and session.output_names == ["output"]
        for call in (session.run, session.run, session.predict):
            torch.testing.assert_close(call(x, state), {"output": _step(None, x, twin)})
            np.testing.assert_array_equal(state, twin)
