"""CopyVarUpdate and If, and the kernels that make a token loop quick."""

import numpy as np
import pytest
from onnx import helper
from support.engine import Runner, make_model, node, normal, run_onnxruntime

from ipu_kit import emulator

UPDATE = node("gc.CopyVarUpdate", "total new", "stored")


def test_an_updated_variable_carries_over_micro_batches_and_runs():
    x = normal(6, 2)
    nodes = [node("Add", "total x", "new"), UPDATE, node("Neg", "total")]
    run = Runner(make_model(nodes, {"x": x[0]}, {"total": np.zeros(2, "f")}), constant_weights=False)
    before = np.concatenate([run.group({"x": rows}, [0] * 3).anchors["y"] for rows in (x[:3], x[3:])])
    np.testing.assert_allclose(-before, x.cumsum(0) - x, atol=1e-6)


@pytest.mark.parametrize("late_reader", [False, True])
def test_rows_are_written_in_place_only_if_nothing_reads_the_old_ones_later(late_reader):
    table = normal(4, 3)
    nodes = [
        node("Gather", "total order", "moved"),
        node("gc.ScatterReduce", "x rows moved", "new", axis=0, axis_size=4, reduction="none"),
        UPDATE,
        node("Neg", "moved" if late_reader else "new"),
    ]
    inputs = {"x": normal(2, 3), "rows": np.array([3, 1], "i"), "order": np.arange(4, dtype="i")}
    run = Runner(make_model(nodes, inputs, {"total": table}), constant_weights=False)
    for seed, order in enumerate([[0, 1, 2, 3], [1, 1, 3, 0], [0, 1, 2, 3]]):
        inputs.update(x=normal(2, 3, seed=seed), order=np.array(order, "i"))
        moved, table = table[order], table[order]
        table[inputs["rows"]] = inputs["x"]
        np.testing.assert_array_equal(-run(inputs)["y"], moved if late_reader else table)
        np.testing.assert_array_equal(run.variables["total"], table)


def test_updates_whose_order_popart_leaves_open_are_not_emulated():
    nodes = [node("Identity", "other", "new"), UPDATE, node("gc.CopyVarUpdate", "other x")]
    model = make_model(nodes, {"x": normal(2)}, {"total": normal(2), "other": normal(2)})
    with pytest.raises(emulator.NotEmulatedError, match="another variable"):
        Runner(model, constant_weights=False)


def test_a_few_rows_through_a_large_weight_of_a_graph_with_state():
    inputs, weights = (
        {"x": normal(3, 256)},
        {"w": normal(256, 300), "b": normal(300), "total": normal(3, 300)},
    )
    nodes = [node("Gemm", "x w b", "new"), UPDATE, node("Relu", "new")]
    run = Runner(make_model(nodes, inputs, weights), constant_weights=False)
    for scale in (1, 2):
        expected = (inputs["x"] @ weights["w"] * scale + weights["b"]).clip(0)
        np.testing.assert_allclose(run(inputs)["y"], expected, atol=1e-4, rtol=1e-4)
        run.variables["w"].mul_(2)


@pytest.mark.parametrize("levels", [3, 150, 10_000])
@pytest.mark.parametrize("largest", [0, 1])
def test_a_few_of_many_give_ties_to_the_lower_index(levels, largest):
    inputs = {"x": np.random.default_rng(0).integers(0, levels, (2, 400)).astype("f")}
    model = make_model([node("TopK", "x k", "v y", largest=largest)], inputs, constants={"k": np.array([5])})
    np.testing.assert_array_equal(Runner(model)(inputs)["y"], run_onnxruntime(model, inputs, ["y"])["y"])


def test_if_runs_only_the_branch_that_is_taken():
    def branch(name, *nodes):
        return helper.make_graph(nodes, f"graph_{name}", [], [helper.make_tensor_value_info(name, 1, [2, 3])])

    branches = {
        "then_branch": branch("a", node("Gather", "table rows", "found"), node("Exp", "found", "a")),
        "else_branch": branch("b", node("Neg", "x", "b")),
    }
    inputs = {"x": normal(2, 3), "rows": np.array([2, 0], "i"), "c": np.array(True)}
    model = make_model([node("If", "c", **branches)], inputs, {"table": normal(4, 3)})
    run = Runner(model)
    for changes in ({}, {"c": np.array(False), "rows": np.array([9, 9], "i")}):
        expected = run_onnxruntime(model, {**inputs, **changes}, ["y"])["y"]
        np.testing.assert_allclose(run({**inputs, **changes})["y"], expected, rtol=1e-6)
