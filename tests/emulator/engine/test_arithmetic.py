"""The engine computes what PopART's kernels would, faults included. The values are worked out from their source."""

import numpy as np
import onnx
import pytest
import torch
from support.engine import Runner, make_model, node, normal

import ipu_kit as ik
from ipu_kit import emulator
from ipu_kit.emulator import engine
from ipu_kit.emulator.exceptions import popart_exception, poplar_exception

NAN, INF = np.nan, np.inf
f, h = np.float32, np.float16
LOSS = node("gc.IdentityLoss", "y", "loss", reduction="Sum")
ROOT = node("Sqrt", "a")


@pytest.mark.parametrize(
    ("nodes", "w", "constants", "expected"),
    [
        ([node("MaxPool", "w", kernel_shape=[2])], f([[[1, 1, 1, 0]]]), {}, [[[1, 2, 2, 0]]]),
        ([node("Where", "m w z", "a"), ROOT], f([4, 4]), {"m": [True, False], "z": f(0)}, [0.25, NAN]),
        ([node("Relu", "w", "a"), ROOT], f([4, -4]), {}, [0.25, NAN]),
        ([node("Clip", "w z", "a"), ROOT], f([4, -4]), {"z": f(0)}, [0.25, NAN]),
        ([node("Elu", "w", alpha=0.5)], f([0, 1, 100]), {}, [0.75, 1, NAN]),
        ([node("Selu", "w", alpha=1.0, gamma=2.0)], h([1, 12]), {}, [2, NAN]),
        ([node("LeakyRelu", "w", alpha=0.5)], f([-1, 0]), {}, [0.5, 1]),
        ([node("HardSigmoid", "w", alpha=0.25)], f([-2, 0, 2, 3]), {}, [0.125, 0.25, 0.125, 0]),
        ([node("Shrink", "w")], f([0, 0.5, 1]), {}, [0, 0.5, 1]),
        ([node("Div", "c w")], h([2, 300]), {"c": h(6e4)}, [-1.5e4, 0]),
        ([node("LRN", "w", size=2, alpha=2.0, beta=1.0, bias=1.0)], f([[1]]), {}, [[-0.5]]),
        ([node("gc.ScatterReduce", "w i", axis_size=1, reduction="max")], f([1, 1]), {"i": [0, 0]}, [1, 1]),
        ([node("gc.ScatterReduce", "w i", axis_size=1, reduction="mul")], f([0, 2]), {"i": [0, 0]}, [NAN, 0]),
    ],
    ids=lambda value: value[0].op_type if isinstance(value, list) and hasattr(value[0], "op_type") else "",
)
def test_gradients(nodes, w, constants, expected):
    model = make_model([*nodes, LOSS], weights={"w": w}, constants=constants)
    np.testing.assert_allclose(Runner(model, [], "loss")()["d/w"], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("one", "x", "constants", "expected"),
    [
        (
            node("gc.Nll", "x i", reduction="None", inputIsLogProbability=1),
            f([[-1, -INF], [-1, -2], [-INF, 0]]),
            {"i": np.int32([0, 0, 0])},
            [NAN, 1, INF],
        ),
        (node("CumSum", "x i"), f([1, INF, 1]), {"i": np.int32(0)}, [NAN, INF, INF]),
        (node("Asinh", "x"), f([-1e4]), {}, [-INF]),
        (node("Atan", "x"), h([300]), {}, [0]),
        (node("Softplus", "x"), h([-9]), {}, [0]),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_values(one, x, constants, expected):
    model = make_model([one], {"x": x}, constants=constants)
    np.testing.assert_allclose(Runner(model)({"x": x})["y"], expected)


def test_graphcores_batch_norm_differentiates_with_the_unbiased_variance():
    x, mix, ones = normal(4, 1, 1), normal(4, 1, 1, seed=1), f([1])
    nodes = [node("gc.BatchNormalization", "x s b m v", "n m2 v2 m3 v3"), node("Mul", "n mix"), LOSS]
    model = make_model(
        nodes, weights={"x": x, "s": ones, "b": ones, "m": ones, "v": ones}, constants={"mix": mix}
    )
    inverse = 1 / x.std(ddof=1)
    whitened = (x - x.mean()) * inverse
    expected = inverse * (mix - mix.mean() - whitened * (mix * whitened).mean())
    np.testing.assert_allclose(Runner(model, [], "loss")()["d/x"], expected, rtol=1e-3)


@pytest.mark.parametrize("stable", [False, True])
def test_the_variance_needs_stable_norm_far_from_zero(stable):
    x, parameters = h(normal(16, 64) + 20), {"s": np.ones(64, h), "b": np.zeros(64, h)}
    model = make_model([node("gc.GroupNormalization", "x s b", "y m i", num_groups=1)], {"x": x}, parameters)
    error = abs(f(Runner(model, stable_norm=stable)({"x": x})["y"]).std(1) - 1).max()
    assert error < 1e-3 if stable else error > 0.05


@pytest.mark.parametrize(("op", "gates", "outputs"), [("LSTM", 4, "all y c"), ("GRU", 3, "all y")])
def test_the_final_state_alone_cannot_be_trained_on(op, gates, outputs):
    weights = {"x": normal(2, 1, 3), "w": normal(1, gates * 2, 3), "r": normal(1, gates * 2, 2)}
    with pytest.raises(popart_exception, match="gradient"):
        Runner(make_model([node(op, "x w r", outputs), LOSS], weights=weights), [], "loss")


@pytest.mark.parametrize(
    ("one", "dtype"),
    [
        (node("MatMul", "x x"), "int32"),
        (node("CumSum", "x i"), "int32"),
        (node("ReduceSum", "x"), "uint32"),
        (node("Gather", "x i"), "int16"),
        (node("Relu", "x"), "int32"),
    ],
    ids=lambda value: getattr(value, "op_type", value),
)
def test_element_types_without_a_kernel(one, dtype):
    with pytest.raises(poplar_exception, match=dtype):
        Runner(make_model([one], {"x": np.ones((2, 2), dtype)}, constants={"i": np.int32(0)}))


@pytest.mark.parametrize(
    ("one", "constants", "message"),
    [
        (node("Identity", "c"), {"c": np.zeros((0, 3), f)}, "no elements"),
        (node("Not", "c"), {"c": np.ones(8, bool)}, "past the end"),
        (node("gc.Init", "", shape=[2], data_type=9, init_type=1), {}, "tensor_type"),
    ],
    ids=["empty", "bool", "Init"],
)
def test_what_the_constructor_refuses(one, constants, message):
    with pytest.raises(popart_exception, match=message):
        engine.load_graph(make_model([one], constants=constants), ["y"])


def test_a_builders_packed_bools_keep_their_values():
    mask, x = np.arange(9) % 4 == 0, f([range(9)])
    builder = emulator.Builder()
    name = builder.addInputTensor(emulator.TensorInfo("FLOAT", [1, 9]), "x")
    y = builder.aiOnnx.where([builder.aiOnnx.constant(mask), name, builder.aiOnnx.neg([name])])
    builder.addOutputTensor(y)
    expected = np.where(mask, x, -x)
    np.testing.assert_array_equal(
        Runner(onnx.load_from_string(builder.getModelProto()), [y])({name: x})[y], expected
    )
    with ik.IpuStrategy(device="emulator").build(builder) as session:
        np.testing.assert_array_equal(*session.run(torch.tensor(x)).values(), expected)
