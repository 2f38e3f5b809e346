"""Single operators at their edges: empty and 0-d tensors, zeros, NaNs and narrow types, against eager PyTorch."""

import copy
import math

import pytest
import torch
from support.small_models import Forward, emulated
from support.zoo import assert_same_gradients
from torch import nn
from torch.nn import functional as F

from ipu_kit import emulator

NAN, INF = math.nan, math.inf


def _assert_same(function, *inputs, tolerance=1e-5, **options):
    """`function` returns a list of tensors. The example is all ones."""
    model = Forward(lambda m, *given: function(*given))
    with emulated(**options).build(model, tuple(map(torch.ones_like, inputs))) as session:
        results = list(session.run(*inputs).values())
    torch.testing.assert_close(
        results, list(function(*inputs)), atol=tolerance, rtol=tolerance, equal_nan=True
    )
    return session


def test_empty_inputs_and_results():
    def function(x, none):
        images, index = none.reshape(0, 1, 4, 4), none[:, 0].long()
        return [
            *(none.prod(), none.sum(0), none.mean(), (none > 0).all(), none.logsumexp(0), none.softmax(1)),
            *(
                F.pixel_unshuffle(images, 2),
                F.unfold(images, 2),
                F.conv2d(images, x[None, None]),
                none.roll(1),
            ),
            *(torch.cat([none, x]), torch.addmm(x[0], none.T, none), x[index], x.index_add(0, index, none)),
            *(x[:0].exp(), x[:, :0].sum(1), x[:0, :0].det(), F.pad(none, (0, 0, 1, 1), value=2.0)),
        ]

    _assert_same(function, torch.randn(3, 3), torch.zeros(0, 3))


@pytest.mark.parametrize("function", [lambda x: [x[:0], x + 1], lambda x: [x[:0]]])
def test_no_empty_tensor_is_streamed(function, monkeypatch):
    sizes, step_io = [], emulator.PyStepIO

    def measured(inputs, anchors):
        sizes.extend(array.size for array in (*inputs.values(), *anchors.values()))
        return step_io(inputs, anchors)

    monkeypatch.setattr(emulator, "PyStepIO", measured)
    _assert_same(lambda x, none: function(torch.cat([x, none])), torch.randn(2), torch.zeros(0))
    assert sizes and all(sizes)


def test_training_with_an_empty_prefix():
    model = Forward(lambda m, x: m.head(torch.cat([m.prefix.tanh(), x, x[:0] * 2])), head=nn.Linear(3, 2))
    model.prefix = nn.Parameter(torch.zeros(0, 3))
    x, twin = torch.randn(2, 3), copy.deepcopy(model)
    loss = Forward(lambda m, x: m.model(x).square().sum(), model=model)
    with emulated().build(loss, (x + 1,), optimizer=torch.optim.SGD(model.parameters(), lr=0.1)) as session:
        session.run(x)
        session.sync()
    twin(x).square().sum().backward()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_scalars_along_an_axis():
    def function(x, row):
        zero = (x * 0).long()
        return [
            *(
                *x.topk(1),
                *x.mode(),
                *x.median(0),
                x.quantile(0.3),
                x.softmax(0),
                x.cumsum(0),
                x.gather(0, zero),
            ),
            *(x.scatter_add(0, zero, x), x.index_fill(0, zero, 2.0), x.index_copy(0, zero, -x)),
            *(
                x.index_add(0, zero, x),
                row.gather(0, zero),
                row.scatter(0, zero, x),
                row.index_fill(0, zero, x),
            ),
        ]

    _assert_same(function, torch.tensor(1.5), torch.randn(3))


def test_a_term_scaled_by_zero_hides_its_nans():
    def function(x, nans):
        return [
            torch.addmv(x[0], nans, x[1], alpha=0, beta=0.5),
            torch.addmv(nans[0], x, x[1], beta=0),
            torch.addmm(nans, x, x, beta=0),
            torch.addmm(x, nans, x, alpha=0),
        ]

    _assert_same(function, torch.randn(2, 2), torch.full((2, 2), NAN))


def test_bfloat16_rounds_to_the_nearest_even():
    ties = torch.arange(256.0, 272.0) * torch.tensor([[1.0], [-(2.0**-40)], [2.0**110]])
    x = torch.cat([ties.flatten(), torch.randn(99), torch.tensor([0, 1.003, INF, -INF, NAN, 3e38, 3.4e38])])
    _assert_same(lambda x: [x.bfloat16().float(), x.to(torch.bfloat16)], x, tolerance=0)


def test_terms_are_cast_before_they_are_combined():
    def function(x):
        return [
            torch.cumsum(x, 1, out=torch.zeros(x.shape, dtype=torch.int32)),
            torch.sum(x, 1, out=torch.zeros(1, dtype=torch.int64)),
            x.cumsum(1, dtype=torch.int32),
            x.cumprod(1, dtype=torch.int32),
            x.nansum(1, dtype=torch.float32),
            x.nanmean(dtype=torch.float32),
        ]

    _assert_same(function, torch.full((1, 4), 1.6))


@pytest.mark.skipif(torch.__version__ < "2.2", reason="tensors as bounds")
def test_ranges_between_tensors():
    def function(start):
        return [space(start, 3, steps) for space in (torch.linspace, torch.logspace) for steps in (0, 1, 4)]

    _assert_same(function, torch.tensor(2.0))


def test_roll_wraps_round():
    _assert_same(
        lambda x: [x.roll(4, 1), x.roll(-7, 1), x.roll(8), x.roll((3, 5), (0, 1))], torch.randn(2, 3)
    )


def test_signs_of_zeros_and_infinities():
    x = torch.tensor([0.0, -0.0, INF, -INF, 2.0, -1e-30])
    _assert_same(lambda x: [x.signbit(), torch.copysign(torch.ones(6), x), x.copysign(-1)], x)


def test_order_statistics_with_nans():
    x = torch.tensor([[3, NAN, 1, 2], [4, 1, 3, 2], [NAN] * 4])
    _assert_same(lambda x: [*x.median(1), x.nanmedian(1)[0], x.quantile(0.4, 1), x.nanquantile(0.4, 1)], x)


def test_special_functions_over_their_range():
    def function(x, unit):
        special = torch.special
        return [x.lgamma(), x.digamma(), x.polygamma(1), special.log_ndtr(x), special.i0e(x), unit.erfinv()]

    x = torch.cat([torch.logspace(-6, 6, 37), -torch.arange(0.3, 9), torch.tensor([0.0])])
    _assert_same(function, x, torch.tensor([-1, -0.9999999, -0.99, -1e-6, 0, 0.5, 0.997, 1, 1.5]))


def test_series_stay_fp32_in_an_fp16_model():
    x = torch.tensor([1.0, 2.0, 300.0, 4000.0])
    _assert_same(lambda x: [x.lgamma(), x.bfloat16().float()], x, tolerance=1e-3, enable_fp16=True)


def test_norms_have_no_gradient_at_zeros():
    orders = (-2, -1, 0.5, 1, 1.5, 2, 3)
    model = Forward(
        lambda m, x: [torch.linalg.vector_norm(x + w, order, 1) for w, order in zip(m.weights, orders)],
        weights=nn.ParameterList(torch.zeros(3, 3) for _ in orders),
    )
    x = torch.tensor([[0.0, 0, 0], [0, 1, 2], [3, -1, 2]])
    assert_same_gradients(model, (x + 5,), (x,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x.masked_fill(mask, -INF).softmax(1),
        lambda x, mask: x.masked_fill(mask, -INF).logsumexp(1),
        lambda x, mask: x.masked_fill(mask, 0).sum(1) / (~mask).sum(1),
    ],
)
def test_row_that_is_all_masked_gets_no_gradient(function):
    model = Forward(lambda m, x, mask: function(x + m.weight, mask), weight=nn.Parameter(torch.zeros(2, 3)))
    mask = torch.tensor([[True, True, True], [False, True, False]])
    assert_same_gradients(model, (torch.randn(2, 3), ~mask), (torch.randn(2, 3), mask))


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_ctc_loss_of_labels_that_do_not_fit(zero_infinity):
    def function(scores, labels, frames, lengths):
        return [F.ctc_loss(scores.log_softmax(2), labels, frames, lengths, 0, "none", zero_infinity)]

    labels = torch.tensor([[1, 1, 2], [1, 2, 1], [2, -100, -100]])
    _assert_same(function, torch.randn(4, 3, 3), labels, torch.tensor([3, 3, 4]), torch.tensor([3, 3, 1]))


@pytest.mark.parametrize(
    ("function", "named", "way_round"),
    [
        (torch.linalg.svdvals, "svdvals", "power iteration"),
        (torch.linalg.inv, "128 columns", "solve_triangular"),
        (lambda x: x.clone().resize_(3), "resize_", "slice"),
        (lambda x: x.cfloat().real, "cfloat", "real and imaginary"),
    ],
)
def test_refusal_names_a_way_round(function, named, way_round):
    (problem,) = emulated().check(Forward(lambda m, x: function(x)), (torch.eye(129),))
    assert named in problem.message and way_round in problem.fix
