"""float16: rounding after each operator, stochastic rounding, and floating-point checks."""

import numpy as np
import pytest
import torch
from support.engine import Runner, make_model, node, normal

from ipu_kit.emulator.engine import round_to_half
from ipu_kit.emulator.exceptions import popart_exception, poplar_application_runtime_error

ONE = np.float16([1])
SUM = node("gc.IdentityLoss", "y", "loss", reduction="Sum")


def test_every_result_is_rounded_as_numpy_rounds_it():
    x, w, b = (normal(*shape, dtype=np.float16) for shape in [(16, 8), (8, 4), (4,)])
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "s"), node("Exp", "s", "e"), node("Mul", "e b")]
    actual = Runner(make_model(nodes, {"x": x}, {"w": w, "b": b}))({"x": x})["y"]
    product = (x.astype(np.float64) @ w).astype(np.float16)
    np.testing.assert_array_equal(actual, np.exp((product + b).astype(np.float64)).astype(np.float16) * b)


@pytest.mark.parametrize(("value", "expected"), [(300, np.inf), (1e-4, 0)])
def test_an_intermediate_overflows_and_underflows(value, expected):
    x = np.float16([value])
    model = make_model([node("Mul", "x x", "square"), node("Div", "square x")], {"x": x})
    assert Runner(model)({"x": x})["y"] == expected


@pytest.mark.parametrize(("loss_scale", "expected"), [(1, 0), (1024, 2**-6), (2**17, np.inf)])
def test_gradients_underflow_without_loss_scaling_and_overflow_with_too_much(loss_scale, expected):
    nodes = [
        node("gc.Scale", "w", "a", scale=2.0**10),
        node("gc.Scale", "a", "b", scale=2.0**-13),
        node("gc.Scale", "b", scale=2.0**-13),
        SUM,
    ]
    assert Runner(make_model(nodes, weights={"w": ONE}), [], "loss")(loss_scale=loss_scale)["d/w"] == expected


def test_the_observer_sees_each_rounded_and_scaled_gradient():
    nodes = [node("Mul", "w w", "a"), node("gc.Scale", "a", scale=0.1), SUM]
    seen = {}
    runner = Runner(make_model(nodes, weights={"w": ONE}), [], "loss", observed=["a", "w"])
    runner(loss_scale=8, observer=lambda name, gradient: seen.update({name: gradient.item()}))
    assert seen == {"a": np.float16(0.8), "w": np.float16(1.6)}


@pytest.mark.parametrize("value", [1.0001, -1000.1, 2047.9, 3.3e-5, 1.7e-7, 1e-8, -2e-9])
def test_stochastic_rounding_is_unbiased_and_picks_a_neighbour(value):
    rounded = round_to_half(torch.full([400_000], value), seed=5).double().numpy()
    low, high = np.unique(rounded)
    assert low < value < high
    assert np.nextafter(np.float16(low), np.float16(np.inf)) == high
    assert abs(rounded.mean() - np.float32(value)) < 2e-3 * (high - low)


def test_one_element_is_unbiased_over_seeds():
    mean = np.mean([round_to_half(torch.tensor(1 + 2**-12), seed).item() for seed in range(2000)])
    assert mean - 1 == pytest.approx(2**-12, rel=0.15)


def test_stochastic_rounding_keeps_every_value_that_float16_holds():
    values = torch.from_numpy(np.arange(2**16).astype(np.uint16).view(np.float16).astype(np.float32)).repeat(
        8
    )
    torch.testing.assert_close(round_to_half(values, seed=1), values, rtol=0, atol=0, equal_nan=True)
    assert round_to_half(torch.tensor([65536.0, -1e38]), seed=1).tolist() == [np.inf, -np.inf]


def test_a_graph_rounds_results_and_gradients_stochastically_by_seed():
    w = np.ones(20_000, np.float16)
    model = make_model([node("gc.Scale", "w", scale=1 + 2**-12), SUM], weights={"w": w})
    runner = Runner(model, ["y"], "loss", stochastic_rounding=True)
    first, again, other = runner(seed=1), runner(seed=1), runner(seed=2)
    for name in ["y", "d/w"]:
        assert first[name].mean(dtype=np.float64) - 1 == pytest.approx(2**-12, rel=0.1)
        assert (first[name] == again[name]).all()
        assert (first[name] != other[name]).any()


def test_checks_name_the_first_operator_that_overflows():
    nodes = [node("Exp", "x", "e", name="encoder/0/Exp"), node("Sub", "e e", name="head/Sub")]
    runner = Runner(make_model(nodes, {"x": ONE}), floating_point_checks=True)
    assert runner({"x": ONE})["y"] == 0
    with pytest.raises(
        poplar_application_runtime_error, match=r"Inf in the forward pass of Exp.*'encoder\.0'"
    ):
        runner({"x": ONE * 12})


def test_checks_name_the_operator_whose_gradient_is_not_finite():
    nodes = [node("Mul", "w w", "a", name="first/Mul"), node("Sqrt", "a", name="norm/Sqrt"), SUM]
    runner = Runner(make_model(nodes, weights={"w": np.float32([0])}), [], "loss", floating_point_checks=True)
    with pytest.raises(poplar_application_runtime_error, match=r"Inf in the backward pass of Sqrt.*'norm'"):
        runner()


def test_checks_allow_a_mask_of_infinities_until_it_makes_a_nan():
    def run(mask):
        nodes = [node("Add", "x mask", "masked"), node("Softmax", "masked", axis=0)]
        model = make_model(nodes, {"x": ONE}, constants={"mask": np.float16(mask)})
        return Runner(model, floating_point_checks=True)({"x": ONE})["y"]

    assert run([0, -np.inf]).tolist() == [1, 0]
    with pytest.raises(poplar_application_runtime_error, match="NaN in the forward pass of Softmax"):
        run([-np.inf, -np.inf])


def test_stochastic_rounding_loses_no_nan_and_keeps_zero_positive():
    assert round_to_half(torch.full([99], -1, dtype=torch.int32).view(torch.float32), seed=1).isnan().all()
    assert not round_to_half(torch.zeros(99), seed=1).signbit().any()


def test_rounding_leaves_the_float32_side_of_a_cast_alone():
    nodes = [
        node("Cast", "w", "narrow", to=10),
        node("Cast", "narrow", "wide", to=1),
        node("Add", "wide other", "sum"),
        node("gc.Scale", "sum", scale=0.1),
        SUM,
    ]
    runner = Runner(make_model(nodes, weights={"w": np.float32([0.1]), "other": np.float32([0])}), [], "loss")
    result = runner()
    assert runner.variables["w"].numpy() == result["d/other"] == np.float32(0.1)
    assert result["d/w"] == np.float16(0.1)


@pytest.mark.parametrize(("op", "inputs"), [("Clip", "x value"), ("Pad", "x pads value")])
def test_a_bound_or_a_fill_value_must_be_float32(op, inputs):
    constants = {"pads": np.int64([1, 1]), "value": np.float16(0.5)}
    with pytest.raises(popart_exception, match="must be float32, not float16"):
        Runner(make_model([node(op, inputs)], {"x": ONE}, constants=constants))


@pytest.mark.parametrize(("value", "count", "expected"), [(100, 1000, np.inf), (0.5, 70_000, 0), (3, 10, 3)])
def test_a_mean_keeps_its_sum_and_its_count_in_float16(value, count, expected):
    x = np.full(count, value, np.float16)
    assert Runner(make_model([node("ReduceMean", "x")], {"x": x}))({"x": x})["y"] == expected


def gradient_of_micro_batches(factors, loss_scale=1.0):
    """Of a float16 weight that is large enough for the micro-batches to run stacked."""
    x = np.float16(factors).reshape(-1, 1)
    nodes = [node("Mul", "x w", "p"), node("gc.Scale", "p", scale=2.0**-10), SUM]
    runner = Runner(make_model(nodes, {"x": x[0]}, {"w": np.zeros(2**16, np.float16)}), [], "loss")
    return runner.group({"x": x}, [0] * len(x), loss_scale=loss_scale).gradients["w"][0].item()


def test_stacked_micro_batches_overflow_and_underflow_as_each_would():
    assert gradient_of_micro_batches([1, 2, 3, 4], 2.0**10) == 10
    assert gradient_of_micro_batches([40_000] * 4, 2.0**10) == 160_000
    assert gradient_of_micro_batches([40_000, -30_000], 2.0**11) == np.inf
    assert gradient_of_micro_batches([2.0**-16] * 8) == 0
