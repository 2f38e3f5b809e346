"""The operators and tensors that PopTorch cannot take. The verdicts are from its source and its supported_ops.rst."""

from types import SimpleNamespace

import pytest
import torch
from support.poptorch_host import on_poptorch
from support.small_models import Forward, assert_same_state
from torch import nn
from torch.nn import functional

import ipu_kit as ik
from ipu_kit.backends.poptorch.calls import Calls

X = torch.rand(3, 4)


def check(function, **options):
    model = nn.Sequential(nn.Linear(4, 4), Forward(lambda self, x: function(x)))
    return on_poptorch(**options).check(model, (X,))


@pytest.mark.parametrize(
    ("function", "word"),
    [
        (lambda x: torch.nan_to_num(x), "nan_to_num"),
        (lambda x: x.tril(), "tril"),
        (lambda x: functional.interpolate(x[None], scale_factor=2, mode="linear"), "upsample_linear1d"),
        (lambda x: x.fix().exp2(), "exp2"),
        (lambda x: x.cummax(0).values, "cummax"),
        (lambda x: [x[0].lerp_(x[1], 0.5), x][1], "lerp"),
        (lambda x: torch.fft.rfft(x).real, "complex"),
    ],
)
def test_what_poptorch_lacks_is_listed_with_its_place(function, word):
    problems = [
        problem for problem in check(function) if "PopTorch" in problem.message and word in problem.message
    ]
    assert [(problem.scope, problem.source.startswith(__file__)) for problem in problems] == [("1", True)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.ones_like(x).tril() * x,
        lambda x: [x.nan_to_num(), x][1],
        lambda x: torch.vstack([x.T.relu_(), functional.normalize(x).mT]).clip(0, 1),
        lambda x: functional.scaled_dot_product_attention(x[None], x[None], x[None]),
    ],
)
def test_constants_unused_results_and_composites_pass(function):
    assert check(function) == []


def test_stock_layers_pass_and_the_loss_is_checked_too():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
    x, before = torch.randn(2, 3, 4), {name: value.clone() for name, value in model.state_dict().items()}
    assert on_poptorch().check(model, (x,)) == []
    with pytest.raises(ik.ModelError, match=r"^loss: PopTorch has no handler for aten::huber_loss"):
        on_poptorch().build(model, (x, x), loss=nn.HuberLoss(), optimizer=ik.Optimizer("sgd", lr=0.1))
    assert_same_state(model.state_dict(), before)


def test_an_offline_compile_for_three_ipus_is_refused():
    model, scopes = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), {"1": {"ipu": 1}, "2": {"ipu": 2}}
    assert on_poptorch(scopes=scopes).check(model, (X,)) == []
    (problem,) = on_poptorch(scopes=scopes, device="offline").check(model, (X,))
    assert "on 4 IPUs" in problem.fix


def test_cpu_tensors_join_the_traces_device():
    """The meta device stands in for the IPU: it too refuses to be mixed with the CPU."""
    x, attribute = X.to("meta"), torch.ones(4)
    with Calls(None, SimpleNamespace(settings={}), {}, dropout=True, device=x.device):
        identity = torch.eye(4)
        identity[0] = x[0]
        results = [torch.cat([x[0], attribute]), x * attribute, identity, attribute * 2]
    assert [result.device.type for result in results] == ["meta", "meta", "meta", "cpu"]
