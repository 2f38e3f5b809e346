"""Every ai.onnx operator against onnxruntime: values, and gradients through finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from support.engine import Runner, node, normal, run_onnxruntime
from support.engine_cases import CASES

from ipu_kit import spec
from ipu_kit.emulator.engine.definition import DEFINITIONS


def float_inputs(case):
    return [name for name, value in case.inputs.items() if value.dtype == np.float32]


def first_output(case):
    return Runner(case.model(), ["y0"]).graph.types["y0"]


DIFFERENTIABLE = [
    each for each in CASES if each.gradient and float_inputs(each) and first_output(each).is_float
]


def with_loss(case, weights):
    """The loss is the first output, weighted by fixed random numbers."""
    mix = normal(*first_output(case).shape, seed=7, dtype=first_output(case).dtype)
    tail = [node("Mul", "y0 mix", "mixed"), node("gc.IdentityLoss", "mixed", "loss", reduction="Sum")]
    return case.model(weights, tail, {"mix": mix}), mix


def test_every_operator_of_popart_is_defined_but_the_control_flow():
    missing = {op for op in spec.popart_ops()["ops"]["ai.onnx"] if ("ai.onnx", op) not in DEFINITIONS}
    assert missing == {"If", "Loop", "Scan", "RoiAlign"}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_equal_onnxruntime(case):
    expected = run_onnxruntime(case.model(), case.inputs, case.output_names)
    actual = Runner(case.model(), case.output_names)(case.inputs)
    for name, value in expected.items():
        assert actual[name].shape == value.shape
        assert actual[name].dtype == (np.int32 if value.dtype == np.int64 else value.dtype)
        np.testing.assert_allclose(actual[name], value, rtol=1e-5, atol=1e-5)


# PopART's gradient of LRN is not its derivative: see test_arithmetic.py.
@pytest.mark.parametrize(
    "case", [each for each in DIFFERENTIABLE if not str(each).startswith("LRN")], ids=str
)
def test_gradients_equal_finite_differences_of_onnxruntime(case):
    weights = float_inputs(case)
    model, mix = with_loss(case, weights)
    gradients = Runner(model, ["loss"], "loss")(case.inputs)
    for name in weights:
        value = case.inputs[name]
        step = 2e-3 * np.sign(normal(*value.shape, seed=3))
        above, below = (
            run_onnxruntime(case.model(), {**case.inputs, name: value + each}, ["y0"])["y0"]
            for each in (step, -step)
        )
        terms = 2 * gradients[f"d/{name}"] * step
        assert terms.sum() == pytest.approx(
            ((above - below) * mix).sum(), abs=2e-3 * float(abs(terms).sum()) + 1e-5
        )


def three_micro_batches(inputs):
    return {name: np.stack([value, np.flip(value), np.roll(value, 1)]) for name, value in inputs.items()}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_merged_micro_batches_equal_separate_ones(case):
    floats = float_inputs(case)
    training = any(case is each for each in DIFFERENTIABLE)
    for weights in {(), tuple(floats[1:]), tuple(floats[:1])}:
        if training:
            runner = Runner(with_loss(case, weights)[0], case.output_names, "loss")
        else:
            runner = Runner(case.model(weights), case.output_names, constant_weights=False)
        streams = three_micro_batches(case.inputs)
        merged = runner.group(streams, [0, 1, 2])
        separate = [runner({name: value[index] for name, value in streams.items()}) for index in range(3)]
        for name, value in merged.anchors.items():
            np.testing.assert_allclose(
                value, np.stack([each[name] for each in separate]), rtol=1e-5, atol=1e-5
            )
        for name, value in merged.gradients.items():
            np.testing.assert_allclose(
                value, sum(each[f"d/{name}"] for each in separate), rtol=1e-4, atol=1e-4
            )


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_float16_stays_near_float32_under_every_option(case):
    def run(dtype, **options):
        def converted(each):
            is_float = isinstance(each, np.ndarray) and each.dtype == np.float32
            return each.astype(np.float16).astype(dtype) if is_float else each

        typed = replace(case, operands=tuple(map(converted, case.operands)))
        return Runner(with_loss(typed, float_inputs(case))[0], ["y0"], "loss", **options)(typed.inputs)

    expected = run(np.float32)
    for options in [{}, {"stochastic_rounding": True, "floating_point_checks": True}]:
        for name, value in run(np.float16, **options).items():
            np.testing.assert_array_equal(value, value.astype(np.float16))
            np.testing.assert_allclose(value, expected[name], atol=1e-2 * abs(expected[name]).max())
