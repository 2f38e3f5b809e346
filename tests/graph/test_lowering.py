"""The walk: folding, narrowing, outputs, problems, and how lean the result is."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.lowering import build, lowered, make_model, normal, ops, run

from ipu_kit.capture.onnx_model import capture_onnx
from ipu_kit.graph.emitter import Emitter
from ipu_kit.graph.ir import Node, Placement, Scope, TensorType, Weight
from ipu_kit.graph.lowering import lower, lower_node
from ipu_kit.graph.onnx_export import to_onnx

X = {"x": normal(2, 6)}
IDS = {"x": np.array([[1, -2, 3]])}


def exported(module, *inputs, opset=17):
    file = io.BytesIO()
    legacy = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(module, inputs, file, opset_version=opset, do_constant_folding=False, **legacy)
    return file.getvalue()


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x * x)


def gpt_gelu(x, coefficient=0.044715):
    return 0.5 * x * (1.0 + torch.tanh((2 / np.pi) ** 0.5 * (x + coefficient * torch.pow(x, 3.0))))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (torch.nn.GELU(), ["GeluErf"]),
        (torch.nn.GELU("tanh"), ["Gelu"]),
        (gpt_gelu, ["Gelu"]),
        (torch.nn.SiLU(), ["Swish"]),
        (lambda x: x * torch.sigmoid(1.702 * x), ["Mul", "Sigmoid", "Mul"]),
        (lambda x: gpt_gelu(x, 0.0448), ["Mul", "Pow", "Mul", "Add", "Mul", "Tanh", "Add", "Mul"]),
        (torch.nn.LayerNorm(4), ["Reshape", "GroupNormalization", "Reshape"]),
        (torch.nn.Linear(4, 5), ["Transpose", "MatMul", "Add"]),
        (lambda x: x[:, :1].expand(-1, x.size(1), -1), ["Slice", "Expand"]),
        (lambda x: x.float().view(2, 3, 4)[:, :], []),
    ],
)
def test_exported_layers_stay_lean(function, expected):
    x = torch.randn(2, 3, 4)
    model = exported(Function(function), x)
    assert ops(lowered(model))[1:] == expected
    with build(model, (x,)) as session:
        torch.testing.assert_close(*session.run(x).values(), function(x * x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("shape", "fused"), [((4,), True), ((3, 4), False)])
def test_layer_norm_of_old_opsets(shape, fused):
    layer, x = torch.nn.LayerNorm(shape, eps=0.1), torch.randn(2, 3, 4)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    model = exported(layer, x, opset=11)
    assert (ops(lowered(model)) == ["Reshape", "GroupNormalization", "Reshape"]) == fused
    with build(model, (x,)) as session:
        torch.testing.assert_close(*session.run(x).values(), layer(x))


def test_weights_are_not_folded_and_need_no_values():
    model = make_model("t = Transpose(w) y = MatMul(x, t)", X, {"w": normal(3, 6)})
    graph = capture_onnx(model, None, micro_batch_size=None, training=True)
    graph.weights["w"] = Weight(None, trainable=True)
    result = lower(graph)
    assert ops(result) == ["Transpose", "MatMul"]
    assert result.types["y"] == TensorType(np.dtype("float32"), (2, 3))
    assert [node.op for node in graph.nodes] == ["Transpose", "MatMul"] and "y" not in graph.types


def test_large_expansions_stay_operators_but_are_known():
    body = """big = ConstantOfShape<value = int64[1] {1}>(shape) n = ReduceSum(big) y = Add(big, x)
        flat = Reshape(n, one) count = Div(flat, share) z = Expand(x, count)"""
    stored = {"shape": [1000, 1000], "one": [1], "share": 250_000}
    graph = lowered(make_model(body, {"x": np.array([1])}, stored, outputs="yz"))
    assert ops(graph) == ["Expand", "Add", "Expand"]
    assert graph.types["z"].shape == (4,)
    assert sum(value.nbytes for value in graph.constants.values()) < 100


def test_64_bit_types_are_narrowed_and_restored():
    model = make_model(
        "d = Cast<to = 11>(x) y = Mul(d, w) z = Min(x, most)", IDS, {"w": 0.5, "most": 2**63 - 1}, outputs=""
    )
    model.graph.output.add(name="y").type.tensor_type.elem_type = 11
    model.graph.output.add(name="z").type.tensor_type.elem_type = 7
    assert {type_.dtype.name for type_ in lowered(model).types.values()} == {"bool", "float32", "int32"}
    y, z = run(model, IDS)
    assert (y.dtype, y.tolist(), z.dtype, z.tolist()) == ("float64", [[0.5, -1, 1.5]], "int64", [[1, -2, 3]])


def test_constants_fold_in_64_bits_but_must_end_in_32():
    stored = {"a": 2**40, "b": 2**38}
    assert run(make_model("c = Div(a, b) y = Mul(x, c)", IDS, stored), IDS)[0].tolist() == [[4, -8, 12]]
    (problem,) = lowered(make_model("y = Mul(x, a)", IDS, stored)).problems
    assert problem.kind == "dtype" and str(2**40) in problem.message


def test_outputs_that_no_node_computes():
    model = make_model(
        "s = Shape(x) r = Relu(x) same = Identity(r)",
        X,
        {"w": normal(3)},
        outputs=["x", "w", "s", "r", "same"],
    )
    graph = lowered(model)
    assert len({port.tensor for port in graph.outputs} & graph.producers().keys()) == 5
    for got, wanted in zip(run(model, X), [X["x"], normal(3), [2, 6], X["x"].clip(0), X["x"].clip(0)]):
        np.testing.assert_array_equal(got, wanted)


def test_all_problems_are_listed_once_with_their_scopes():
    body = """a = Det(square) b = Add(a, x) c = MatMul(b, x) n = NonZero(x) m = Neg(n) u = Unique(m)
        k = Cast<to = 7>(shape) r = Reshape(x, k) e = Elu<beta = 1.0>(x) g = Gather(x, nine) s = Cast<to = 8>(x)"""
    inputs = {**X, "square": normal(9, 9), "shape": normal(2)}
    model = make_model(body, inputs, {"nine": 9}, outputs="curegs")
    for node in model.graph.node:
        node.name = f"/{node.output[0]}/{node.op_type}"
    found = {problem.scope: problem.message for problem in lowered(model).problems}
    reasons = {"a": "9 rows", "c": "[2, 6] and [2, 6]", "e": "'beta'", "g": "outside", "s": "string"}
    reasons.update(dict.fromkeys("nur", "depends on the data"))
    assert found.keys() == reasons.keys()
    assert all(reason in found[scope] for scope, reason in reasons.items())


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x)",
        "y = Relu(ghost)",
        "z = Relu(x)",
        "y = Concat(x, x)",
        "y = Conv(x, x)",
        "y = Frobnicate(x)",
        "y = Softmax<axis = 5>(x)",
        'y = Transpose<perm = "a">(x)',
        "y = ai.graphcore.Gelu<fast = 1>(x)",
    ],
)
def test_malformed_nodes_become_problems(body):
    assert len(lowered(make_model(body, X)).problems) == 1


def test_a_weight_needed_at_compile_time_is_baked():
    model = make_model("k = Cast<to = 7>(w) y = Reshape(x, k)", X, {"w": np.array([3, 4], np.float32)})
    graph = capture_onnx(model, None, micro_batch_size=None, training=False)
    graph.weights["w"], graph.state["w"] = (
        Weight(graph.constants.pop("w"), True),
        replace(graph.state["w"], baked=False),
    )
    result = lower(graph)
    assert result.types["y"].shape == (3, 4) and result.state["w"].baked and not result.weights
    assert [problem.kind for problem in lower(replace(graph, training=True)).problems] == ["gradient"]


@pytest.mark.parametrize(
    ("active", "training", "expected"),
    [(False, True, "Identity"), (True, True, "Dropout"), (True, False, "RandomUniform")],
)
def test_dropout_follows_the_source(active, training, expected):
    model = make_model("y = Dropout(x, ratio, on)", X, {"ratio": np.float32(0.25), "on": active})
    assert ops(lowered(model, training))[0] == expected


def test_active_dropout_in_inference_drops_and_rescales():
    x = {"x": np.ones((100, 100), np.float32)}
    (y,) = run(make_model("y = Dropout(x, ratio, on)", x, {"ratio": np.float32(0.2), "on": True}), x)
    assert set(y.ravel()) == {0, 1.25} and y.mean() == pytest.approx(1, abs=0.03)


def test_multinomial_follows_its_probabilities():
    x = {"x": np.log(np.array([[0.1, 0.6, 0.3]], np.float32))}
    (y,) = run(make_model("y = Multinomial<sample_size = 5000>(x)", x), x)
    np.testing.assert_allclose(np.bincount(y[0]) / 5000, [0.1, 0.6, 0.3], atol=0.04)


def test_graphcore_nodes_and_popart_attributes_survive():
    body = "d = ai.graphcore.Detach(x) y = Gemm<transB = 1, __available_memory = 0.5>(d, w)"
    graph = lowered(make_model(body, X, {"w": normal(3, 6)}))
    assert ops(graph) == ["Detach", "Transpose", "MatMul"]
    assert graph.nodes[-1].attrs == {"__available_memory": 0.5}


def test_custom_operators_are_renamed_and_need_types():
    custom = {"Twice": {"popart_op": "Double", "domain": "my.ops", "version": 2}}
    model = make_model("t = custom.ops.Twice<n = 2>(x) y = Relu(t)", X)
    assert "add_custom_op" in lowered(model).problems[0].fix
    assert "not known" in lowered(model, custom_ops=custom).problems[0].message
    model.graph.value_info.add(name="t", type=model.graph.input[0].type)
    result = to_onnx(lowered(model, custom_ops=custom))
    node = result.graph.node[0]
    assert (node.op_type, node.domain, [item.name for item in node.attribute]) == ("Double", "my.ops", ["n"])
    assert ("my.ops", 2) in [(entry.domain, entry.version) for entry in result.opset_import]


def test_lower_node_appends_to_a_lowered_graph():
    graph = lowered(make_model("y = Relu(x)", {**X, "t": np.array([1, 2])}))
    emitter = Emitter(graph)
    emitter.keep(*graph.nodes)
    node = Node("SoftmaxCrossEntropyLoss", ("y", "t"), ("loss",), scope=Scope("loss"), placement=Placement(3))
    lower_node(emitter, node, 17)
    added = [(new.op, new.scope, new.placement) for new in emitter.graph.nodes[1:]]
    assert added == [(op, node.scope, node.placement) for op in ("LogSoftmax", "Nll")]
    assert emitter.graph.nodes[-1].outputs == ("loss",) and emitter.type("loss").shape == ()
