import pytest
import torch
from onnx import TensorProto
from support.small_models import Forward, emulated, mlp, rows
from torch import nn

import ipu_kit as ik

LOWEST = torch.finfo(torch.float32).min


def in_half(model, *inputs, **options):
    with emulated(enable_fp16=True, **options).build(model, inputs) as session:
        return session.run(*inputs)["output"]


def weight_types(session):
    return {tensor.name: tensor.data_type for tensor in session.onnx_model.graph.initializer}


def test_fp16_results_are_close_and_in_the_models_dtype():
    model, x = mlp(), rows(4)[0]
    result, expected = in_half(model, x), model(x).detach()
    torch.testing.assert_close(result, expected, atol=2e-3, rtol=0)
    assert torch.equal(result, result.half().float())


@pytest.mark.parametrize(
    ("options", "head", "embed"),
    [
        (
            {"enable_fp16": True, "scopes": {"head": {"precision": "fp32"}}},
            TensorProto.FLOAT,
            TensorProto.FLOAT16,
        ),
        ({"scopes": {"head": {"precision": "fp16"}}}, TensorProto.FLOAT16, TensorProto.FLOAT),
    ],
)
def test_a_scope_has_its_own_precision(options, head, embed):
    model, x = mlp(), rows(4)[0]
    with emulated(**options).build(model, (x,)) as session:
        assert (weight_types(session)["head.weight"], weight_types(session)["embed.weight"]) == (head, embed)
        torch.testing.assert_close(session.run(x)["output"], model(x).detach(), atol=2e-3, rtol=0)


def test_a_double_model_is_told_that_it_runs_in_fp32():
    model, x = mlp().double(), rows(4)[0].double()
    with pytest.warns(ik.IpuKitWarning, match="no float64"), emulated().build(model, (x,)) as session:
        torch.testing.assert_close(session.run(x)["output"], model(x).detach(), atol=1e-6, rtol=0)


def test_a_half_model_runs_in_fp16():
    x = rows(4)[0].half()
    with emulated().build(mlp().half(), (x,)) as session:
        assert set(weight_types(session).values()) == {TensorProto.FLOAT16}
        assert session.run(x)["output"].dtype == session.state_dict()["head.bias"].dtype == torch.float16


@pytest.mark.parametrize(
    "masked",
    [
        lambda scores, mask: scores + (1 - mask.float()) * LOWEST,
        lambda scores, mask: scores + (1 - mask * scores.sign().abs()) * -1e9,
        lambda scores, mask: scores - 1e6 * (1 - mask.float()),
        lambda scores, mask: scores.masked_fill(mask == 0, LOWEST),
        lambda scores, mask: scores.masked_fill(mask == 0, -torch.inf),
    ],
)
def test_attention_masks_survive(masked):
    model = Forward(lambda m, scores, mask: masked(scores, mask).softmax(-1))
    scores, mask = torch.linspace(-30, 2, 8).reshape(2, 4), torch.tensor([[1, 1, 0, 0], [1, 0, 1, 1]])
    torch.testing.assert_close(in_half(model, scores, mask), model(scores, mask), atol=2e-3, rtol=0)


def test_a_fully_masked_row_is_no_nan():
    model = Forward(lambda m, scores, mask: (scores + (1 - mask.float()) * LOWEST).softmax(-1))
    assert in_half(model, torch.full((1, 4), -100.0), torch.zeros(1, 4, dtype=torch.long)).tolist() == [
        [0.25] * 4
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-8),
        lambda x: x / x.sum(-1, keepdim=True).clamp(min=1e-9),
        lambda x: x * 1e10 / 2e10,
        lambda x: x / 1e5,
    ],
)
def test_constants_beyond_fp16s_range_keep_their_effect(function):
    x = torch.tensor([[0.0, 0.0], [300.0, 400.0]])
    torch.testing.assert_close(in_half(Forward(lambda m, x: function(x)), x), function(x), rtol=2e-3, atol=0)


def final_loss(loss_scaling):
    """A regression whose gradients, about 1e-8, are below the smallest fp16 number."""
    torch.manual_seed(0)
    x = torch.randn(32, 6)
    y, model = x @ torch.randn(6, 1), nn.Linear(6, 1)
    strategy = emulated(enable_fp16=True, loss_scaling=loss_scaling)
    optimizer = ik.Optimizer("adam", lr=0.05, eps=1e-12)
    with strategy.build(
        model, (x, y), loss=lambda a, b: (a - b).pow(2).mean() * 1e-4 * 1e-4, optimizer=optimizer
    ) as session:
        for _ in range(150):
            session.run(x, y)
        session.sync()
    return (nn.functional.mse_loss(model(x), y) / y.var()).item()


def test_underflowing_gradients_need_loss_scaling():
    assert final_loss(1.0) > 0.5
    assert final_loss(2.0**15) < 0.01
    assert final_loss(2.0**20) < 0.01


@pytest.mark.parametrize(("stochastic", "expected"), [(False, 1.0), (True, 1 - 200 * 1e-4)])
def test_updates_below_half_an_ulp_need_stochastic_rounding(stochastic, expected):
    model = Forward(lambda m, x: (x * m.weight).sum(), weight=nn.Parameter(torch.ones(512)))
    strategy = emulated(
        enable_fp16=True, enable_stochastic_rounding=stochastic, random_seed=0, batches_per_step=200
    )
    with strategy.build(model, (torch.ones(1, 512),), optimizer=ik.Optimizer("sgd", lr=1e-4)) as session:
        session.run(torch.ones(200, 512))
        assert session.state_dict()["weight"].mean().item() == pytest.approx(expected, abs=5e-4)


def test_the_first_infinity_is_reported_with_its_scope():
    model = mlp()
    model.embed.weight.data.fill_(100)
    with pytest.raises(ik.ModelError, match=r"embed.*(Gemm|MatMul).*forward|forward.*embed"):
        in_half(model, torch.full((2, 6), 1000.0), enable_floating_point_checks=True)


@pytest.mark.parametrize(
    "function",
    [
        nn.functional.normalize,
        lambda x: nn.functional.normalize(x * 1e-6),
        lambda x: nn.functional.cosine_similarity(x, x + 100),
        lambda x: x.norm(dim=1),
        lambda x: x.norm(3, dim=1),
        lambda x: x.std(1),
        lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-4),
        lambda x: (x.abs() * 10).sum(1) / (x > 0).sum(1),
    ],
)
def test_norms_and_means_survive_sums_that_fp16_cannot_hold(function):
    x = torch.randn(2, 768, generator=torch.Generator().manual_seed(0)) * 100
    expected = function(x)
    result = in_half(Forward(lambda m, x: function(x)), x)
    torch.testing.assert_close(result, expected, atol=2e-3 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize("settings", [{"label_smoothing": 0.1}, {"weight": torch.ones(200)}])
def test_a_mean_loss_over_many_tokens_is_finite(settings):
    torch.manual_seed(0)
    scores, labels = torch.randn(16384, 200), torch.randint(200, (16384,))
    model = Forward(lambda m, scores, labels: nn.functional.cross_entropy(scores, labels, **settings))
    torch.testing.assert_close(in_half(model, scores, labels), model(scores, labels), atol=0, rtol=2e-3)


@pytest.mark.parametrize("product", [torch.mul, torch.matmul])
def test_angles_of_late_positions_keep_their_phase(product):
    frequencies = torch.exp(-0.3 * torch.arange(8.0)).unsqueeze(0)
    model = Forward(lambda m, steps: product(steps.float().unsqueeze(1), frequencies).sin())
    steps = torch.tensor([999, 4001])
    torch.testing.assert_close(in_half(model, steps), model(steps), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "function",
    [
        nn.functional.relu6,
        lambda x: x.clamp(min=0.1),
        lambda x: x.logsumexp(-1),
        lambda x: nn.functional.pad(x, (1, 1), value=2.5),
    ],
)
def test_bounds_and_fill_values_reach_popart_as_float32(function):
    x = torch.linspace(-8, 8, 8).reshape(2, 4)
    torch.testing.assert_close(in_half(Forward(lambda m, x: function(x)), x), function(x), atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        ("mse", nn.MSELoss()),
        ("l1", nn.L1Loss()),
        ("bce_with_logits", nn.BCEWithLogitsLoss()),
        (nn.L1Loss(), nn.L1Loss()),
        (nn.BCEWithLogitsLoss(), nn.BCEWithLogitsLoss()),
    ],
)
def test_a_mean_over_more_elements_than_fp16_can_count(loss, reference):
    torch.manual_seed(0)
    model, x, y = nn.Conv2d(3, 3, 1), torch.randn(2, 3, 128, 128), torch.rand(2, 3, 128, 128)
    expected = reference(model(x), y)
    expected.backward()
    strategy = emulated(enable_fp16=True, loss_scaling=1024)
    with strategy.build(model, (x, y), loss=loss, optimizer=ik.Optimizer("sgd", lr=1.0)) as session:
        assert session.run(x, y)["loss"].item() == pytest.approx(expected.item(), rel=2e-3)
        torch.testing.assert_close(
            session.state_dict()["bias"], (model.bias - model.bias.grad).detach(), atol=2e-3, rtol=0
        )
