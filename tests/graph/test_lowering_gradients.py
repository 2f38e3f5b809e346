"""Lowered operators give torch's gradients, above all where PopART's own forms would not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.lowering import assert_trains_like, normal

IMAGE = normal(2, 3, 5, 6)
ROWS = normal(4, 6)
TIED = np.array([[1, 3, 3, 0], [2, 2, 2, 2], [0, 0, 5, 1]], np.float32)
INDICES = np.array([[0, -1, 2], [3, 3, -6], [1, 0, 5], [2, 4, 4]])


def floats(*values):
    return np.array(values, np.float32)


def resized(**options):
    return lambda x: F.interpolate(x, **options)


def resize_node(mode, coordinates, extra=""):
    return (
        f'y = Resize<mode = "{mode}", coordinate_transformation_mode = "{coordinates}"{extra}>(x, , , size)'
    )


SIZE = {"size": [2, 3, 8, 4]}
PADS = {"pads": [0, 0, 2, 1, 0, 0, 1, 3]}
POOL = "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"

# The model, torch's function, x, and the constants.
ONE_INPUT = {
    **{
        f"pad-{mode}": (
            f'y = Pad<mode = "{mode}">(x, pads)',
            lambda x, m=name: F.pad(x, (1, 3, 2, 1), m),
            IMAGE,
            PADS,
        )
        for mode, name in [("reflect", "reflect"), ("edge", "replicate"), ("wrap", "circular")]
    },
    "crop": ("y = Pad(x, pads)", lambda x: F.pad(x, (-1, 2, 1, -2)), ROWS, {"pads": [1, -1, -2, 2]}),
    "linear": (resize_node("linear", "half_pixel"), resized(size=(8, 4), mode="bilinear"), IMAGE, SIZE),
    "cubic": (
        resize_node("cubic", "align_corners"),
        resized(size=(8, 4), mode="bicubic", align_corners=True),
        IMAGE,
        SIZE,
    ),
    "nearest": (
        resize_node("nearest", "asymmetric", ', nearest_mode = "floor"'),
        resized(size=(8, 4)),
        IMAGE,
        SIZE,
    ),
    "average-pool": (
        f"y = AveragePool<{POOL}, count_include_pad = 1, ceil_mode = 1>(x)",
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        IMAGE,
        {},
    ),
    "max-pool": (
        f"y = MaxPool<{POOL}, ceil_mode = 1>(x)",
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        IMAGE,
        {},
    ),
    "dilated-pool": (
        f"y = MaxPool<{POOL}, dilations = [2, 2]>(x)",
        lambda x: F.max_pool2d(x, 3, 2, 1, 2),
        IMAGE,
        {},
    ),
    "lp-pool": ("y = LpPool<kernel_shape = [2, 2]>(x)", lambda x: F.lp_pool2d(x, 2, 2, 1), IMAGE, {}),
    "strided-slice": (
        "y = Slice(x, starts, ends, axes, steps)",
        lambda x: x[1::2].flip(1)[:, ::4],
        ROWS,
        {"starts": [1, -1], "ends": [2**63 - 1, -(2**63)], "axes": [0, 1], "steps": [2, -4]},
    ),
    "max-ties": ("y = ReduceMax(x, axes)", lambda x: x.amax(1, True), TIED, {"axes": [1]}),
    "min-ties": ("y = ReduceMin<keepdims = 0>(x, axes)", lambda x: x.amin(1), TIED, {"axes": [1]}),
    "product-with-zeros": ("y = ReduceProd(x, axes)", lambda x: x.prod(1, True), TIED, {"axes": [1]}),
    "norm-of-zero": (
        "y = ReduceL2(x, axes)",
        lambda x: x.norm(2, 1, True),
        TIED * floats([1], [0], [1]),
        {"axes": [1]},
    ),
    "large-log-sum-exp": (
        "y = ReduceLogSumExp(x, axes)",
        lambda x: x.logsumexp(1, True),
        ROWS + 100,
        {"axes": [1]},
    ),
    "clamp-at-bounds": (
        "y = Clip(x, a, b)",
        lambda x: x.clamp(1, 3),
        TIED,
        {"a": np.float32(1), "b": np.float32(3)},
    ),
    "relu6": ("y = Clip(x, a, b)", F.relu6, TIED * 2, {"a": np.float32(0), "b": np.float32(6)}),
    "softmax-axis": ("y = Softmax<axis = 1>(x)", lambda x: x.softmax(1), IMAGE, {}),
    "trilu": ("y = Trilu<upper = 0>(x, k)", lambda x: x.tril(1), IMAGE, {"k": 1}),
    "cumsum": ("y = CumSum<reverse = 1>(x, axis)", lambda x: x.flip(1).cumsum(1).flip(1), ROWS, {"axis": -1}),
    "top-k": ("y, i = TopK<largest = 0>(x, k)", lambda x: x.topk(2, largest=False)[0], ROWS, {"k": [2]}),
    "determinant": ("y = Det(x)", torch.det, normal(2, 4, 4), {}),
    "trace": ('y = Einsum<equation = "bii->b">(x)', lambda x: torch.einsum("bii->b", x), normal(2, 4, 4), {}),
    "celu": ("y = Celu<alpha = 2.0>(x)", lambda x: F.celu(x, 2.0), ROWS, {}),
    "mish": ("y = Mish(x)", F.mish, ROWS, {}),
    "hard-swish": ("y = HardSwish(x)", F.hardswish, ROWS * 3, {}),
    "fold": (
        "y = Col2Im<pads = [1, 0, 1, 0]>(x, image, block)",
        lambda x: F.fold(x, (3, 4), (2, 2), padding=(1, 0)),
        normal(2, 8, 12),
        {"image": [3, 4], "block": [2, 2]},
    ),
}


@pytest.mark.parametrize("name", ONE_INPUT)
def test_one_input(name):
    body, function, x, stored = ONE_INPUT[name]
    assert_trains_like(lambda x: function(x), body, {"x": x}, stored=stored)


def assign_rows(x, w):
    x = x.clone()
    x[[3, 1]] = w
    return x


# The model, torch's function, x, w, and the streamed inputs.
TWO_INPUTS = {
    "prelu": ("y = PRelu(x, w)", lambda x, w: F.prelu(x, w.flatten()), IMAGE, normal(3, 1, 1), {}),
    "max-ties": ("y = Max(x, w)", lambda x, w: torch.maximum(x, w), TIED, floats(1, 2, 3, 0), {}),
    "fmod": ("y = Mod<fmod = 1>(x, w)", lambda x, w: torch.fmod(x, w), ROWS * 4, normal(6, seed=1), {}),
    "gemm": ("y = Gemm<transB = 1, alpha = 0.5>(x, w)", lambda x, w: 0.5 * x @ w.T, ROWS, normal(3, 6), {}),
    "einsum": (
        'y = Einsum<equation = "...ij,kj->k...i">(x, w)',
        lambda x, w: torch.einsum("...ij,kj->k...i", x, w),
        IMAGE,
        ROWS,
        {},
    ),
    "layer-norm": (
        "y = LayerNormalization<axis = 2>(x, w)",
        lambda x, w: F.layer_norm(x, (5, 6), w),
        IMAGE,
        normal(5, 6),
        {},
    ),
    "instance-norm": (
        "y = InstanceNormalization(x, w, w)",
        lambda x, w: F.instance_norm(x, weight=w, bias=w),
        IMAGE,
        normal(3),
        {},
    ),
    "dilated-transposed-conv": (
        "y = ConvTranspose<strides = [2, 1], dilations = [2, 3], pads = [1, 0, 1, 0], group = 3>(x, w)",
        lambda x, w: F.conv_transpose2d(x, w, None, (2, 1), (1, 0), 0, 3, (2, 3)),
        IMAGE,
        normal(3, 2, 2, 2),
        {},
    ),
    **{
        f"grid-{mode}-{padding}": (
            f'y = GridSample<mode = "{mode}", padding_mode = "{padding}">(x, w)',
            lambda x, w, m=mode, p=padding: F.grid_sample(x, w, m, p, align_corners=False),
            IMAGE,
            normal(2, 3, 4, 2, seed=1),
            {},
        )
        for mode, padding in [("bilinear", "zeros"), ("bilinear", "reflection"), ("bicubic", "border")]
    },
    "negative-gather": (
        "g = Gather<axis = 1>(x, i) y = Mul(g, w)",
        lambda x, w, i: x[:, i] * w,
        ROWS,
        normal(3),
        {"i": INDICES},
    ),
    "gather-elements": (
        "g = GatherElements<axis = 1>(x, i) y = Mul(g, w)",
        lambda x, w, i: x.gather(1, i % 6) * w,
        ROWS,
        normal(3),
        {"i": INDICES[:3]},
    ),
    "gather-nd": (
        "g = GatherND(x, i) y = Mul(g, w)",
        lambda x, w, i: x[i[:, 0], i[:, 1]] * w,
        IMAGE,
        normal(6),
        {"i": np.array([[1, -1], [0, 2], [1, 2]])},
    ),
    **{
        f"scatter-{reduction}": (
            f'y = ScatterElements<axis = 1, reduction = "{reduction}">(x, i, w)',
            lambda x, w, i, r=name: x.scatter_reduce(1, i % 6, w, r),
            ROWS,
            normal(3, 3, seed=1),
            {"i": INDICES[:3]},
        )
        for reduction, name in [("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin")]
    },
    "scatter-nd": (
        "y = ScatterND(x, i, w)",
        lambda x, w, i: assign_rows(x, w),
        ROWS,
        normal(2, 6),
        {"i": np.array([[-1], [1]])},
    ),
    "fixed-scatter-nd": (
        "i = Constant<value = int64[2, 1] {3, 1}>() y = ScatterND(x, i, w)",
        assign_rows,
        ROWS,
        normal(2, 6),
        {},
    ),
}


@pytest.mark.parametrize("name", TWO_INPUTS)
def test_two_inputs(name):
    body, function, x, w, inputs = TWO_INPUTS[name]
    assert_trains_like(function, body, {"x": x, "w": w}, inputs)


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 4, 4)])
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_and_its_statistics(shape, training):
    stored = {"mean": normal(3, seed=1), "var": floats(0.5, 1, 2)}
    mean, var = (torch.tensor(value) for value in stored.values())
    outputs = "y, m, v" if training else "y"
    state = assert_trains_like(
        lambda x, w, b: F.batch_norm(x, mean, var, w, b, training, momentum=0.25),
        f"{outputs} = BatchNormalization<momentum = 0.75, training_mode = {int(training)}>(x, w, b, mean, var)",
        {"x": normal(*shape), "w": normal(3, seed=2), "b": normal(3, seed=3)},
        stored=stored,
    )
    torch.testing.assert_close([state["mean"], state["var"]], [mean, var])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("labels", [[[0, -100], [2, 1]], [[-100, -100], [-100, -100]]])
def test_cross_entropy(reduction, weighted, labels):
    weights = floats(0.5, 2, 1)

    def function(x, t):
        if (t == -100).all() and reduction == "mean":
            return x.sum() * 0
        return F.cross_entropy(x, t, torch.tensor(weights) if weighted else None, reduction=reduction)

    attrs, extra = f'reduction = "{reduction}", ignore_index = -100', ", c" if weighted else ""
    body = f"c = Constant<value = float[3] {{0.5, 2, 1}}>() y = SoftmaxCrossEntropyLoss<{attrs}>(x, t{extra})"
    assert_trains_like(function, body, {"x": normal(2, 3, 2)}, {"t": np.array(labels)})


@pytest.mark.parametrize("lengths", [None, [4, 2]])
@pytest.mark.parametrize(("op", "order"), [("LSTM", [0, 2, 3, 1]), ("GRU", [1, 0, 2]), ("RNN", [0])])
def test_bidirectional_recurrence(op, order, lengths):
    hidden, gates = 3, len(order)
    module = getattr(torch.nn, op)(5, hidden, bidirectional=True)

    def function(x, w, r, b, n=None):
        parts = dict(zip(["weight_ih", "weight_hh", "bias_ih", "bias_hh"], [w, r, *b.chunk(2, 1)]))
        parameters = {
            f"{name}_l0{suffix}": torch.cat([part[side].chunk(gates)[gate] for gate in order])
            for name, part in parts.items()
            for side, suffix in enumerate(["", "_reverse"])
        }
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths or [4, 4])
        y, last = torch.func.functional_call(module, parameters, (packed,))
        y = torch.nn.utils.rnn.pad_packed_sequence(y)[0].reshape(4, 2, 2, hidden).transpose(1, 2)
        return y + (last[0] + last[1] if op == "LSTM" else last)

    attrs = f'hidden_size = {hidden}, direction = "bidirectional"' + ", linear_before_reset = 1" * (
        op == "GRU"
    )
    outputs = "s, h, c" if op == "LSTM" else "s, h"
    body = f"{outputs} = {op}<{attrs}>(x, w, r, b{', n' if lengths else ''}) y = Sum({outputs})"
    shapes = {
        "x": (4, 2, 5),
        "w": (2, gates * hidden, 5),
        "r": (2, gates * hidden, hidden),
        "b": (2, 2 * gates * hidden),
    }
    weights = {name: normal(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}
    assert_trains_like(function, body, weights, {"n": np.array(lengths, np.int32)} if lengths else {})


def test_unrolled_loop():
    body = """y = Loop(n, , x) <body = step (int64 i, bool go, float[4, 6] h) => (bool again, float[4, 6] new) {
        again = Identity(go) product = MatMul(h, w) new = Tanh(product) }>"""
    function = lambda x, w: (((x @ w).tanh() @ w).tanh() @ w).tanh()  # noqa: E731
    assert_trains_like(function, body, {"x": ROWS, "w": normal(6, 6) / 3}, stored={"n": 3})
