"""The SPMD rules against Paddle's recorded answers, and against running each operator shard by shard."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import ipu_kit as ik
from ipu_kit.parallel.spmd import ShardingError, TensorSpec, infer_backward, infer_forward

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "spmd-vectors.json").read_text())
GROUPS = sorted({(case["op"], case["dir"]) for case in VECTORS})


def infer(case):
    inputs = [TensorSpec(*pair) for pair in zip(case["in_shapes"], case["in"])]
    if case["dir"] == "forward":
        return infer_forward(case["op"], case["mesh"], inputs, **case["attrs"])
    outputs = [TensorSpec(*pair) for pair in zip(case["out_shapes"], case["out"])]
    return infer_backward(case["op"], case["mesh"], inputs, outputs, **case["attrs"])


def answer(case):
    try:
        inputs, outputs = infer(case)
    except ShardingError as error:
        return error.reason
    assert [spec.shape for spec in outputs] == case["out_shapes"]
    return {
        "in": [spec.dims_mapping for spec in inputs],
        "out": [spec.dims_mapping for spec in outputs],
        "partial": [spec.partial for spec in outputs],
    }


def may_differ(case):
    """Matmul conflicts, and reverse layer norm with a normalised axis cut, which trips Paddle up."""
    if case["op"] == "layer_norm" and case["dir"] == "backward":
        return max(case["out"][0][case["attrs"]["begin_norm_axis"] :]) >= 0
    return case["op"] == "matmul" and case.get("conflict", False)


def run_op(op, values, attrs, first_row, local_shape):
    x = values[0]
    if op == "embedding":
        rows = x - first_row
        held = (rows >= 0) & (rows < len(values[1]))
        return [values[1][rows * held] * held[..., None]]
    if op == "matmul":
        flags = attrs["trans_x"], attrs["trans_y"]
        return [np.matmul(*(v.swapaxes(-1, -2) if f and v.ndim > 1 else v for v, f in zip(values, flags)))]
    if op == "layer_norm":
        flat = x.reshape(*x.shape[: attrs["begin_norm_axis"]], -1)
        mean, variance = flat.mean(-1), flat.var(-1)
        y = (flat - mean[..., None]) / np.sqrt(variance[..., None]) * values[1] + values[2]
        return [y.reshape(x.shape), mean, variance]
    simple = {
        "silu": lambda: x / (1 + np.exp(-x)),
        "add": lambda: x + values[1],
        "sum": lambda: x.sum(tuple(attrs["axis"]) or None, keepdims=attrs["keepdim"]),
        "softmax": lambda: np.exp(x) / np.exp(x).sum(attrs["axis"], keepdims=True),
        "transpose": lambda: x.transpose(attrs["perm"]),
        "reshape": lambda: x.reshape(local_shape),
    }
    return [simple[op]()]


def block(spec, mesh, device):
    return tuple(
        slice(0, size)
        if dim < 0
        else slice(size // mesh[dim] * device[dim], size // mesh[dim] * (device[dim] + 1))
        for size, dim in zip(spec.shape, spec.dims_mapping)
    )


def assert_valid_shard_by_shard(case, inputs, outputs):
    op, mesh, rng = case["op"], case["mesh"], np.random.default_rng(0)
    values = [np.asarray(rng.normal(size=spec.shape)) for spec in inputs]
    if op == "embedding":
        values[0] = rng.integers(inputs[1].shape[0], size=inputs[0].shape)
    expected = run_op(op, values, case["attrs"], 0, outputs[0].shape)
    totals = [np.zeros(spec.shape) for spec in outputs]
    for device in itertools.product(*map(range, mesh)):
        local = run_op(
            op,
            [value[block(spec, mesh, device)] for value, spec in zip(values, inputs)],
            case["attrs"],
            block(inputs[1], mesh, device)[0].start if op == "embedding" else 0,
            totals[0][block(outputs[0], mesh, device)].shape,
        )
        for total, spec, value in zip(totals, outputs, local):
            copies = np.prod([size for dim, size in enumerate(mesh) if dim not in spec.mesh_dims])
            total[block(spec, mesh, device)] += value / copies
    for total, whole in zip(totals, expected):
        assert np.allclose(total, whole), case


@pytest.mark.parametrize("group", GROUPS, ids="-".join)
def test_answers_match_paddle(group):
    cases = [case for case in VECTORS if (case["op"], case["dir"]) == group]
    cases = [case for case in cases if case.get("valid", True) and not case.get("co_shard")]
    assert cases
    for case in cases:
        ours = answer(case)
        if ours != (case["reason"] if case["result"] == "error" else case["result"]):
            assert may_differ(case), (case, ours)
            assert_valid_shard_by_shard(case, *infer(case))


@pytest.mark.parametrize("group", GROUPS, ids="-".join)
def test_answers_are_valid_shard_by_shard(group):
    cases = [case for case in VECTORS if (case["op"], case["dir"]) == group]
    for case in cases:
        if case["result"] != "error" or case["reason"] == "internal":
            assert_valid_shard_by_shard(case, *infer(case))


def test_only_transpose_and_reshape_pass_a_partial_input_through():
    x = TensorSpec([4, 8], [0, -1], partial=[1])
    assert infer_forward("transpose", [2, 2], [x], perm=[1, 0]) == ([x], [TensorSpec([8, 4], [-1, 0], [1])])
    assert infer_forward("reshape", [2, 2], [x], shape=[-1]) == ([x], [TensorSpec([32], [0], [1])])
    summed = TensorSpec([4, 8], [0, -1])
    assert infer_forward("silu", [2, 2], [x]) == ([summed], [summed])
    assert infer_forward("mean", [2, 2], [x], axis=0) == ([summed], [TensorSpec([8], [-1], [0])])


def test_reshape_drops_a_cut_whose_blocks_are_uneven():
    inputs, outputs = infer_forward("reshape", [2], [TensorSpec([3, 4], [0, -1])], shape=[12])
    assert (inputs[0].dims_mapping, outputs[0].dims_mapping) == ([-1, -1], [-1])


X = TensorSpec([4, 8], [0, -1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TensorSpec([4, 8], [0]), "one entry for each axis"),
        (lambda: TensorSpec([4, 8], [0, 0]), "each mesh dim once"),
        (lambda: TensorSpec([4, 8], [0, -1], [0]), "each mesh dim once"),
        (lambda: TensorSpec([4, 8], [-2, 0]), "only negative number"),
        (lambda: TensorSpec([4, 8], [[0, 1], -1]), "list of integers"),
        (lambda: infer_forward("matmull", [2], [X, X]), "Did you mean 'matmul'"),
        (lambda: infer_forward("silu", [], [X]), "positive sizes"),
        (lambda: infer_forward("silu", [2], X), "list of TensorSpec"),
        (lambda: infer_forward("silu", [2], [TensorSpec([4], [1])]), "no dim 1"),
        (lambda: infer_forward("silu", [2], [X], axis=1), "takes x"),
        (lambda: infer_forward("add", [2], [X]), "takes x, y"),
        (lambda: infer_forward("add", [2], [X, TensorSpec([3], [-1])]), "do not broadcast"),
        (lambda: infer_forward("matmul", [2], [X, X]), "cannot be multiplied"),
        (lambda: infer_forward("softmax", [2], [X], axis=2), "out of range"),
        (lambda: infer_forward("transpose", [2], [X], perm=[0, 0]), "each of the 2 axes once"),
        (lambda: infer_forward("reshape", [2], [X], shape=[5, -1]), "cannot be reshaped"),
        (lambda: infer_forward("embedding", [2], [X, TensorSpec([3], [-1])]), "two axes"),
        (lambda: infer_backward("silu", [2], [X], [TensorSpec([4], [0])]), "outputs of shapes"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ik.ConfigError, match=message):
        call()
