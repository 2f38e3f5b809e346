"""Each rewrite's values and gradients against torch's own function. A group shares one build, for speed."""

import pytest
import torch
from support.small_models import Forward, emulated
from support.zoo import assert_same_gradients, assert_same_outputs
from torch import nn
from torch.nn import functional as F

WEIGHTS = torch.tensor([0.5, 2.0, 1.0, 3.0, 0.25])


def _labels(x):
    """[2, 4] classes below 5, some of them ignored."""
    return x[:, :, 0].argmax(-1).masked_fill(x[:, :, 1, 0] > 0.8, -100)


def _scores(x):
    return x[:, :, 2].transpose(1, 2)


def _bags(x, mode):
    indices = x.flatten(0, 2).argmax(-1)[:9]
    return F.embedding_bag(indices, x[0, 0], torch.tensor([0, 2, 2, 6]), mode=mode, padding_idx=1)


def _unpooled(x):
    pooled, indices = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(pooled, indices, 2, output_size=x.shape), indices


def _rows(x):
    return x[0, 0].argmax(-1) % 4


def _square(x):
    """[2, 4, 5, 5] matrices that are far from singular, and need pivoting."""
    return x[:, :, :5] / 2 + 3 * torch.eye(5).roll(1, 0)


def _positive(x):
    return x.mT @ x / 4 + torch.eye(5)


def _ctc(x, joined):
    labels, lengths = x[0, :, :2].argmax(-1) % 4 + 1, torch.tensor([2, 1, 0, 2])
    labels = labels.flatten()[:5] if joined else labels
    return F.ctc_loss(x[1].transpose(0, 1).log_softmax(-1), labels, 6 - (x[0, :, 0, 0] > 0).long(), lengths)


# Each takes a [2, 4, 6, 5] tensor.
GROUPS = {
    "elementwise": {
        "hyperbolic": lambda x: x.sinh() + x.cosh() + x.asinh(),
        "logarithms": lambda x: x.abs().log2() + x.abs().log10() + torch.logit(x.sigmoid(), 0.2),
        "exponentials": lambda x: (x / 100).expm1() * 100 + x.exp2() + x.erfc(),
        "rounding": lambda x: x.trunc() + x.frac() + x.round(decimals=1) + x.detach() // 0.3,
        "softplus": lambda x: F.softplus(x, 3, 1) + F.logsigmoid(x * 200) / 200,
        "bounds": lambda x: F.hardtanh(x.round() + x - x.detach()) + F.threshold(x, 0.2, -3.0),
        "binary": lambda x: torch.logaddexp(x[0], x[1]) + torch.hypot(x[0], x[1]) + torch.atan2(x[0], x[1]),
        "bits": lambda x: [(n >> 1, n << 2, n & 5, n | 2, ~n, (n > 0) ^ (n < 3)) for n in [(x * 9).long()]],
        "log1p": lambda x: (x.abs() * 1e-7).log1p() * 1e7,
        "fake quantisation": lambda x: (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 2, -8, 7),
            torch.fake_quantize_per_channel_affine(x, WEIGHTS / 9, torch.arange(5).int(), 3, 0, 15),
        ),
        "where": lambda x: x.where(x > 0, x * 3),
        "specials": lambda x: (
            x.detach().log().nan_to_num(1.0),
            torch.xlogy(x.relu().detach(), x.abs()),
            x.sinc(),
        ),
    },
    "reductions": {
        "moments": lambda x: x.var((0, 2), unbiased=False) + x.std(dim=(0, 2)) + x.var(),
        "norm_at_zero": lambda x: (x * (x[..., :1] > 0)).norm(dim=-1) + F.normalize(x, 3, -1).sum(-1),
        "distances": lambda x: torch.cdist(x, x, 1).sum(-1) + F.cosine_similarity(x, x[0], -1),
        "first_of_equals": lambda x: (x + (x.round() - x).detach()).max(2),
        "scans": lambda x: (
            x.cumprod(2),
            x.logcumsumexp(-1),
            *x.cummax(1),
            x.diff(2, 2, prepend=x[:, :, :1]),
        ),
        "order": lambda x: (*x.sort(stable=True), x.argsort(1, True), *x.median(2), *x.kthvalue(2)),
        "counting": lambda x: (x.detach().histc(4, -1, 1), torch.bucketize(x, WEIGHTS.sort()[0]), x.any(-1)),
        "products": lambda x: (F.bilinear(x[0], x[1], x[0, :, :5]), torch.kron(x[0, 0], x[1, 0, :2])),
    },
    "statistics": {
        "mode": lambda x: (x + (x.round() - x).detach()).mode(2),
        "quantile": lambda x: (x.quantile(WEIGHTS / 3, 2, True), x.quantile(0.3, interpolation="nearest")),
        "median": lambda x: (x + (x.round() - x).detach()).median(),
        "cov": lambda x: (x[0, 0].cov(), x[0, 1].cov(aweights=WEIGHTS), x[1, 0].corrcoef()),
        "renorm": lambda x: x.renorm(2, 2, 6.0),
        "pdist": lambda x: (F.pdist(x[0, 0]), F.pdist(x[1, 0], 1)),
        "trapezoid": lambda x: (torch.trapezoid(x[0], x[1]), torch.cumulative_trapezoid(x, dx=2, dim=1)),
        "copysign": lambda x: x[0].copysign(x[1]),
    },
    "special": {
        "lgamma": lambda x: (x.sigmoid() * 0.8 + torch.arange(-2.9, 2)).lgamma(),
        "digamma": lambda x: (x.sigmoid() * 0.8 + torch.arange(-2.9, 2)).digamma(),
        "erfinv": lambda x: (x.tanh() * 0.99).erfinv(),
        "log_ndtr": lambda x: torch.special.log_ndtr(x * 2),
        "bessel": lambda x: (x.i0(), torch.special.i1e(x * 9)),
    },
    "linear_algebra": {
        "triangular": lambda x: (
            torch.linalg.solve_triangular(_positive(x), x.mT, upper=False),
            torch.linalg.solve_triangular(_square(x) / 4, x[0], upper=True, left=False, unitriangular=True),
        ),
        "cholesky": lambda x: torch.cholesky_solve(x.mT, torch.linalg.cholesky(_positive(x))),
        "solve": lambda x: (torch.linalg.solve(_square(x), x[:, :, 5]), _square(x).inverse()),
        "determinant": lambda x: _square(x).slogdet(),
    },
    "movement": {
        "diagonals": lambda x: (x.diagonal(1, 2, 3), torch.diag_embed(x[0]), x[0, 0].trace(), x.rot90()),
        "axes": lambda x: (x.permute(0, -1, 1, -2), x.movedim((0, 1), (2, 0)), x.mT, x.unflatten(2, (2, 3))),
        "repeats": lambda x: (
            x.tile(2, 1),
            x.repeat_interleave(2, 1),
            x.repeat_interleave(torch.tensor([2, 1]), 0),
        ),
        "pieces": lambda x: (*x.tensor_split(4, 2), x.unfold(2, 3, 2), torch.hstack([x, x])),
        "padding": lambda x: [F.pad(x, (2, 1, 1, 0), mode) for mode in ("reflect", "replicate", "circular")],
        "cropping": lambda x: F.pad(x, (-1, 2, 1, -2), value=3.0),
        "masked_scatter": lambda x: x[0].masked_scatter(x[0] > 0, x[1]),
        "rows": lambda x: (
            x[0].index_add(0, _rows(x), x[1].transpose(0, 1)[:, :1].expand(6, 6, 5), alpha=2),
        ),
        "index_fill": lambda x: x.index_fill(1, _rows(x)[:2], 2.0),
        "scatter_reduce": lambda x: [
            x[0, :, 0].scatter_reduce(0, _rows(x)[:, None].expand(6, 5), x[1, 0], kind, include_self=False)
            for kind in ("sum", "mean", "amax")
        ],
    },
    "resampling": {
        "nearest": lambda x: (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (4, 7), mode="nearest-exact"),
        ),
        "bilinear": lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        "bicubic": lambda x: F.interpolate(x, (3, 9), mode="bicubic", antialias=True),
        "adaptive": lambda x: (F.adaptive_avg_pool2d(x, (4, None)), F.adaptive_max_pool2d(x, (4, 3))),
        "ceiling": lambda x: (
            F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        ),
        "unbatched": lambda x: (F.max_pool2d(x[0], 2), F.conv2d(x[0], x[..., :2, :2], padding="same")),
        "fold": lambda x: F.fold(F.unfold(x, 3, padding=1), (6, 5), 3, padding=1),
        "affine_grid": lambda x: F.affine_grid(x[:, 0, :2, :3], (2, 1, 3, 4), align_corners=False),
        "volume": lambda x: F.grid_sample(x[None], x[:1, None, :, :, :3] / 2, align_corners=False),
        "unpooling": _unpooled,
    },
    "layers": {
        "attention": lambda x: F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True),
        "masked_attention": lambda x: F.scaled_dot_product_attention(x, x, x, (x @ x.mT) > 0),
        "norms": lambda x: (
            F.layer_norm(x, (6, 5))
            + F.group_norm(x, 2)
            + F.instance_norm(x)
            + F.batch_norm(x, None, None, training=True)
        ),
        "rms_norm": lambda x: F.rms_norm(x, (5,), WEIGHTS) if hasattr(F, "rms_norm") else x,
        "bags": lambda x: [_bags(x, mode) for mode in ("sum", "mean")],
        "lstm_cell": lambda x: torch.lstm_cell(x[0, 0], (x[0, 1], x[0, 2]), *x[:, :, :5].flatten(1, 2)),
    },
    "losses": {
        "smoothed": lambda x: F.cross_entropy(_scores(x), _labels(x), WEIGHTS, label_smoothing=0.2),
        "soft_targets": lambda x: F.cross_entropy(x[0], x[1].softmax(1), label_smoothing=0.1),
        "confident": lambda x: (
            F.binary_cross_entropy_with_logits(x[0] * 99, x[1].sigmoid(), pos_weight=WEIGHTS) / 99
        ),
        "binary": lambda x: F.binary_cross_entropy(x[0].sigmoid(), (x[1] > 0).float(), WEIGHTS),
        "robust": lambda x: F.l1_loss(*x) + F.smooth_l1_loss(*x, beta=0.5) + F.huber_loss(*x, delta=2.0),
        "divergence": lambda x: F.kl_div(x[0].log_softmax(-1), x[1].softmax(-1), reduction="batchmean"),
        "margins": lambda x: (
            F.margin_ranking_loss(*x, x[0].detach().flip(0).sign()) + F.triplet_margin_loss(*x[0, :3])
        ),
        "cosine": lambda x: F.cosine_embedding_loss(x[0, 0], x[0, 1], x[1, 0, :, 0].detach().sign()),
        "ctc": lambda x: (_ctc(x, joined=False), _ctc(x, joined=True)),
        "multi_margin": lambda x: F.multi_margin_loss(x[1, 0], _rows(x), weight=WEIGHTS),
    },
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("group", GROUPS)
def test_group_matches_torch(group):
    def forward(m, x):
        return {name: function(x + m.offsets[name]) for name, function in GROUPS[group].items()}

    torch.manual_seed(0)
    # A weight for each function, so that a wrong gradient names it.
    offsets = nn.ParameterDict({name: torch.zeros(2, 4, 6, 5) for name in GROUPS[group]})
    example, data = (torch.randn(2, 4, 6, 5),), (torch.randn(2, 4, 6, 5),)
    assert_same_outputs(Forward(forward, offsets=offsets), example, data)
    assert_same_gradients(Forward(forward, offsets=offsets), example, data)


def test_query_with_nothing_to_attend_to_yields_zeros():
    model = Forward(lambda m, x, mask: F.scaled_dot_product_attention(x, x, x, mask))
    x, mask = torch.randn(1, 2, 3), torch.tensor([[[True, False], [False, False]]])
    with emulated().build(model, (x, torch.ones_like(mask))) as session:
        torch.testing.assert_close(
            session.run(x, mask)["output"], torch.stack([x[:, 0], torch.zeros(1, 3)], 1)
        )


def test_discrete_draws_have_the_right_distributions():
    def forward(m, p):
        return (
            torch.multinomial(p, 1),
            torch.multinomial(p, 2, True),
            torch.randint(2, 5, (len(p),)),
            p.bernoulli(),
        )

    p = torch.tensor([0.2, 0.0, 0.8]).expand(3000, 3)
    with emulated(random_seed=0).build(Forward(forward), (p,)) as session:
        single, double, integers, coins = session.run(p).values()
    for draws, expected in [(single, p[0]), (double, p[0]), (integers - 2, torch.ones(3) / 3)]:
        torch.testing.assert_close(draws.flatten().bincount() / draws.numel(), expected, atol=0.03, rtol=0)
    torch.testing.assert_close(coins.mean(0), p[0], atol=0.03, rtol=0)
