"""Models on which PopART's own operators would fail or differ from torch. The emulator has those faults too."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.lowering import assert_matches_onnxruntime, assert_trains_like, build, make_model, normal, run
from torch import nn

import ipu_kit as ik
from ipu_kit import spec

ROWS = torch.tensor(normal(4, 6))
MASK = torch.tensor(normal(4, 6, seed=1) > 0)
WHOLE_ROW = MASK | (torch.arange(4) == 1)[:, None]
TIED = torch.tensor(normal(2, 2, 9, 11)).round()
KINKS = torch.tensor([[-100.0, -3, -0.5, 0, 0.5, 3, 100]])
SLOTS = torch.tensor([[0, 0, 0, 1, 1, 2]]).expand(4, 6)
ROW_ORDER = torch.tensor([3, 0, 2, 1])
LABELS = (~MASK).long().argmax(1)


class Probed(nn.Module):
    """The loss is a fixed mixture of what `function` makes of the weight."""

    def __init__(self, function, value, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)
        self.weight = nn.Parameter(value.clone())

    def forward(self, one):
        y = self.function(self.weight * one, **self.layers)
        return (y * torch.tensor(normal(*y.shape, seed=9))).sum()


def assert_same_step(model, tolerance=1e-4, **options):
    """One step of SGD, against eager PyTorch. Returns the nodes that PopART was given."""
    reference, one = copy.deepcopy(model), torch.ones(1)
    before = copy.deepcopy(model.state_dict())
    loss = reference(one)
    loss.backward()
    strategy = ik.IpuStrategy(device="emulator", **options)
    with strategy.build(model, (one,), optimizer=ik.Optimizer("sgd", lr=1.0)) as session:
        np.testing.assert_allclose(session.run(one)["loss"], loss.item(), rtol=tolerance, atol=tolerance)
        state, nodes = session.state_dict(), list(session.onnx_model.graph.node)
    for name, parameter in reference.named_parameters():
        assert parameter.grad.isfinite().all()
        torch.testing.assert_close(before[name] - state[name], parameter.grad, rtol=tolerance, atol=tolerance)
    for name, buffer in reference.named_buffers():
        torch.testing.assert_close(state[name], buffer, rtol=tolerance, atol=tolerance)
    return nodes


def routed(values, indices):
    return values * ROWS.gather(1, indices.reshape(4, -1)).reshape(values.shape)


def scattered(reduction):
    return lambda x: x[:, :4].scatter_reduce(1, SLOTS, x, reduction)


def pooled(*arguments, **options):
    return lambda x: F.max_pool2d(x, *arguments, **options)


CASES = {
    "topk": (lambda x: routed(*x.topk(2)), ROWS),
    "sort": (lambda x: routed(*x.sort(descending=True)), ROWS),
    "stable sort": (lambda x: routed(*x.sort(stable=True, descending=True)), ROWS.round()),
    "kthvalue": (lambda x: routed(*x.kthvalue(2)), ROWS),
    "median": (lambda x: routed(*x.median(1)), ROWS),
    "max": (lambda x: routed(*x.max(1)) + routed(*x.min(1)), ROWS),
    "both ends": (lambda x: x.topk(2)[0] - 2 * x.topk(2, largest=False)[0], ROWS),
    "both orders": (lambda x: x.sort()[0] - 2 * x.sort(descending=True)[0], ROWS),
    "both axes": (lambda x: x.cumsum(0) - 2 * x.cumsum(1), ROWS),
    "two elus": (lambda x: F.elu(x) + F.elu(x, 0.3) + F.selu(x) + F.celu(x, 2.0), KINKS),
    "leaky relu": (lambda x: F.leaky_relu(x, 0.1) + F.leaky_relu(x, -0.3), KINKS),
    "hard sigmoid": (lambda x: F.hardsigmoid(x) + F.hardshrink(x) + F.softshrink(x), KINKS),
    "far tails": (lambda x: (x * 30).asinh() + (x * 30).atan(), KINKS),
    "pool": (pooled(2), TIED),
    "flat pool": (pooled(2), torch.ones(1, 1, 4, 4)),
    "overlapping pool": (pooled(3, 2, 1, ceil_mode=True), TIED),
    "wide pool": (pooled((5, 7), (1, 2), (2, 3)), TIED),
    "sparse pool": (pooled((1, 2), 3), TIED),
    "whole pool": (pooled((9, 11)), TIED),
    "pool of a relu": (lambda x: pooled(2)((x - 1).relu()), TIED),
    "overlapping pool of a relu": (lambda x: pooled(3, 2)((x - 1).relu()), TIED),
    "pool of a shared relu": (lambda x: pooled(2)(y := x.relu()) * y[..., :4, :5], TIED),
    "masked root": (lambda x: x.abs().masked_fill(MASK, 0).sqrt(), ROWS),
    "root of a choice": (lambda x: torch.where(MASK, x.exp(), torch.zeros_like(x)).sqrt(), ROWS),
    "root of data": (lambda x: torch.where(MASK, x.exp(), x.detach().relu()).sqrt(), ROWS),
    "bounded root": (lambda x: F.relu6(x * 5).sqrt(), ROWS),
    "masked norm": (lambda x: torch.where(WHOLE_ROW, 0, x).square().sum(1).sqrt(), ROWS),
    "clamped root": (lambda x: x.clamp(min=0).sqrt() + x.relu() ** 0.5, ROWS),
    "clamped angle": (lambda x: x.clamp(-1, 1).acos(), ROWS),
    "masked row": (lambda x: x.masked_fill(WHOLE_ROW, -math.inf).softmax(1).masked_fill(WHOLE_ROW, 0), ROWS),
    "masked classes": (lambda x: F.cross_entropy(x.masked_fill(MASK, -math.inf), LABELS), ROWS),
    "log of zero": (lambda x: F.nll_loss(x + (x.detach().abs() * ~MASK).log(), LABELS), ROWS),
    "scatter ties": (scattered("amax"), ROWS.round()),
    "scatter zeros": (scattered("prod"), ROWS.round()),
    "added rows": (lambda x: x.index_add(0, ROW_ORDER % 3, x * x), ROWS),
    "copied columns": (lambda x: x.index_copy(1, ROW_ORDER, x[:, 2:] * 3), ROWS),
    "long product": (lambda x: (x / 4 + 1).prod(), ROWS),
    "many repeats": (lambda x: x.repeat(2, 20), ROWS),
}


@pytest.mark.parametrize("name", CASES)
def test_training_matches_torch(name):
    assert_same_step(Probed(*CASES[name]))


@pytest.mark.parametrize("name", [name for name in CASES if "pool" in name])
def test_pools_match_torch_without_the_emulators_fusion(name):
    assert_same_step(Probed(*CASES[name]), enable_floating_point_checks=True)


def in_two_chunks(x, rnn):
    first, (h, c) = rnn(x[:2])
    return first + rnn(x[2:], (h.detach(), c.detach()))[0]


@pytest.mark.parametrize(
    ("layer", "function"),
    [
        (nn.LSTM, lambda x, rnn: rnn(x)[1][0]),
        (nn.LSTM, lambda x, rnn: rnn(x)[1][1]),
        (nn.LSTM, in_two_chunks),
        (nn.GRU, lambda x, rnn: rnn(x)[1]),
        (nn.RNN, lambda x, rnn: rnn(x)[1]),
    ],
)
def test_recurrent_layers_train_on_their_final_states(layer, function):
    torch.manual_seed(0)
    assert_same_step(Probed(function, ROWS.reshape(4, 2, 3), rnn=layer(3, 2, bidirectional=True)))


@pytest.mark.parametrize("rows", [2, 4, 300])
def test_batch_norm_has_torchs_gradient_and_running_variance(rows):
    value = torch.tensor(normal(rows, 3)) * 2 + 1
    assert_same_step(Probed(lambda x, norm: norm(x), value, norm=nn.BatchNorm1d(3, momentum=0.5)))


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda x: 6e4 / (x * 400), torch.tensor([1.0, 2.0])),
        (pooled(3, 2, 1), TIED[:1, :1, :4, :4]),
        (lambda x: F.softplus(x - 9) * 8000, torch.tensor([0.0, 1.0])),
        (lambda x: (x * 500).atan() + F.elu(x * 12) / 12, torch.tensor([1.0, -2.0])),
    ],
)
def test_fp16_survives_the_kernels_intermediate_values(function, value):
    assert_same_step(Probed(function, value), tolerance=1e-2, enable_fp16=True)


def test_fp16_layer_norm_far_from_zero():
    x = torch.tensor(normal(4, 64) + 30).half().float()
    with ik.IpuStrategy(device="emulator", enable_fp16=True).build(nn.LayerNorm(64), (x,)) as session:
        (y,) = session.run(x).values()
    np.testing.assert_allclose(y, F.layer_norm(x, [64]), atol=2e-2)


def test_rows_are_scattered_with_one_index_each():
    def function(x):
        return x.index_add(0, x[:, 0].argsort(), x * x)

    nodes = assert_same_step(Probed(function, ROWS))
    assert [node.op_type for node in nodes if node.op_type in ("Expand", "ScatterReduce")] == [
        "ScatterReduce"
    ]


def test_a_plain_model_keeps_the_cheap_forms():
    def function(x, head):
        return F.cross_entropy(head(x.masked_fill(MASK, -math.inf).softmax(1).relu()), LABELS)

    nodes = assert_same_step(Probed(function, ROWS, head=nn.Linear(6, 6)))
    assert not {"Pow", "Equal"} & {node.op_type for node in nodes}


ONNX_CASES = {
    "TopK": ("v, i = TopK<largest = 0>(x, k)", lambda x: x.topk(2, largest=False)),
    "Sort": ("v, i = ai.graphcore.Sort<descending = 1>(x)", lambda x: x.sort(descending=True)),
    "ReduceMedian": ("v, i = ai.graphcore.ReduceMedian<axes = [1]>(x)", lambda x: x.median(1, True)),
}


@pytest.mark.parametrize("name", ONNX_CASES)
def test_onnx_values_and_indices_both_reach_the_loss(name):
    node, function = ONNX_CASES[name]
    body = f"{node} f = Cast<to = 1>(i) y = Mul(v, f)"
    assert_trains_like(lambda x: torch.mul(*function(x)), body, {"x": ROWS.numpy()}, stored={"k": [2]})


def test_atan2_has_no_gradient_at_the_origin():
    def function(a, b):  # torch 2.0 gives NaN there too
        return torch.atan2(a, b + (a == 0)) * (a != 0)

    weights = {"a": np.float32([0, 1, -2]), "b": np.float32([0, 0, -1])}
    assert_trains_like(function, "y = ai.graphcore.Atan2(a, b)", weights)


def test_onnx_local_response_norm_trains():
    body = "y = LRN<size = 3, alpha = 0.9, beta = 0.6>(x)"
    assert_trains_like(lambda x: F.local_response_norm(x, 3, 0.9, 0.6), body, {"x": normal(2, 5, 3, 3)})


def test_onnx_dropout_trains_when_its_mask_is_read():
    body = (
        "d, m = Dropout<ratio = 0.5>(w) f = Cast<to = 1>(m) e = Mul(d, f) p = Mul(e, x) loss = ReduceSum(p)"
    )
    ones = np.ones((1, 64), np.float32)
    model = make_model(body, {"x": ones}, {"w": ones}, outputs=["loss"], opset=11)
    with build(model, {"x": ones}, optimizer=ik.Optimizer("sgd", lr=1.0)) as session:
        loss, gradient = session.run(x=ones)["loss"], 1 - session.state_dict()["w"].numpy()
    assert set(gradient.flat) == {0, 2}
    assert loss == gradient.sum()


def integers(dtype, *shape):
    bounds = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(bounds.min, bounds.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize(("left", "right"), [((2, 3, 600), (600, 4)), ((5,), (2, 5, 3)), ((3, 5), (5,))])
def test_integer_products_are_exact(left, right):
    a, b = integers(np.int32, *left), integers(np.int32, *right)
    inputs = {"a": a, "b": b}
    np.testing.assert_array_equal(run(make_model("y = MatMul(a, b)", inputs), inputs)[0], a @ b)


def test_a_product_of_bytes_is_one_matmul():
    inputs = {"a": integers(np.uint8, 3, 200), "b": integers(np.uint8, 200, 4)}
    model = make_model("y = MatMulInteger(a, b, zero, zero)", inputs, {"zero": np.uint8(7)})
    assert_matches_onnxruntime(model, inputs)
    with build(model, inputs) as session:
        assert [node.op_type for node in session.onnx_model.graph.node].count("MatMul") == 1


@pytest.mark.parametrize(
    ("body", "dtype", "function"),
    [
        ("y = CumSum(x, one)", np.int32, lambda x: x.cumsum(1, np.int32)),
        ("y = ReduceSum(x)", np.uint32, lambda x: x.sum(dtype=np.uint32, keepdims=True)),
        ("y = Abs(x)", np.uint32, lambda x: x),
        ("y = Sign(x)", np.uint32, np.sign),
        ("y = Gather(x, rows)", np.int16, lambda x: x[[2, 0]]),
        ("y, i = TopK<largest = 0>(x, two)", np.uint32, lambda x: np.sort(x)[:, :2]),
    ],
)
def test_integers_that_a_kernel_lacks(body, dtype, function):
    inputs = {"signed": integers(np.int32, 3, 7)}  # torch 2.0 has no uint32
    stored = {"one": 1, "two": [2], "rows": [2, 0], "like": dtype(0)}
    model = make_model(f"x = CastLike(signed, like) {body}", inputs, stored)
    np.testing.assert_array_equal(run(model, inputs)[0], function(inputs["signed"].astype(dtype)))


def test_a_type_that_no_cast_can_mend_is_listed():
    inputs = {"x": np.ones(3, np.int32)}
    (problem,) = ik.IpuStrategy(device="emulator").check(make_model("y = Exp(x)", inputs), inputs)
    assert (problem.kind, problem.fix) == ("dtype", "Cast it to float32.")


@pytest.mark.parametrize(
    "body",
    ["y = Slice(x, zero, zero, one)", "e = Slice(x, zero, zero, one) t = Transpose(e) y = MatMul(e, t)"],
)
def test_empty_tensors(body):
    inputs = {"x": normal(2, 3)}
    assert_matches_onnxruntime(make_model(body, inputs, {"zero": [0], "one": [1]}), inputs)


def test_no_bool_constant_is_written():
    inputs = {"x": ROWS.numpy()}
    model = make_model("n = Neg(x) y = Where(mask, x, n)", inputs, {"mask": MASK.numpy()})
    assert_matches_onnxruntime(model, inputs)
    with build(model, inputs) as session:
        constants = [
            node.attribute[0].t for node in session.onnx_model.graph.node if node.op_type == "Constant"
        ]
    assert [tensor.data_type for tensor in constants] == [2]


def test_an_attribute_that_popart_does_not_compare_has_one_value():
    """Its outliner could take such operators for one another even on different tensors."""
    names = ["both ends", "both orders", "both axes", "two elus"]
    model = Probed(lambda x: sum(CASES[name][0](x).sum() for name in names), ROWS)
    forms = {
        (node.op_type, *(each.SerializeToString() for each in node.attribute if each.name in unkeyed))
        for node in assert_same_step(model)
        if (unkeyed := spec.limits(node.op_type).get("unkeyed"))
    }
    assert sorted(op for op, *_ in forms) == ["Sort", "TopK"]
