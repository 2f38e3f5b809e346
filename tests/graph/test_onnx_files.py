"""Reading users' ONNX models, and writing the one that PopART is given."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest
from support.lowering import build, lowered, make_model, normal, ops, run

import ipu_kit as ik
from ipu_kit import emulator, spec
from ipu_kit.capture.onnx_model import capture_onnx
from ipu_kit.graph import onnx_export
from ipu_kit.graph.ir import Placement, TensorType, Weight
from ipu_kit.graph.onnx_export import to_onnx

X, W = normal(2, 6), normal(6, 3, seed=1)


def layer():
    return make_model("h = MatMul(x, w) y = Relu(h)", {"x": X}, {"w": W})


def capture(source, inputs=None, micro_batch_size=None):
    return capture_onnx(source, inputs, micro_batch_size=micro_batch_size, training=True)


def with_names(model, *names):
    for node, name in zip(model.graph.node, names):
        node.name = name
    return model


def test_paths_bytes_and_external_data(tmp_path):
    onnx.save(layer(), tmp_path / "plain.onnx")
    onnx.save(layer(), tmp_path / "split.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for source in (tmp_path / "plain.onnx", str(tmp_path / "split.onnx"), layer().SerializeToString()):
        np.testing.assert_array_equal(capture(source).weights["w"].value, W)
    (tmp_path / "data").unlink()
    with pytest.raises(ik.ModelError, match="external data"):
        capture(tmp_path / "split.onnx")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.onnx", "cannot be read"),
        (b"not a model", "not an ONNX model"),
        (b"", "no outputs"),
        (3, "not int"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(ik.ModelError, match=message):
        capture(source)


@pytest.mark.parametrize(
    ("inputs", "size", "message"),
    [
        ([X, X], None, "takes 1 inputs"),
        ({"xs": X}, None, "Did you mean 'x'"),
        ({}, None, "lacks"),
        ([X.T], None, r"\[2, 6\], but a micro-batch has \[6, 2\]"),
        (None, 4, r"a micro-batch has \[4, 6\]"),
    ],
)
def test_bad_inputs(inputs, size, message):
    with pytest.raises(ik.ModelError, match=message):
        capture(layer(), inputs, size)


def test_open_batch_axis():
    model = layer()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert capture(model, micro_batch_size=5).types["x"].shape == (5, 6)
    assert capture(model, [normal(7, 6)]).types["x"].shape == (7, 6)
    with pytest.raises(ik.ModelError, match="open shape"):
        capture(model)


def test_local_functions_are_inlined_in_a_copy():
    model = make_model("y = custom.ops.Twice(x)", {"x": X})
    text = '<domain: "custom.ops", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }'
    model.functions.append(onnx.parser.parse_function(text))
    before = model.SerializeToString()
    np.testing.assert_array_equal(run(model, {"x": X})[0], 2 * X)
    assert model.SerializeToString() == before


def test_bfloat16_weights_keep_their_host_dtype():
    model = make_model("y = Cast<to = 1>(w)", {})
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.BFLOAT16, [2], [1.5, -3.0]))
    entry = capture(model).state["w"]
    assert (entry.host_dtype, entry.value.tolist()) == ("bfloat16", [1.5, -3.0])


def test_statistics_and_settings_are_not_parameters():
    stored = {name: np.ones(6, np.float32) for name in ("w", "b", "mean", "var")}
    model = make_model(
        "h = BatchNormalization(x, w, b, mean, var) y = Clip(h, low)",
        {"x": X},
        {**stored, "low": np.float32(0)},
    )
    graph = capture(model)
    assert [name for name, entry in graph.state.items() if entry.is_parameter] == ["w", "b"]
    assert {name: weight.trainable for name, weight in graph.weights.items()} == {
        "w": True,
        "b": True,
        "mean": False,
        "var": False,
    }
    assert graph.state["low"].baked


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("/blocks/blocks.2/attn/MatMul", "blocks.2.attn"),
        ("/encoder/layer.3/MatMul_1", "encoder.layer.3"),
        ("/net/net.0/net.0.1/MatMul", "net.0.1"),
        ("a/a/MatMul", "a.a"),
        ("MatMul_0", ""),
    ],
)
def test_scopes_come_from_node_names(name, path):
    graph = capture(with_names(layer(), name, name))
    assert str(graph.nodes[0].scope) == path
    assert graph.nodes[0].scope is graph.nodes[1].scope
    assert graph.scopes == graph.nodes[0].scope.chain()


def test_scopes_of_the_dynamo_exporter():
    model = layer()
    model.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'net', 'net.0', 'linear']"
    )
    assert capture(model).nodes[0].scope.path == ("net", "0")


def test_builder_scopes_and_placement():
    builder = emulator.Builder()
    x = builder.addInputTensor(emulator.TensorInfo("FLOAT", [2, 6]), "x")
    with builder.virtualGraph(0):
        h = builder.aiOnnx.matmul([x, builder.addInitializedInputTensor(W, "w")])
    with ik.NameScopeHelper("head", builder=builder, ipu=1):
        builder.addOutputTensor(builder.aiGraphcore.gelu([h]))
    first, second = capture(builder).nodes
    assert (first.scope.path, first.scope.settings, first.attrs) == ((), {"ipu": 0}, {})
    assert (second.scope.path, second.scope.settings, second.attrs) == (("head",), {"ipu": 1}, {})


def test_half_weights_of_a_builder():
    builder, value = emulator.Builder(), normal(3, 3).astype(np.float16)
    builder.addOutputTensor(builder.aiOnnx.relu([builder.addInitializedInputTensor(value, "w")]))
    np.testing.assert_array_equal(capture(builder).weights["w"].value, value)


@pytest.mark.parametrize(
    ("name", "dtype"), [("FLOAT", "float32"), ("FLOAT16", "float16"), ("INT32", "int32")]
)
def test_init_takes_popart_s_type_numbers(name, dtype):
    builder = emulator.Builder()
    zeros = builder.aiGraphcore.init([2], getattr(emulator.DataType, name), emulator.InitType.Zero)
    builder.addOutputTensor(total := builder.aiOnnx.add([builder.addInputTensor(name, [2]), zeros]))
    assert builder.getTensorDtypeString(zeros) == dtype
    with ik.IpuStrategy(device="emulator").build(builder) as session:
        result = session.run(np.array([3, 4], dtype))[total]
    assert (result.tolist(), result.dtype) == ([3, 4], dtype)


def test_names_that_popart_reserves():
    inputs = {"Gradient___x": X}
    model = make_model(
        "lossScaling_y = MatMul(Gradient___x, Step___w)", inputs, {"Step___w": W}, outputs=["lossScaling_y"]
    )
    with build(model, inputs) as session:
        np.testing.assert_allclose(session.run(**inputs)["lossScaling_y"], X @ W, rtol=1e-5)
        assert list(session.state_dict()) == ["Step___w"]
        assert not [prefix for prefix in spec.reserved_prefixes() if prefix in str(session.onnx_model)]


def test_export_names_and_places_nodes():
    model = make_model("a = Relu(x) b = Relu(a) y = Reshape(b, shape)", {"x": X}, {"shape": [-1]})
    graph = lowered(with_names(model, "/net/p", "/net/q", "/head/r"))
    assert ops(graph) == ["Relu", "Relu", "Reshape"]
    graph.nodes[2] = replace(graph.nodes[2], placement=Placement(ipu=1, stage=2))
    result = to_onnx(graph, virtual_graphs=True, pipeline_stages=True)
    assert [node.name for node in result.graph.node] == [
        "net/Relu",
        "net/Relu_1",
        "head/Constant",
        "head/Reshape",
    ]
    assert {item.name: item.i for item in result.graph.node[-1].attribute} == {
        "__ipu_number": 1,
        "__pipeline_stage": 2,
    }
    onnx.checker.check_model(to_onnx(graph), full_check=True)
    assert not to_onnx(graph).graph.node[-1].attribute


def test_weights_are_cast_or_left_out():
    graph = lowered(layer())
    graph.types["w"] = TensorType(np.dtype("float16"), W.shape)
    assert to_onnx(graph).graph.initializer[0].raw_data == W.astype(np.float16).tobytes()
    graph.weights["w"] = Weight(None, trainable=True)
    assert list(to_onnx(graph, with_weights=False).graph.initializer[0].dims) == [6, 3]
    with pytest.raises(ik.ModelError, match="meta device"):
        to_onnx(graph)


def test_large_weights_go_to_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "INLINE_LIMIT", 16)
    (tensor,) = to_onnx(lowered(layer()), external_data_dir=tmp_path).graph.initializer
    entries = {entry.key: entry.value for entry in tensor.external_data}
    assert entries == {"location": str(tmp_path.resolve() / "weights.bin"), "offset": "0", "length": "72"}
    assert (tmp_path / "weights.bin").read_bytes() == W.tobytes()
    with build(layer(), {"x": X}) as session:
        np.testing.assert_allclose(session.run(X)["y"], (X @ W).clip(0), rtol=1e-5)


def test_export_is_the_same_in_every_process(tmp_path):
    body = 'h = Einsum<equation = "ab,bc,cd->da">(x, w, v) y = LayerNormalization(h, s)'
    onnx.save(make_model(body, {"x": X}, {"w": W, "v": normal(3, 4), "s": normal(2)}), tmp_path / "m.onnx")
    code = """import sys
from ipu_kit.capture.onnx_model import capture_onnx
from ipu_kit.graph import lowering, onnx_export
graph = lowering.lower(capture_onnx(sys.argv[1], None, micro_batch_size=None, training=False))
sys.stdout.buffer.write(onnx_export.to_onnx(graph).SerializeToString())"""
    command = [sys.executable, "-c", code, str(tmp_path / "m.onnx")]
    written = subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": "1"})
    assert written == to_onnx(lowered(tmp_path / "m.onnx")).SerializeToString()


@pytest.mark.parametrize("text", [b"block", b"Relu", b"rows"])
def test_a_name_that_is_not_text_is_a_problem(text):
    model = onnx.parser.parse_model(
        '<opset_import: ["": 11]> g (float[2] rows) => (float[2] y) { y = Relu(rows) }'
    )
    model.graph.node[0].name = "/block/a"
    damaged = model.SerializeToString().replace(text, b"\xef" + text[1:])
    (problem,) = ik.IpuStrategy(device="emulator").check(damaged)
    assert "is damaged" in problem.message
