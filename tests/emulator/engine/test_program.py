"""Compiling and running: fusions, anchors, randomness, custom operators, and isolation from the caller."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from onnx import helper
from support.engine import Runner, make_model, node, normal, run_onnxruntime
from torch.nn import functional as F

from ipu_kit.emulator import engine
from ipu_kit.emulator.engine import grouping
from ipu_kit.emulator.exceptions import popart_exception

MEAN = node("gc.IdentityLoss", "y", "loss", reduction="Mean")
X = normal(2, 64, 192)
WEIGHTS = {"w": normal(160, 192) / 14, "b": normal(160), "v": normal(160, 176) / 13}
# Large enough for the oneDNN kernels, with one weight in each layout.
MLP = [
    node("Transpose", "w", "wt"),
    node("MatMul", "x wt", "product"),
    node("Add", "b product", "sum"),
    node("gc.GeluErf", "sum", "hidden"),
    node("MatMul", "hidden v", "out"),
    node("Tanh", "out"),
    MEAN,
]


def eager_mlp(x):
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in {**WEIGHTS, "x": x}.items()}
    tensors["product"] = F.linear(tensors["x"], tensors["w"])
    tensors["product"].retain_grad()
    tensors["y"] = (F.gelu(tensors["product"] + tensors["b"]) @ tensors["v"]).tanh()
    tensors["loss"] = tensors["y"].mean()
    (tensors["loss"] * 100).backward()
    gradients = {f"Gradient___{name}": tensors[name].grad for name in [*WEIGHTS, "x", "product"]}
    return {name: value.detach().numpy() for name, value in {**tensors, **gradients}.items()}


@pytest.mark.parametrize(
    "anchors", [["loss"], ["product", "Gradient___product", "Gradient___x"], ["Gradient___w"]]
)
@pytest.mark.parametrize("allowance", [0, 2**20])
def test_a_group_gives_each_micro_batch_its_anchors_and_sums_the_gradients(anchors, allowance, monkeypatch):
    monkeypatch.setattr(grouping, "_BASE_ALLOWANCE", allowance)
    batches = normal(5, *X.shape)
    runner = Runner(make_model(MLP, {"x": X}, WEIGHTS), anchors, "loss")
    result, expected = runner.group({"x": batches}, range(5), loss_scale=100), [eager_mlp(x) for x in batches]
    for name in anchors:
        np.testing.assert_allclose(
            result.anchors[name], np.stack([each[name] for each in expected]), atol=1e-5
        )
    for name in WEIGHTS:
        assert result.gradients[name].is_contiguous()
        total = sum(each[f"Gradient___{name}"] for each in expected)
        np.testing.assert_allclose(result.gradients[name], total, atol=1e-5)


@pytest.mark.parametrize("constant_weights", [True, False])
def test_fused_linear_layers_infer_as_torch_does(constant_weights):
    runner = Runner(make_model(MLP, {"x": X}, WEIGHTS), constant_weights=constant_weights)
    np.testing.assert_allclose(runner({"x": X})["y"], eager_mlp(X)["y"], atol=1e-5)


def test_folded_convolutions_follow_changes_to_their_weights():
    x = normal(2, 3, 6, 6)
    weights = {"w": normal(4, 3, 3, 3), "scale": normal(4), "mean": normal(4, seed=1), "var": normal(4) ** 2}
    nodes = [
        node("Conv", "x w", "conv", pads=[1] * 4),
        node("BatchNormalization", "conv scale mean mean var", "norm"),
        node("Relu", "norm"),
    ]
    runner = Runner(make_model(nodes, {"x": x}, weights), constant_weights=False)
    for change in [
        lambda: None,
        runner.variables["var"].sqrt_,
        lambda: runner.variables.update(w=torch.ones(4, 3, 3, 3)),
    ]:
        change()
        current = {name: value.numpy() for name, value in runner.variables.items()}
        expected = run_onnxruntime(make_model(nodes, {"x": x}, current), {"x": x}, ["y"])["y"]
        np.testing.assert_allclose(runner({"x": x})["y"], expected, rtol=1e-4, atol=1e-4)


def test_gradients_never_share_memory():
    model = make_model([node("Add", "a b"), MEAN], weights={"a": normal(1), "b": normal(1)})
    gradients = Runner(model, [], "loss").group({}, [0]).gradients
    gradients["a"].zero_()
    assert gradients["b"] == 1


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu")])
def test_the_callers_modes_change_nothing(context):
    results = []
    for each in (nullcontext, context):
        with each():
            results.append(Runner(make_model(MLP, {"x": X}, WEIGHTS), ["loss"], "loss")({"x": X}))
    np.testing.assert_equal(*results)


def test_names_never_become_code():
    name = "x);raise(SystemExit)#\n"
    proto = node("Neg", "x", name=name)
    proto.input[0] = name
    assert Runner(make_model([proto], {name: X}))({name: X})["y"].sum() == -X.sum()


def test_progress_rises_to_its_total():
    calls = []
    engine.compile_graph(
        engine.load_graph(make_model(MLP, {"x": X}, WEIGHTS), ["y"]), lambda *call: calls.append(call)
    )
    assert calls == sorted(calls)
    assert [done == total for done, total in calls] == [False] * (len(calls) - 1) + [True]


def dropout_runner(loss="loss"):
    nodes = [node("Dropout", "w", "y mask", ratio=0.25), node("Dropout", "w", "other", ratio=0.25), MEAN]
    return Runner(make_model(nodes, weights={"w": np.ones(20_000, np.float32)}), ["y", "mask", "other"], loss)


def test_dropout_scales_what_it_keeps_and_reuses_its_mask_for_the_gradient():
    result = dropout_runner()(loss_scale=20_000)
    assert result["mask"].mean() == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(result["y"], result["mask"] / 0.75, rtol=1e-6)
    np.testing.assert_allclose(result["d/w"], result["y"], rtol=1e-6)
    assert (dropout_runner(loss=None)()["y"] == 1).all()


def test_random_numbers_depend_on_the_seed_and_the_operator_alone():
    runner, state = dropout_runner(), torch.get_rng_state()
    group = runner.group({}, [3, 4]).anchors
    np.testing.assert_array_equal(group["y"][1], runner(seed=4)["y"])
    assert (group["y"][0] != group["y"][1]).any()
    assert (group["y"] != group["other"]).any()
    assert torch.equal(state, torch.get_rng_state())


def test_shaped_dropout_drops_whole_slices():
    nodes = [node("gc.ShapedDropout", "w", shape=[50, 1], ratio=0.5), MEAN]
    y = Runner(make_model(nodes, weights={"w": np.ones((2, 50, 3), np.float32)}), ["y"], "loss")()["y"]
    assert set(y.sum((0, 2))) == {0, 12}


@pytest.mark.parametrize(
    ("op", "attributes", "mean", "deviation"),
    [
        ("RandomNormal", {"mean": 2.0, "scale": 3.0}, 2, 3),
        ("RandomUniform", {"low": -1.0, "high": 5.0}, 2, 3**0.5),
    ],
)
def test_samples_have_their_distribution(op, attributes, mean, deviation):
    nodes = [node(op, "", shape=[20_000], **attributes), node(f"{op}Like", "y", "like", **attributes)]
    for samples in Runner(make_model(nodes), ["y", "like"]).group({}, [0, 1]).anchors.values():
        np.testing.assert_allclose(
            [samples.mean(1), samples.std(1)], [[mean] * 2, [deviation] * 2], atol=0.08
        )


def custom_model(op):
    proto = node(op, "w", power=3)
    proto.domain = "test.ops"
    return make_model([proto, MEAN], weights={"w": np.float32([2])})


def test_a_custom_operator_runs_as_its_torch_function():
    engine.register_custom_op("test.ops", "Power", lambda x, power: x**power)
    result = Runner(custom_model("Power"), ["y"], "loss")()
    assert (result["y"], result["d/w"]) == (8, 12)


def test_a_custom_operator_that_is_missing_or_broken_is_named():
    engine.register_custom_op("test.ops", "Broken", lambda x: x)
    for op, message in [("Absent", "no custom one"), ("Broken", "power")]:
        with pytest.raises(popart_exception, match=f"{op}.*{message}"):
            Runner(custom_model(op))


def test_one_node_is_typed_and_folded_for_the_builder():
    types = {"x": engine.TensorType.of(X)}
    found, values = engine.infer_node(node("Shape", "x"), {"": 11}, types, {})
    assert (found["y"].shape, values["y"].tolist()) == ((3,), [2, 64, 192])
    assert engine.infer_node(node("Add", "x unknown"), {"": 11}, types, {}) == ({}, {})


def test_a_graph_can_be_called_twice_and_differentiated():
    formal = [helper.make_empty_tensor_value_info(name) for name in ["a", "b"]]
    square = helper.make_graph([node("Mul", "a a", "b")], "square", formal[:1], formal[1:])
    nodes = [node("gc.Call", "w", "once", callee=square), node("gc.Call", "once", callee=square), MEAN]
    result = Runner(make_model(nodes, weights={"w": np.float32([2])}), ["y"], "loss")()
    assert (result["y"], result["d/w"]) == (16, 32)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("tied", [False, True])
def test_a_large_table_gets_the_gradients_of_the_rows_that_were_read(dtype, tied):
    rows, table = np.int32([[3, 3], [99, 3], [0, 7]]), normal(100, 4, dtype=dtype)
    nodes = [node("Gather", "w rows", "read"), node("Concat", "read w" if tied else "read", axis=0)]
    model = make_model(
        [*nodes, node("gc.IdentityLoss", "y", "loss", reduction="Sum")], {"rows": rows[0]}, {"w": table}
    )
    gradient = Runner(model, [], "loss").group({"rows": rows}, range(3)).gradients["w"]
    np.testing.assert_array_equal(gradient.T, [np.bincount(rows.ravel(), minlength=100) + 3 * tied] * 4)


@pytest.mark.parametrize("stochastic", [False, True])
def test_fused_linear_layers_train_in_float16(stochastic):
    x, weights = X.astype(np.float16), {name: value.astype(np.float16) for name, value in WEIGHTS.items()}
    runner = Runner(make_model(MLP, {"x": x}, weights), ["y"], "loss", stochastic_rounding=stochastic)
    actual, expected = runner({"x": x}, loss_scale=100), eager_mlp(X)
    np.testing.assert_allclose(actual["y"], expected["y"], atol=5e-3)
    for name in weights:
        np.testing.assert_allclose(actual[f"d/{name}"], expected[f"Gradient___{name}"], atol=2e-3)


@pytest.mark.parametrize(
    ("op", "x", "w"), [("MatMul", X, normal(192, 160)), ("Conv", X[None], normal(4, 2, 1, 1))]
)
def test_a_fused_relu_hides_no_nan(op, x, w):
    model = make_model([node(op, "x w", "product"), node("Relu", "product")], {"x": x}, {"w": w})
    assert np.isnan(Runner(model)({"x": x * np.nan})["y"]).all()
