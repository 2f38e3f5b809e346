"""The ai.graphcore operators, and training-mode BatchNormalization, against eager PyTorch."""

import numpy as np
import pytest
import torch
from support.engine import Runner, make_model, node, normal
from support.engine_cases import IMAGE, POSITIVE, ROW, SEQUENCE, X, case, integers
from torch.nn import functional as F

LOGS, LABELS = torch.tensor(X).log_softmax(-1).numpy(), np.int32([[0, 3, 1], [1, 1, 2]])
BITS, OFFSET = integers(99, 3, 4, low=-99), np.uint32([1])


def cross_entropy(logs, labels, **arguments):
    return F.nll_loss(logs.transpose(1, 2), labels.long(), **arguments)


def packed_lstm(x, weights, bias):
    torch_order = weights[[1, 0, 2, 3]].transpose(1, 2).flatten(0, 1)
    parameters = [torch_order[:, :3], torch_order[:, 3:], bias[[1, 0, 2, 3]].flatten(), torch.zeros(20)]
    return torch.lstm(x, [torch.zeros(1, 2, 5)] * 2, parameters, True, 1, 0.0, True, False, False)[0]


def with_column(x, value):
    return torch.cat([x[:, :1], value, x[:, 2:]], 1)


def scattered(reduction):
    return lambda x, at: torch.zeros(2, 5, 4).scatter_reduce(
        1, at.long().view(1, 3, 1).expand(2, 3, 4), x, reduction, include_self=False
    )


BLOCK = {"axes": [1], "sizes": [1], "noOverlap": 1}
REFERENCES = [
    (case("gc.Gelu", X), lambda x: F.gelu(x, approximate="tanh")),
    (case("gc.GeluErf", X), lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2),
    (case("gc.Swish", X), lambda x: x * x.sigmoid()),
    (case("gc.Expm1", X), lambda x: x.exp() - 1),
    (case("gc.Log1p", POSITIVE), lambda x: (x + 1).log()),
    (case("gc.NearbyInt", np.float32([0.5, 1.5, -2.5, 0.7])), torch.round),
    (case("gc.Scale", X, scale=0.25), lambda x: x / 4),
    (case("gc.Atan2", X, ROW), torch.atan2),
    (case("gc.Fmod", X * 3, ROW, gradient=False), torch.fmod),
    (case("gc.Remainder", X * 3, ROW, gradient=False), torch.remainder),
    (case("gc.ScaledAdd", X, POSITIVE, scale0=2.0, scale1=-1.0, gradient=False), lambda a, b: 2 * a - b),
    (case("gc.IncrementMod", abs(BITS), increment=1.0, modulus=3.0), lambda x: (x + 1) % 3),
    (case("gc.BitwiseAnd", BITS, BITS[0]), lambda a, b: a & b),
    (case("gc.BitwiseOr", BITS, BITS[0]), lambda a, b: a | b),
    (case("gc.BitwiseXor", BITS, BITS[0]), lambda a, b: a ^ b),
    (case("gc.BitwiseXnor", BITS, BITS[0]), lambda a, b: (a & b) | (~a & ~b)),
    (case("gc.BitwiseNot", BITS), lambda x: -x - 1),
    (case("gc.Reshape", X, shape=[4, -1]), lambda x: x.reshape(4, 6)),
    (case("gc.Reverse", X, dimensions=[0, 2]), lambda x: x.flip(0, 2)),
    (case("gc.Slice", X, starts=[1], ends=[3], axes=[2]), lambda x: x[..., 1:3]),
    (case("gc.Subsample", X, strides=[1, 2, 3]), lambda x: x[:, ::2, ::3]),
    (case("gc.Sort", X, axis=1, descending=1), lambda x: x.sort(1, descending=True)[0]),
    (case("gc.ReduceMedian", X, axes=[1], keepdims=0), lambda x: x.median(1)[0]),
    (case("gc.Bucketize", X, np.sort(ROW), gradient=False), lambda x, edges: (x[..., None] > edges).sum(-1)),
    (case("gc.AllReduce", X, POSITIVE, ipus=[0, 1], outputs=2), torch.add),
    (
        case("gc.GroupedGather", X, np.int32([[2], [0]]), axis=1, group_size=2),
        lambda x, _: torch.stack([x[0, 2:], x[1, :1]]),
    ),
    (case("gc.ScatterReduce", X, np.int32([4, 0, 4]), axis=1, axis_size=5), scattered("sum")),
    (
        case("gc.ScatterReduce", X, np.int32([4, 0, 4]), axis=1, axis_size=5, reduction="max"),
        scattered("amax"),
    ),
    (case("gc.DynamicSlice", X, OFFSET, **BLOCK), lambda x, _: x[:, 1:2]),
    (case("gc.DynamicZero", X, OFFSET, **BLOCK), lambda x, _: with_column(x, torch.zeros(2, 1, 4))),
    (case("gc.DynamicUpdate", X, OFFSET, normal(2, 1, 4), **BLOCK), lambda x, _, new: with_column(x, new)),
    (
        case("gc.DynamicAdd", X, OFFSET, normal(2, 1, 4), **BLOCK),
        lambda x, _, y: with_column(x, x[:, 1:2] + y),
    ),
    (
        case("gc.SequenceSlice", X[0], X[1], *np.uint32([[2], [1], [0]]), zeroUnused=0, gradient=False),
        lambda source, target, *_: torch.cat([source[1:], target[2:]]),
    ),
    (case("gc.LSTM", SEQUENCE, normal(4, 8, 5) / 2, normal(4, 5), outputs=2), packed_lstm),
    (case("gc.GroupNormalization", IMAGE, ROW, ROW + 1, num_groups=2), lambda x, *p: F.group_norm(x, 2, *p)),
    (case("gc.GroupNormalization", X[0], ROW, ROW + 1, num_groups=1), lambda x, *p: F.layer_norm(x, [4], *p)),
    (
        case("gc.NormalizeImage", normal(1, 2, 2, 3), ROW[:3], ROW[1:], scale=0.5, gradient=False),
        lambda x, offsets, scales: torch.cat([(x / 2 - offsets) * scales, torch.zeros(1, 2, 2, 1)], -1),
    ),
    (case("gc.IdentityLoss", X, reduction="Mean"), torch.mean),
    (case("gc.L1", X, reduction="Sum", **{"lambda": 0.5}), lambda x: x.abs().sum() / 2),
    (case("gc.L1", X, reduction="None", **{"lambda": 2.0}), lambda x: x.abs() * 2),
    (
        case("gc.Nll", np.exp(LOGS), LABELS, reduction="Mean"),
        lambda p, labels: cross_entropy(p.log(), labels),
    ),
    *(
        (
            case("gc.Nll", LOGS, LABELS, reduction=name, inputIsLogProbability=1, ignoreIndex=1),
            lambda *inputs, name=name: cross_entropy(*inputs, reduction=name.lower(), ignore_index=1),
        )
        for name in ["Mean", "Sum", "None"]
    ),
    (
        case(
            "gc.Ctc",
            LOGS,
            np.int32([[1], [2], [3]]),
            *np.int32([[2, 2, 1], [1, 1, 1]]),
            reduction="Mean",
            blank=0,
            outDataType=0,
        ),
        lambda logs, *integers: F.ctc_loss(logs, *(each.long() for each in integers)),
    ),
]


def tensor(array):
    return torch.tensor(array.astype(np.int32) if array.dtype == np.uint32 else array)


@pytest.mark.parametrize(("case", "reference"), REFERENCES, ids=[each.op for each, _ in REFERENCES])
def test_values_and_gradients_equal_torch(case, reference):
    tensors = {name: tensor(value) for name, value in case.inputs.items()}
    weights = [name for name, each in tensors.items() if each.is_floating_point() and case.gradient]
    for name in weights:
        tensors[name].requires_grad_()
    expected = reference(*tensors.values())
    pair = {name: np.stack([value, value]) for name, value in case.inputs.items()}
    for actual in Runner(case.model(), ["y0"]).group(pair, [0, 1]).anchors["y0"]:
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-5, atol=1e-5)
    if weights:
        mix = normal(*expected.shape)
        (expected * torch.tensor(mix)).sum().backward()
        tail = [node("Mul", "y0 mix", "mixed"), node("gc.IdentityLoss", "mixed", "loss", reduction="Sum")]
        gradients = Runner(case.model(weights, tail, {"mix": mix}), [], "loss")(case.inputs)
        for name in weights:
            np.testing.assert_allclose(gradients[f"d/{name}"], tensors[name].grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("op", "unbiased"), [("gc.BatchNormalization", True), ("BatchNormalization", False)])
def test_each_micro_batch_has_its_own_batch_statistics(op, unbiased):
    batches, mix = normal(3, 2, 4, 5) * np.float32([1, 2, 3]).reshape(3, 1, 1, 1), normal(2, 4, 5)
    nodes = [
        node(op, "x scale bias mean var", "y new_mean new_var saved_mean saved_var", momentum=0.75),
        node("Mul", "y mix", "mixed"),
        node("gc.IdentityLoss", "mixed", "loss", reduction="Sum"),
    ]
    weights = {"scale": ROW, "bias": ROW + 1, "mean": ROW * 2, "var": abs(ROW)}
    runner = Runner(make_model(nodes, {"x": batches[0]}, weights, {"mix": mix}), ["y"], "loss")
    result = runner.group({"x": batches}, [0, 1, 2])

    scale, mean, variance = (
        torch.tensor(ROW, requires_grad=True),
        torch.tensor(ROW * 2),
        torch.tensor(abs(ROW)),
    )
    for x, actual in zip(torch.tensor(batches), result.anchors["y"]):
        y = F.batch_norm(x, None, None, scale, torch.tensor(ROW + 1), training=True)
        (y * torch.tensor(mix)).sum().backward()
        mean = 0.75 * mean + 0.25 * x.mean([0, 2])
        variance = 0.75 * variance + 0.25 * x.var([0, 2], unbiased=unbiased)
        np.testing.assert_allclose(actual, y.detach(), atol=1e-5)
    assert set(result.gradients) == {"scale", "bias"}
    # The backward pass whitens the 10 values of a channel with the variance that was saved.
    torch.testing.assert_close(result.gradients["scale"], scale.grad * (0.9**0.5 if unbiased else 1))
    torch.testing.assert_close([runner.variables["mean"], runner.variables["var"]], [mean, variance])


def test_strided_groups_take_every_nth_channel():
    model = case("gc.GroupNormalization", IMAGE, np.ones_like(ROW), np.zeros_like(ROW), num_groups=2)
    actual = Runner(model.model(), ["y0"], strided_group_norm=True)(model.inputs)["y0"]
    for group in range(2):
        np.testing.assert_allclose(
            actual[:, group::2], F.group_norm(torch.tensor(IMAGE[:, group::2]), 1), atol=1e-5
        )


def test_batch_statistics_of_large_images_keep_float32_accuracy():
    x, mix = normal(8, 4, 32, 32) + 3, normal(8, 4, 32, 32, seed=1) + 0.5
    nodes = [
        node("Conv", "x w", "conv"),
        node("BatchNormalization", "conv scale bias mean var", "y m v saved_mean saved_var"),
        node("Mul", "y mix", "mixed"),
        node("gc.IdentityLoss", "mixed", "loss", reduction="Sum"),
    ]
    weights = {"w": normal(4, 4, 1, 1), "scale": ROW, "bias": ROW + 1, "mean": ROW, "var": abs(ROW)}
    model = make_model(nodes, {"x": x}, weights, {"mix": mix})
    actual = Runner(model, ["y", "v", "conv", "Gradient___conv"], "loss", stable_norm=True)({"x": x})

    conv, scale, bias = (
        torch.tensor(each).double().requires_grad_() for each in (actual["conv"], ROW, ROW + 1)
    )
    variance = torch.tensor(abs(ROW)).double()
    variance = 0.9 * variance + 0.1 * conv.detach().var([0, 2, 3], unbiased=False)
    y = F.batch_norm(conv, None, None, scale, bias, training=True)
    y.backward(torch.tensor(mix).double())
    expected = {"y": y.detach(), "v": variance, "Gradient___conv": conv.grad, "d/bias": bias.grad}
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-6, atol=2e-6)
    np.testing.assert_allclose(actual["d/scale"], scale.grad, atol=2e-3)
