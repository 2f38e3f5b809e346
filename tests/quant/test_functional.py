import json
from pathlib import Path

import numpy as np
import pytest
import torch

import ipu_kit as ik
from ipu_kit.quant import weight_dequantize, weight_only_linear, weight_quantize

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "quantize-vectors.json").read_text())


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize(
    "case", VECTORS, ids=lambda case: f"{case['algo']}-{case['group_size']}-{case['kind']}"
)
def test_matches_paddle_exactly(case, convert):
    weight = convert(np.array(case["weight"], np.float16))
    q, scale = weight_quantize(weight, case["algo"], case["group_size"])
    assert type(q) is type(scale) is type(weight)
    q, scale = np.asarray(q), np.asarray(scale)
    assert (q.dtype, scale.dtype) == (np.int8, np.float16)
    np.testing.assert_array_equal(scale, np.array(case["scale"], np.float16))
    expected = np.where(scale == 0, 0, case["q"]) if case["kind"] == "zero_scale" else case["q"]
    np.testing.assert_array_equal(q, expected)


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (130, 5)])
@pytest.mark.parametrize("group_size", [-1, 64, 128])
@pytest.mark.parametrize(("algo", "largest"), [("weight_only_int8", 127), ("weight_only_int4", 7)])
def test_any_shape_comes_back_within_half_a_step(shape, group_size, algo, largest):
    weight = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    restored = weight_dequantize(*weight_quantize(weight, algo, group_size), algo, group_size)
    assert (restored.shape, restored.dtype) == (shape, np.float32)
    rows = shape[0] if group_size < 0 else group_size
    for start in range(0, shape[0], rows):
        group = slice(start, start + rows)
        assert (abs(restored[group] - weight[group]) <= abs(weight[group]).max(0) / largest * 0.5001).all()


def test_the_float_just_below_a_half_rounds_down():
    weight = np.array([[127], [np.nextafter(np.float32(0.5), np.float32(0))], [0.5], [-2.5]], np.float32)
    assert weight_quantize(weight)[0].ravel().tolist() == [127, 0, 1, -3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_linear_and_its_gradient(dtype):
    torch.manual_seed(0)
    q, scale = weight_quantize(torch.randn(70, 5).to(dtype), "weight_only_int4", 64)
    x, bias = torch.randn(2, 3, 70).to(dtype).requires_grad_(), torch.randn(5).to(dtype)
    weight = q.double() * scale.double()[torch.arange(70) // 64]
    y = weight_only_linear(x, q, bias, scale, "int4", 64)
    y.float().sum().backward()
    torch.testing.assert_close(y, (x.double() @ weight + bias.double()).to(dtype))
    torch.testing.assert_close(x.grad, weight.sum(1).expand(2, 3, 70).to(dtype))


W = np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 4)
Q, SCALE = weight_quantize(W)


def test_linear_on_arrays_gives_an_array():
    np.testing.assert_allclose(weight_only_linear(W.T, Q, weight_scale=SCALE), W.T @ (Q * SCALE), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: weight_quantize(W[0]), "must be a matrix"),
        (lambda: weight_quantize(W[:0]), "must be a matrix"),
        (lambda: weight_quantize(Q), "must hold floats"),
        (lambda: weight_quantize(W.tolist()), "NumPy array"),
        (lambda: weight_quantize(W * np.nan), "NaN"),
        (lambda: weight_quantize(W, "llm.int8"), "algo must be one of"),
        (lambda: weight_quantize(W, group_size=32), "64, 128 or -1"),
        (lambda: weight_dequantize(W, SCALE), "must be int8"),
        (lambda: weight_dequantize(Q, SCALE, "weight_only_int4"), "beyond int4"),
        (lambda: weight_dequantize(Q, SCALE, group_size=64), r"scale of shape \[1, 4\]"),
        (lambda: weight_only_linear(W.T, Q), "weight_scale is missing"),
        (lambda: weight_only_linear(W, Q, weight_scale=SCALE), "does not fit"),
        (lambda: weight_only_linear(W.T, Q, W[:, 0], SCALE), "bias must have"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ik.ConfigError, match=message):
        call()
