"""Idioms that a plain trace gets quietly wrong, each against eager PyTorch on other data than the example."""

import copy
import warnings

import pytest
import torch
from support.small_models import Forward, emulated
from support.zoo import assert_same_gradients, assert_same_outputs
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

IDIOMS = {}


def idiom(function):
    """Takes `h`, a [4, 6] tensor with a gradient, and `m`, a module with the layers `first` and `second`."""
    IDIOMS[function.__name__] = function
    return function


@idiom
def detach(m, h):
    return h * h.detach() + m.second(h.data) + torch.tensor(h)


@idiom
def no_grad_block(m, h):
    with torch.no_grad():
        teacher, view = m.second(h).tanh(), h[:, :3]
        with torch.enable_grad():
            inner = h.sin()
    return teacher * m.second(h) + inner, view * h[:, 3:]


@idiom
def straight_through(m, h):
    return h + (h.round() - h).detach()


@idiom
def write_under_no_grad(m, h):
    h, other = h + 1, h * 2
    with torch.no_grad():
        h.clamp_(-0.5, 1.5)
    other.data[:, 0] = 3
    return h * h, other * other


@idiom
def slice_assignment(m, h):
    out = torch.zeros(4, 8)
    out[:, 1:7] = h
    out[1:3, 0] = h[0, :2]
    out[..., 0::3] += h[:, :3]
    out[-1] = 2
    return out


@idiom
def write_through_a_view(m, h):
    earlier = h[:, 2:]
    h.view(-1)[3:9].mul_(2)
    h.t()[0].zero_()
    h.diagonal().add_(1)
    return h, earlier


@idiom
def view_sees_a_later_write(m, h):
    constant = torch.ones(4, 6)
    before, column = h + constant, constant[:, 1]
    constant[0] = 5
    constant += h
    return before, column * 1, constant


@idiom
def overlapping_shift(m, h):
    h[:, 1:] = h[:, :-1].clone()
    h[:, [0, 5]] = h[:, [5, 0]]
    return h


@idiom
def time_loop(m, h):
    steps, state = h.new_empty(4, 3, 6), h
    for step in range(3):
        steps[:, step] = state = m.second(state).tanh()
    return steps


@idiom
def mask_assignment(m, h):
    h, rows = h.clone(), h.clone()
    h[h < 0] = 0.25
    rows[h[:, 0] > 0.3] = m.second.bias
    rows[:, h[0] > 0.3] = -1
    return h, rows


@idiom
def tensor_indices(m, h):
    best = h.argmax(1)
    marked = h.clone()
    marked[torch.arange(4), best - 6] = 0
    cube = h.view(4, 2, 3)
    return (
        marked,
        h[torch.arange(4), best],
        h[:, best[0]],
        cube[[0, -1], :, [2, 0]],
        h[:, torch.arange(6) > 2],
    )


@idiom
def shape_changes_in_place(m, h):
    h = h + 1
    h.unsqueeze_(1).transpose_(0, 2)
    return h


@idiom
def aten_operators_and_copies(m, h):
    kept = copy.deepcopy(h.detach())
    torch.ops.aten.add_.Tensor(h[:, :2], 1)
    return h * kept * len(f"{h.sum():.0f}"[:1])


@idiom
def out_argument(m, h):
    result = torch.empty(4, 6)
    torch.add(h.detach(), 1, out=result)
    return result * h


@idiom
def checks_on_shapes(m, h):
    assert h.size(1) == 6 and len(h) == h.shape[0]
    if torch.tensor(h.shape).prod() > 3 and torch.arange(h.numel()).max().item() == 23:
        h = h / h.size(-1) ** 0.5
    return h * torch.ones_like(h).sum().item()


@idiom
def gradient_checkpointing(m, h):
    return checkpoint(m.second, checkpoint(m.second, h, use_reentrant=True), use_reentrant=False)


@idiom
def layer_drop_that_is_off(m, h):
    return h if torch.rand([]) < 0.0 else m.second(h)


@idiom
def complex_rotary_embedding(m, h):
    turns = torch.polar(torch.ones(4, 3), torch.arange(12.0).view(4, 3))
    rotated = torch.view_as_complex(h.reshape(4, 3, 2)) * turns
    return torch.view_as_real(rotated).flatten(1), (
        rotated.conj() + torch.polar(h[:, :3].exp(), h[:, 3:])
    ).abs()


@idiom
def mixed_types(m, h):
    count = (h > 0).sum(1, keepdim=True)
    return (
        h / (count + 1),
        count * 0.5 + count // 2 + (h > 0),
        torch.where(h > 0, count, h),
        (count / 4).exp(),
    )


@idiom
def values_as_arguments(m, h):
    top = h.detach().max()
    return (
        h.masked_fill(h < 0, top),
        h.clamp(0.1, top / 2),
        torch.full((2,), top),
        torch.tensor([top, top * 2]),
    )


@idiom
def activation_kept_for_inspection(m, h):
    m.seen, m.calls = h.detach(), getattr(m, "calls", 0) + 1
    return h


class LeanSwish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


@idiom
def custom_backward_that_is_the_derivative(m, h):
    return LeanSwish.apply(h)


@idiom
def scripted_function(m, h):
    return _scripted(h, m.second.bias)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")

    @torch.jit.script
    def _scripted(x, bias):
        return (x + bias).tanh() * x


def _model(function):
    torch.manual_seed(0)
    return Forward(lambda m, x: function(m, m.first(x)), first=nn.Linear(6, 6), second=nn.Linear(6, 6))


def _assert_faithful(model, make=lambda: (torch.randn(4, 6),)):
    assert_same_outputs(model, make(), make())
    assert_same_gradients(model, make(), make())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name):
    _assert_faithful(_model(IDIOMS[name]))


def test_padding_row_gets_no_gradient_and_keeps_its_values():
    model = nn.Embedding(5, 3, padding_idx=-1)
    nn.init.normal_(model.weight)
    _assert_faithful(model, lambda: (torch.tensor([[4, 1, 4, 2]])[:, torch.randperm(4)],))


def test_frozen_batch_norm_stays_frozen_beside_a_live_one():
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.BatchNorm1d(6, affine=False))
    model[1].eval().requires_grad_(False).running_mean.normal_()
    _assert_faithful(model)


def test_batch_norm_called_twice_updates_its_statistics_twice():
    model = Forward(lambda m, x: m.norm(x) * m.norm(x.exp()), norm=nn.BatchNorm1d(6, momentum=0.3))
    assert_same_gradients(
        model, (torch.randn(4, 6),), (torch.randn(12, 6),), micro_batch_size=4, accumulation_factor=3
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm():
    layer = nn.utils.weight_norm(nn.Linear(6, 3))
    layer.weight = layer.weight.detach()  # so that it can be copied
    _assert_faithful(nn.Sequential(layer))


def test_parameter_reached_through_a_plain_list():
    model = _model(lambda m, h: h @ m.hidden[0])
    model.hidden = [model.second.weight]
    _assert_faithful(model)


def test_forward_may_write_to_its_input():
    _assert_faithful(Forward(lambda m, x: m.first(x.mul_(2)), first=nn.Linear(6, 2)))


@pytest.mark.parametrize("dropout", [F.dropout, F.dropout2d, F.alpha_dropout])
def test_dropout_draws_anew_and_keeps_torchs_moments(dropout):
    model = Forward(lambda m, x: dropout(x, 0.25, training=True))
    x = torch.ones(40, 100, 2, 2)
    with emulated(random_seed=0).build(model, (x,)) as session:
        first, second = (session.run(x)["output"] for _ in range(2))
    expected = model(x)
    assert not torch.equal(first, second)
    torch.testing.assert_close(first.unique(), expected.unique())
    assert abs(first.mean() - expected.mean()) < 0.05
    assert torch.equal(first[..., 0, 0], first[..., 1, 1]) == (dropout is F.dropout2d)


def test_variational_sampling_draws_anew():
    model = Forward(lambda m, x: torch.distributions.Normal(x, 2.0).rsample())
    x = torch.full((4000,), 3.0)
    with emulated(random_seed=0).build(model, (x,)) as session:
        first, second = (session.run(x)["output"] for _ in range(2))
    assert not torch.equal(first, second)
    assert abs(first.mean() - 3) < 0.15 and abs(first.std() - 2) < 0.15


def test_dropout_between_recurrent_layers_is_kept():
    model = Forward(
        lambda m, x: {"loss": m.rnn(x)[0].sum()}, rnn=nn.GRU(3, 8, 2, dropout=0.5, batch_first=True)
    )
    x = torch.randn(2, 4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with emulated(random_seed=0).build(model, (x,), optimizer=optimizer) as session:
        assert session.run(x)["loss"] != session.run(x)["loss"]
