"""Seeded combinations of attributes, and old opsets, against onnxruntime."""

import random

import numpy as np
import pytest
from support.lowering import assert_matches_onnxruntime, make_model, normal

pytest.importorskip("onnxruntime")

SEEDS = range(12)


def check(body, inputs, stored=None, **options):
    assert_matches_onnxruntime(make_model(body, inputs, stored, **options), inputs)


def geometry(rng, rank, *, dilate=True):
    kernel = [rng.randint(1, 3) for _ in range(rank)]
    attrs = {
        "kernel_shape": kernel,
        "strides": [rng.randint(1, 3) for _ in kernel],
        "pads": [rng.randint(0, size - 1) for size in kernel * 2],
        "dilations": [rng.randint(1, 2) if dilate else 1 for _ in kernel],
    }
    return kernel, [rng.randint(5, 8) for _ in kernel], ", ".join(f"{k} = {v}" for k, v in attrs.items())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolutions(op, seed):
    rng = random.Random(seed)
    kernel, image, attrs = geometry(rng, rng.randint(1, 3))
    group = rng.choice([1, 2])
    stored = {"w": normal(4, 4 // group, *kernel), "b": normal(4)}
    check(f"y = {op}<{attrs}, group = {group}>(x, w, b)", {"x": normal(2, 4, *image)}, stored)


@pytest.mark.parametrize("seed", SEEDS)
def test_pools(seed):
    rng = random.Random(seed)
    _, image, attrs = geometry(rng, rng.randint(1, 3), dilate=seed % 2)
    body = f"""y = MaxPool<{attrs}>(x) z, i = MaxPool<{attrs}>(x)
        a = AveragePool<{attrs}, count_include_pad = {rng.randint(0, 1)}>(x)"""
    check(body, {"x": normal(2, 2, *image)}, outputs="yzia", opset=19)


@pytest.mark.parametrize("seed", SEEDS)
def test_resize(seed):
    rng = random.Random(seed)
    mode = rng.choice(["nearest", "linear", "cubic"])
    coordinates = rng.choice(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
    scales = np.array([1, 1, rng.choice([0.5, 1.5, 2, 3]), rng.choice([0.75, 1, 1.25])], np.float32)
    body = f'y = Resize<mode = "{mode}", coordinate_transformation_mode = "{coordinates}">(x, , scales)'
    check(body, {"x": normal(1, 2, 6, 7)}, {"scales": scales})


@pytest.mark.parametrize("seed", SEEDS)
def test_slices(seed):
    rng = random.Random(seed)
    stored = {name: [rng.randint(-9, 9) for _ in range(2)] for name in ("starts", "ends")}
    steps = [rng.randint(1, 3) * (1 if a % 7 < b % 7 else -1) for a, b in zip(*stored.values())]
    x = normal(7, 7) if seed % 2 else np.arange(49).reshape(7, 7)
    check("y = Slice(x, starts, ends, axes, steps)", {"x": x}, {**stored, "axes": [-1, 0], "steps": steps})


@pytest.mark.parametrize("equation", ["abc,acd->abd", "abc,dc", "abc,abc->", "abc,cd,de->eba", "abb,cb->cab"])
def test_einsum(equation):
    inputs = {
        f"x{i}": normal(*[3] * len(term), seed=i) for i, term in enumerate(equation.split("-")[0].split(","))
    }
    check(f'y = Einsum<equation = "{equation}">({", ".join(inputs)})', inputs)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Softmax(x)"),
        (12, "y = LogSoftmax<axis = 2>(x)"),
        (7, "y = Clip<min = -0.5>(x)"),
        (9, "y = Slice<starts = [1], ends = [-1], axes = [2]>(x)"),
        (9, "y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 0], value = 1.5>(x)"),
        (7, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 3.0]>(x)'),
        (10, "s = Constant<value = float[4] {1, 1, 1.5, 2}>() y = Resize(x, s)"),
        (9, "y, i = TopK<k = 2, axis = 1>(x)"),
        (11, "a, y = Split<split = [1, 3], axis = -2>(x)"),
        (11, "u = Unsqueeze<axes = [-1, 0]>(x) y = Squeeze<axes = [0]>(u)"),
        (11, "y = ReduceSum<axes = [-1, 1], keepdims = 0>(x)"),
        (10, "y = Dropout<ratio = 0.5>(x)"),
        (
            13,
            "s = SplitToSequence<axis = 1, keepdims = 0>(x) y = ConcatFromSequence<axis = -1, new_axis = 1>(s)",
        ),
    ],
)
def test_older_forms(opset, body):
    check(body, {"x": normal(2, 3, 4, 5)}, opset=opset)


@pytest.mark.parametrize("sign", [-1, 1])
def test_branch_on_data(sign):
    body = """total = ReduceSum<keepdims = 0>(x) c = Greater(total, zero)
        y = If(c) <then_branch = a () => (float[3] r) { r = Sqrt(x) },
        else_branch = b () => (float[3] s) { s = Neg(x) }>"""
    check(body, {"x": np.full(3, 4 * sign, np.float32)}, {"zero": np.float32(0)})


@pytest.mark.parametrize("start", [0.01, 3, 50])
def test_loop_that_stops_early(start):
    body = """y = Loop(n, go, x) <body = step (int64 i, bool c, float h) => (bool again, float new) {
        new = Add(h, h) again = Less(new, limit) }>"""
    check(body, {"x": np.array(start, np.float32)}, {"n": 6, "go": True, "limit": np.float32(20)})


def test_recurrence_with_other_activations():
    body = """y, h, c = LSTM<hidden_size = 2, direction = "reverse", clip = 9.0,
        activations = ["HardSigmoid", "LeakyRelu", "Softsign"], activation_alpha = [0.3, 0.1],
        activation_beta = [0.4]>(x, w, r, , n, , , p)"""
    stored = {"w": normal(1, 8, 3), "r": normal(1, 8, 2, seed=1), "p": normal(1, 6, seed=2)}
    check(body, {"x": normal(4, 2, 3, seed=3), "n": np.array([2, 4], np.int32)}, stored, outputs="yhc")
