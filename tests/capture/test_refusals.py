"""What a static graph cannot hold is reported with its module path and source line."""

import linecache
import random

import numpy as np
import pytest
import torch
from support.small_models import Forward, emulated
from torch import nn
from torch.nn import functional as F

import ipu_kit as ik


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Clip(Reverse):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-100, 100)


reverse = Reverse.apply


def _assign_per_element(m, h):
    h[h > 0] = torch.ones(24)[: (h > 0).sum()]
    return h


def _replace_buffer(m, h):
    m.average = 0.9 * m.average + h.detach()
    return h


def _carry_hidden_state(m, h):
    m.state = h.detach() + getattr(m, "state", 0)
    return h + m.state


def _count_calls(m, h):
    m.step = getattr(m, "step", 0) + 1
    return h * m.step


def _write_to_chosen_row(m, h):
    h[h[:, 0].argmax()].zero_()
    return h


REFUSED = {
    "item": (lambda m, h: h * h.sum().item(), ".item()"),
    "branch": (lambda m, h: h if h.sum() > 0 else -h, "branch"),
    "branch_on_weight": (lambda m, h: h if m.linear.bias[0] > 0 else -h, "branch"),
    "branch_on_random": (lambda m, h: h if torch.rand([]) < 0.5 else -h, "branch"),
    "float": (lambda m, h: h / float(h.detach().max()), "float()"),
    "numpy": (lambda m, h: h + torch.from_numpy(h.detach().numpy()), ".numpy()"),
    "array": (lambda m, h: h + float(np.asarray(h.detach()).sum()), "NumPy"),
    "tolist": (lambda m, h: h + h.tolist()[0][0], ".tolist()"),
    "range": (lambda m, h: h + len(range(h.argmax())), "index"),
    "equal": (lambda m, h: h * torch.equal(h, -h), "equal()"),
    "slice": (lambda m, h: h[:, : h[0].argmax() + 1], "slice"),
    "size": (lambda m, h: h.sum() + torch.zeros(h.argmax() + 1), "zeros()"),
    "mask": (lambda m, h: h[h > 0], "mask"),
    "nonzero": (lambda m, h: h.sum() + (h > 0).nonzero(), "nonzero"),
    "where": (lambda m, h: h.sum() + torch.where(h > 0)[0], "nonzero"),
    "unique": (lambda m, h: h.sum() + h.argmax(1).unique(), "unique"),
    "one_hot": (lambda m, h: h.sum() + F.one_hot(h.argmax(1)), "one_hot"),
    "assign_per_element": (_assign_per_element, "mask"),
    "weight_write": (lambda m, h: h + m.linear.bias.data.clamp_(0, 0.01), "inner.linear.bias"),
    "attribute_write": (lambda m, h: h + m.plain.add_(1), "outlives"),
    "max_norm": (lambda m, h: F.embedding(h.argmax(1), m.linear.weight, max_norm=0.1), "inner.linear.weight"),
    "buffer_resized": (_replace_buffer, "average"),
    "hidden_state": (_carry_hidden_state, "state"),
    "counter": (_count_calls, "step"),
    "chosen_row": (_write_to_chosen_row, "writes"),
    "custom_backward": (lambda m, h: reverse(h), "Reverse"),
    "clipping_backward": (lambda m, h: Clip.apply(h), "Clip"),
    "tensor_hook": (lambda m, h: (h.register_hook(torch.neg), h)[1], "hook"),
    "own_gradient": (lambda m, h: torch.autograd.grad(h.sum(), h, create_graph=True)[0], "gradients"),
    "fourier": (lambda m, h: torch.fft.rfft(h).abs(), "complex"),
    "packed": (lambda m, h: nn.utils.rnn.pack_padded_sequence(h, h.argmax(1) + 1, True, False)[0], "packed"),
    "bits": (lambda m, h: h * h.detach().view(torch.int32), "bits"),
    "operator": (lambda m, h: torch.special.bessel_j0(h), "aten::special_bessel_j0"),
}


def _model(function):
    torch.manual_seed(0)
    inner = Forward(lambda m, x: function(m, m.linear(x)), linear=nn.Linear(6, 6), plain=torch.zeros(1))
    inner.register_buffer("average", torch.zeros(6))
    return Forward(lambda m, x: m.inner(x), inner=inner)


def _problems(model, x=None):
    x = torch.randn(4, 6) if x is None else x
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    strategy = emulated(micro_batch_size=len(x))
    return strategy.check(model, (x, torch.ones(len(x))), loss=lambda y, _: y.sum(), optimizer=optimizer)


@pytest.mark.parametrize("name", REFUSED)
def test_refused_with_its_place_and_nothing_changed(name):
    function, words = REFUSED[name]
    model = _model(function)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    (problem,) = [problem for problem in _problems(model) if words in problem.message]
    path, line = problem.source.rsplit(":", 1)
    assert (problem.scope, path) == ("inner", __file__) and problem.fix
    assert 0 <= int(line) - function.__code__.co_firstlineno <= 1
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.inner.plain == 0 and not {"state", "step"} & set(vars(model.inner))


def test_all_problems_come_at_once():
    def forward(m, h):
        first = h.max().item()
        second = h.min().item()
        h = torch.special.bessel_j0(h)
        return torch.special.bessel_j1(h) * first * second

    problems = _problems(_model(forward))
    lines = [
        linecache.getline(__file__, int(problem.source.rsplit(":")[1]))
        for problem in problems
        if problem.source
    ]
    assert [line.split()[0] for line in lines] == ["first", "second", "h", "return"]


def test_unused_result_of_a_missing_operator_is_no_problem():
    assert _problems(_model(lambda m, h: (torch.special.bessel_j0(h), h)[1])) == []


def test_custom_function_is_fine_where_no_gradient_passes():
    assert _problems(_model(lambda m, h: h * reverse(h.detach()))) == []


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_random_numbers_from_outside_torch(draw):
    (problem,) = _problems(_model(lambda m, h: h * draw()))
    assert problem.scope == "inner" and "random numbers" in problem.message


def test_backward_hooks():
    model = _model(lambda m, h: h)
    model.inner.linear.register_full_backward_hook(lambda *_: None)
    model.inner.linear.bias.register_hook(torch.neg)
    module_hook, weight_hook = _problems(model)
    assert module_hook.scope == "inner.linear" and "inner.linear.bias" in weight_hook.message


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.BatchNorm1d(3, momentum=None), "momentum"),
        (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), "running statistics"),
        (nn.TransformerEncoderLayer(6, 2, 4, norm_first=True), "batch_first"),
        (Forward(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(6, 2)), "batch_first"),
    ],
)
def test_stock_layers_that_cannot_be_held(layer, words):
    assert any(words in str(problem) for problem in _problems(nn.Sequential(layer), torch.randn(4, 3, 6)))


def test_parameters_tied_through_data():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    model[1].weight.data = model[0].weight.data
    assert "same memory" in _problems(model)[0].message


def test_failure_on_the_example_says_why_and_keeps_earlier_problems():
    model = _model(lambda m, h: m.linear(h[:, :5] * h.sum().item()))
    with pytest.raises(
        ik.ModelError, match=r"(?s)\.item\(\).*inner\.linear.*float32\[4, 6\].*cannot be multiplied"
    ):
        emulated().build(model, (torch.randn(4, 6),))


@pytest.mark.parametrize(
    ("model", "loss", "words"),
    [
        (nn.Linear(6, 6), nn.MSELoss(reduction="none"), "one element"),
        (nn.Linear(6, 6), lambda output, target: 1.0, "not a float tensor"),
        (nn.Linear(6, 6), nn.NLLLoss(), "The loss fails"),
        (nn.LazyLinear(6), nn.MSELoss(), "lazy"),
    ],
)
def test_unusable_loss_or_model(model, loss, words):
    with pytest.raises(ik.ModelError, match=words):
        emulated().build(model, (torch.randn(4, 6), torch.randn(4, 6)), loss=loss)


def test_a_table_refreshed_with_its_own_values_is_no_lost_update():
    def forward(m, x, factor):
        m.table.copy_(torch.arange(4.0) * factor)
        return x * m.table

    model, x = Forward(forward), torch.randn(2, 4)
    model.register_buffer("table", torch.arange(4.0), persistent=False)
    with emulated().build(model, (x, 1)) as session:
        torch.testing.assert_close(session.run(x)["output"], x * torch.arange(4.0))
    with emulated().build(model, (x, 2)) as session:
        torch.testing.assert_close(session.run(x)["output"], x * torch.arange(4.0) * 2)


def test_a_python_draw_does_not_put_a_harmless_attribute_under_suspicion():
    def forward(m, x):
        m.warmed_up = True
        return x * random.random()

    (problem,) = emulated().check(Forward(forward), (torch.randn(2, 4),))
    assert "warmed_up" not in problem.message


def test_pytorch_geometrics_self_loops_have_a_way_round():
    def remove_self_loops(edge_index):
        return edge_index[:, edge_index[0] != edge_index[1]]

    (problem,) = emulated().check(Forward(lambda m, edges: remove_self_loops(edges)), (torch.eye(2).long(),))
    assert "add_self_loops=False" in problem.fix
