"""Where PopART refuses a model, or differs from ONNX and torch, the engine does the same."""

import numpy as np
import pytest
from support.engine import Runner, make_model, node, normal
from support.engine_cases import IMAGE, ROW, Fixed, X, case, floats, recurrent

from ipu_kit.emulator import engine
from ipu_kit.emulator.exceptions import (
    NotEmulatedError,
    popart_exception,
    popart_runtime_error,
    poplar_exception,
)

LOSS = node("gc.IdentityLoss", "y0", "loss", reduction="Sum")
NORM = (ROW, ROW, ROW, abs(ROW))


def gradients(one, **options):
    weights = [name for name, value in one.inputs.items() if value.dtype.kind == "f"]
    return Runner(one.model(weights, [LOSS]), [], "loss", **options)(one.inputs)


@pytest.mark.parametrize(
    ("one", "message"),
    [
        (case("Relu", X, opset=13), "opsets 6 to 11"),
        (case("Erf", X, opset=8), "opsets 9 to 11"),
        (case("Range", X, X, X), "no operator ai.onnx::Range"),
        (case("Add", X, X.astype(np.float16)), "differ in type"),
        (case("Add", X, normal(3)), "do not broadcast"),
        (case("Sum", X, ROW, opset=7), "one shape"),
        (case("Reshape", X, np.int32([6, 4])), "must be known"),
        (case("Reshape", X, Fixed([5, -1])), "numbers of elements"),
        (case("Tile", X, Fixed([1, 1, 2], np.int32)), "must be int64"),
        (case("Softmax", X, axis=4), "axis 4"),
        (case("MatMul", X, normal()), "no scalars"),
        (case("MatMul", X, X), "inner sizes"),
        (
            case(
                "MatMul", X, normal(4, 5), __serialize_matmul_mode="reducing_dim", __serialize_matmul_factor=3
            ),
            "divide",
        ),
        (case("AveragePool", IMAGE, kernel_shape=[2, 2], count_include_pad=1), "count_include_pad"),
        (case("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 2]), "dilations"),
        (case("MaxPool", IMAGE, kernel_shape=[2, 2], outputs=2), "2 outputs"),
        (case("ConvTranspose", IMAGE, normal(4, 1, 2, 2), dilations=[2, 2]), "dilations"),
        (case("BatchNormalization", X[0], *NORM), "rank 3"),
        (case("Dropout", X, ratio=1.0), "ratio"),
        (case("RandomNormal", shape=[2], seed=1.0), "setRandomSeed"),
        (case("LSTM", *recurrent(4), direction="reverse"), "direction"),
        (case("gc.Nll", X, np.int32([1, 2]), reduction="Sum"), "labels"),
    ],
    ids=str,
)
def test_refused_at_construction(one, message):
    with pytest.raises(popart_exception, match=message):
        engine.load_graph(one.model(), ["y0"])


@pytest.mark.parametrize(
    ("one", "message"),
    [
        (case("Gather", X, np.int64([0])), "input 'x1' is int64"),
        (case("Cast", X, to=7), "'y0' is int64"),
        (case("Relu", X.astype(np.float64)), "float64"),
        (case("Gather", X, Fixed([2**40])), "32 bits"),
        (case("GRU", *recurrent(3), direction="bidirectional"), "direction"),
    ],
    ids=str,
)
def test_refused_only_when_compiled(one, message):
    graph = engine.load_graph(one.model(), ["y0"])
    with pytest.raises(popart_exception, match=message):
        engine.compile_graph(graph)


@pytest.mark.parametrize(
    "one",
    [
        case("BatchNormalization", IMAGE, *NORM),
        case("Pad", X, Fixed([0, 0, 1, 0, 0, 1]), mode="edge"),
        case("Resize", IMAGE, floats(), floats(1, 1, 2, 2), mode="linear"),
    ],
    ids=str,
)
def test_operators_that_run_but_cannot_be_differentiated(one):
    assert Runner(one.model(), ["y0"])(one.inputs)["y0"].size
    with pytest.raises(popart_exception, match=r"gradient|differentiate"):
        gradients(one)


@pytest.mark.parametrize("one", [case("PRelu", X, ROW), case("gc.Detach", X), case("gc.Nop", X)], ids=str)
def test_an_operator_without_a_backward_stops_the_gradient_silently(one):
    assert gradients(one) == {}


def test_what_popart_runs_and_the_engine_does_not_is_told_apart():
    with pytest.raises(NotEmulatedError, match="RoiAlign"):
        engine.load_graph(case("RoiAlign", IMAGE).model(), ["y0"])


def test_slice_steps_need_their_pattern():
    one = case("Slice", X, Fixed([0]), Fixed([4]), Fixed([2]), Fixed([2]))
    with pytest.raises(popart_exception, match="Slice2SliceSubsample"):
        Runner(one.model(), ["y0"], disabled_patterns=frozenset({"Slice2SliceSubsample"}))


@pytest.mark.parametrize(("op", "folds"), [("Mul", True), ("Max", False)])
def test_a_shape_is_known_only_through_operators_that_fold(op, folds):
    nodes = [node("Shape", "x", "shape"), node(op, "shape one", "same"), node("Reshape", "x same")]
    model = make_model(nodes, {"x": X}, constants={"one": np.int64([1])})
    if folds:
        assert [each.op for each in engine.load_graph(model, ["y"]).nodes] == ["Reshape"]
    else:
        with pytest.raises(popart_exception, match="'same' is not"):
            engine.load_graph(model, ["y"])


def test_an_integer_initializer_may_give_a_shape_but_not_be_a_variable():
    def model(op):
        return make_model([node(op, "w n", "y0"), LOSS], weights={"w": X, "n": np.int64([1, -1])})

    assert list(engine.load_graph(model("Reshape"), [], loss="loss").variables) == ["w"]
    with pytest.raises(popart_exception, match="Constant node"):
        engine.load_graph(model("Gather"), [], loss="loss")


@pytest.mark.parametrize(
    ("anchors", "loss", "message"),
    [(["z"], None, "not a tensor"), (["Gradient___y0"], None, "no gradient"), ([], "y0", "one element")],
)
def test_anchors_and_the_loss_are_checked(anchors, loss, message):
    with pytest.raises(popart_exception, match=message):
        engine.load_graph(case("Relu", X).model(), anchors, loss=loss)


def test_names_with_a_reserved_prefix_are_refused():
    with pytest.raises(popart_exception, match="reserves"):
        engine.load_graph(make_model([node("Relu", "Gradient___x")], {"Gradient___x": X}), ["y"])


@pytest.mark.parametrize("index", [-1, 2])
def test_gather_does_not_wrap_indices(index):
    one = case("Gather", X, np.int32([0, index]))
    with pytest.raises(popart_runtime_error, match=f"Gather 'y0'.*index {index} is outside"):
        Runner(one.model(), ["y0"])(one.inputs)


@pytest.mark.parametrize(
    ("one", "expected"),
    [
        (case("ReduceMax", np.float32([1, 3, 3])), [0, 1, 1]),
        (case("Min", np.float32([1, 2, 3]), floats(2)), [1, 1, 0]),
        (case("Clip", np.float32([0, 0.5, 1]), min=0.0, max=1.0, opset=10), [0, 1, 0]),
        (case("gc.Nll", np.float32([1e-9, 1]), np.array(0, np.int32), reduction="Sum"), [-1e9, 0]),
    ],
    ids=str,
)
def test_gradients_at_ties_and_bounds(one, expected):
    np.testing.assert_allclose(gradients(one)["d/x0"], expected, rtol=1e-6)


def test_nll_floors_the_loss_but_not_the_gradient_through_softmax():
    nodes = [node("Softmax", "w", "p"), node("gc.Nll", "p label", "loss", reduction="Sum")]
    model = make_model(nodes, weights={"w": np.float32([[-60, 0]])}, constants={"label": np.int32([0])})
    result = Runner(model, ["loss"], "loss")()
    assert result["loss"] == pytest.approx(-np.log(1e-7))
    np.testing.assert_allclose(result["d/w"], [[-1, 1]])


@pytest.mark.parametrize(
    ("one", "expected"),
    [
        (case("Round", np.float32([0.5, 2.5, -0.5, 0.49999997])), [1, 3, -1, 0]),
        (case("Sub", np.uint32([1]), np.uint32([2])), [2**32 - 1]),
        (case("gc.Nll", X[0], np.int32([1, 1, 1]), reduction="Mean", ignoreIndex=1), 0),
    ],
    ids=str,
)
def test_values_at_the_edges(one, expected):
    np.testing.assert_array_equal(Runner(one.model(), ["y0"])(one.inputs)["y0"], expected)


def test_a_gradient_that_needs_a_pattern_is_refused_without_it():
    one, off = case("Exp", X), frozenset({"ExpGradOp"})
    assert Runner(one.model(), ["y0"], disabled_patterns=off)(one.inputs)["y0"].size
    with pytest.raises(popart_exception, match="pattern ExpGradOp"):
        gradients(one, disabled_patterns=off)


def test_there_is_no_arithmetic_on_bytes():
    with pytest.raises(poplar_exception, match="int8"):
        Runner(case("Add", np.int8([1]), np.int8([2])).model(), ["y0"])
