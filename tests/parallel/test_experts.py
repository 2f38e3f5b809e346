"""The mixture, in eager PyTorch and in a session, against a plain loop over tokens."""

import copy

import pytest
import torch
from support.experts import make_experts, per_token_loop
from support.sharded_models import attribute, ipus_of, strategy
from torch import nn
from torch.nn import functional

import ipu_kit as ik
from ipu_kit.parallel import MixtureOfExperts

ROUTINGS = [(1, None), (2, None), (1, 2), (2, 3)]


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.before = nn.Linear(6, 6)
        self.moe = MixtureOfExperts(6, make_experts(4), capacity_factor=None, **options)
        self.after = nn.Linear(6, 6)

    def forward(self, x):
        output, balance_loss, dropped = self.mix(self.before(x))
        return {"y": self.after(output), "balance_loss": balance_loss, "dropped": dropped}

    def mix(self, x):
        return self.moe(x)


def as_loop(model):
    loop = copy.deepcopy(model)
    moe = loop.moe
    loop.mix = lambda x: per_token_loop(moe.gate, moe.experts, x, moe.top_k, moe.capacity)
    return loop


def objective(output, target):
    return functional.mse_loss(output["y"], target) + 0.1 * output["balance_loss"]


def gradients(model):
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(("top_k", "capacity"), ROUTINGS)
def test_eager_equals_the_loop(top_k, capacity):
    model = Model(top_k=top_k, capacity=capacity)
    loop, x, y = as_loop(model), torch.randn(4, 3, 6), torch.randn(4, 3, 6)
    ours, expected = model(x), loop(x)
    objective(ours, y).backward()
    objective(expected, y).backward()
    assert ours.pop("dropped") == expected.pop("dropped")
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(gradients(model), gradients(loop))


@pytest.mark.parametrize("pipelined", [False, True])
@pytest.mark.parametrize(("top_k", "capacity"), ROUTINGS)
def test_a_session_equals_the_loop(top_k, capacity, pipelined):
    model = Model(top_k=top_k, capacity=capacity)
    loop, x, y = as_loop(model), torch.randn(32, 5, 6), torch.randn(32, 5, 6)
    expected = [loop(rows) for rows in x.split(2)]
    torch.stack([objective(output, rows) for output, rows in zip(expected, y.split(2))]).mean().backward()

    options = {"micro_batch_size": 2, "accumulation_factor": 16, "enable_pipelining": pipelined}
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    outputs = ["y", "balance_loss", "dropped"]
    with strategy(**options).build(
        model, (x, y), loss=objective, optimizer=optimizer, outputs=outputs
    ) as session:
        result, weights = session.run(x, y), session.state_dict()
        assert ipus_of(session.onnx_model.graph, "Tanh") == [0, 1, 2, 3]
    torch.testing.assert_close(result["y"], torch.cat([output["y"] for output in expected]))
    torch.testing.assert_close(result["balance_loss"], torch.stack([o["balance_loss"] for o in expected]))
    assert result["dropped"].tolist() == [output["dropped"] for output in expected]
    assert result["dropped"].any() == (capacity is not None)
    torch.testing.assert_close(
        {name: p - weights[name] for name, p in model.named_parameters()}, gradients(loop)
    )


@pytest.mark.parametrize(
    ("options", "scopes", "experts", "after"),
    [
        ({"ipus": 2}, {}, [0, 0, 1, 1], 0),
        ({"ipus": 2}, {"moe": {"ipu": 1}}, [1, 1, 2, 2], 1),
        ({}, {"moe.experts.1": {"ipu": 0}, "moe.experts.3": {"ipu": 1}}, [0, 0, 2, 1], 0),
    ],
)
def test_placement_of_the_experts(options, scopes, experts, after):
    with strategy(scopes=scopes).build(Model(**options), (torch.randn(4, 6),)) as session:
        graph = session.onnx_model.graph
    assert ipus_of(graph, "Tanh") == experts
    assert {attribute(node, "__ipu_number") for node in graph.node if "after/" in node.name} == {after}


@pytest.mark.parametrize("cut", [{"stage": 0}, {"chunk_id": 0}])
def test_pipelined_experts_cannot_share_a_stage_or_a_chunk(cut):
    with pytest.raises(ik.ModelError, match=r"cannot span IPUs|only passes data forwards"):
        strategy(enable_pipelining=True, scopes={"moe": cut}).build(Model(), (torch.randn(1, 6),))


def test_padding_takes_no_slot_from_real_rows():
    model, x = Model(top_k=2, capacity=2), torch.randn(8, 6)
    with strategy().build(model, (x,), outputs=["y"]) as session:
        torch.testing.assert_close(session.predict(x[:3])["y"], as_loop(model)(x[:3])["y"])


def test_fp16_counts_more_than_2048_tokens():
    layer = MixtureOfExperts(2, [nn.Identity()], capacity=2100)
    x = torch.randn(2111, 2).half().float()
    with strategy(enable_fp16=True).build(layer, (x,)) as session:
        result = session.run(x)
    assert result["dropped"].item() == 11
    torch.testing.assert_close(result["output"], x * (torch.arange(2111) < 2100)[:, None])


def test_capacity_follows_the_factor():
    layer = MixtureOfExperts(6, make_experts(4), top_k=2, capacity_factor=1.1)
    assert [layer.slots(tokens) for tokens in (0, 1, 20, 21)] == [0, 1, 11, 12]
    assert layer(torch.zeros(0, 6)).output.shape == (0, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experts": []}, "one or more torch modules"),
        ({"experts": 4}, "one or more torch modules"),
        ({"top_k": 3}, "top_k must be an integer from 1 to 2"),
        ({"capacity": 0}, "capacity must be a positive integer"),
        ({"capacity_factor": -1.0}, "capacity_factor must be"),
        ({"ipus": 5}, "ipus must be an integer from 1 to 4"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(ik.ConfigError, match=message):
        MixtureOfExperts(**{"width": 6, "experts": make_experts(4), **options})


def test_bad_shapes_are_explained():
    layer = MixtureOfExperts(6, [nn.Linear(6, 6), nn.Linear(6, 5)])
    with pytest.raises(ik.ModelError, match="last axis must be the width"):
        layer(torch.zeros(3, 5))
    with pytest.raises(ik.ModelError, match="Expert 1 gave"):
        layer(torch.zeros(3, 6))


@pytest.mark.parametrize(("rows", "loss"), [(1, None), (6, None), (7, "mse")])
def test_predict_keeps_its_padding_out_of_the_statistics(rows, loss):
    torch.manual_seed(0)
    layer = MixtureOfExperts(4, [nn.Linear(4, 4) for _ in range(3)], top_k=2, capacity=4)
    x = torch.randn(rows, 3, 4)
    inputs, strategy = (x, x) if loss else (x,), ik.IpuStrategy(device="emulator", micro_batch_size=4)
    with strategy.build(
        layer, inputs, loss=loss and (lambda out, y: (out.output - y).square().mean())
    ) as session:
        found = session.predict(*inputs)
    for name in ("balance_loss", "dropped"):
        expected = sum(getattr(layer(part), name).item() * len(part) for part in x.split(4)) / rows
        assert found[name].item() == pytest.approx(int(expected) if name == "dropped" else expected)
