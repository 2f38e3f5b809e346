"""The Builder, GraphTransformer and model files."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.popart_models import (
    assert_same,
    batches,
    initial_weights,
    read,
    run,
    training_session,
    two_layers,
)

import ipu_kit.emulator as popart
from ipu_kit import spec


def test_names():
    builder = popart.Builder()
    first, second = (builder.addInputTensor("FLOAT", [1]) for _ in range(2))
    with builder.nameScope("a"), builder.nameScope("b"):
        scoped = builder.aiOnnx.add([first, second], "label")
    sums = [builder.aiOnnx.add([first, second]) for _ in range(2)]
    assert [first, second, scoped, *sums] == ["input", "input/1", "a/b/Add:0", "Add:0", "Add:0/1"]
    model = onnx.load_from_string(builder.getModelProto())
    assert [node.name for node in model.graph.node] == ["a/b/label", "", ""]
    assert (model.ir_version, model.opset_import[0].version) == (4, 10)


def test_a_built_model_is_plain_onnx():
    builder, x = popart.Builder(), np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    ops = builder.aiOnnxOpset11
    inputs = [
        builder.addInputTensor(popart.TensorInfo(x)),
        builder.addInitializedInputTensor(np.ones((1, 1, 2, 2), "f")),
    ]
    flat = builder.reshape_const(ops, [ops.conv(inputs, strides=[2, 2])], [-1])
    builder.addOutputTensor(result := ops.cast([ops.leakyrelu([ops.neg([flat])], alpha=0.5)], "INT32"))
    assert (builder.getTensorShape(result), builder.getTensorDtypeString(result)) == ([4], "int32")
    model = onnx.load_from_string(builder.getModelProto())
    onnx.checker.check_model(model, full_check=True)
    assert ReferenceEvaluator(model).run(None, {"input": x})[0].tolist() == [-5, -9, -21, -25]


@pytest.mark.parametrize("version", range(6, 12))
def test_every_operator_method_has_its_signature(version):
    builder = popart.Builder(opsets={"ai.onnx": version, "ai.graphcore": 1})
    for method in spec.popart_api()["classes"][f"AiOnnxOpset{version}"]["methods"]:
        with pytest.raises(TypeError, match="unexpected colour"):
            getattr(builder.aiOnnx, method)(colour=1)


def test_blocks_nest_and_annotate():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1])
    with builder.virtualGraph(1):
        with builder.virtualGraph(2), builder.pipelineStage(3):
            inner = builder.aiOnnx.relu([x])
        outer = builder.aiOnnx.relu([x])
    assert [builder.getVirtualGraph(name) for name in (inner, outer)] == [2, 1]
    assert builder.getInt64NodeAttribute("__pipeline_stage", {inner}) == 3
    assert not builder.hasVirtualGraph() and not builder.nodeHasAttribute("__pipeline_stage", {outer})


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda builder, x: builder.aiOnnx.relu(["missing"]), popart.popart_exception),
        (lambda builder, x: builder.aiOnnx.add([x]), popart.popart_exception),
        (lambda builder, x: builder.aiOnnx.rnn([x, x, x], 3), popart.popart_exception),
        (lambda builder, x: builder.aiOnnx.maxpool([x], 1, [9]), popart.popart_exception),
        (lambda builder, x: builder.aiOnnx.relu(x), TypeError),
        (lambda builder, x: builder.aiOnnx.softmax([x], axis=1.5), TypeError),
        (lambda builder, x: builder.aiOnnx.layernormalization, AttributeError),
        (lambda builder, x: (builder.aiOnnxOpset9, builder.aiOnnxOpset11), RuntimeError),
        (lambda builder, x: builder.addInitializedInputTensor(np.zeros(1)), popart.popart_exception),
        (
            lambda builder, x: builder.setPartialsType(builder.aiOnnx.relu([x]), "half"),
            popart.popart_exception,
        ),
        (lambda builder, x: builder.aiGraphcore.multiconv([[x, x]]), popart.NotEmulatedError),
    ],
)
def test_refusals(call, error):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1, 1, 4])
    with pytest.raises(error):
        call(builder, x)


def test_halves_are_packed_in_pairs():
    builder, values = popart.Builder(), np.array([1, 2, 3], np.float16)
    builder.addInitializedInputTensor(values)
    (tensor,) = onnx.load_from_string(builder.getModelProto()).graph.initializer
    assert np.array(tensor.int32_data, np.int32).view(np.float16).tolist() == [1, 2, 3, 0]


def test_the_transformer_halves_a_model():
    proto, loss = two_layers()
    transformer = popart.GraphTransformer(proto)
    transformer.convertFloatsToHalfs()
    transformer.convertInitializersToConstants(["w1"])
    session = training_session(popart.ConstSGD(0.01), (transformer.getModelProto(), loss))
    result = run(session, batches(dtype=np.float16))
    assert result[loss].dtype == np.float16 and "Gradient___w1" not in session.getTensorIds()
    assert_same(result, run(training_session(popart.ConstSGD(0.01)), batches()), 1e-2)


def test_the_transformer_clips_int64_only_when_asked():
    builder = popart.Builder()
    builder.addOutputTensor(builder.aiOnnx.identity([builder.addInitializedInputTensor(np.array([2**40]))]))
    transformer = popart.GraphTransformer(builder.getModelProto())
    with pytest.raises(popart.popart_exception, match="clip=True"):
        transformer.convertINT64ToINT32()
    transformer.convertINT64ToINT32(True)
    (tensor,) = onnx.load_from_string(transformer.getModelProto()).graph.initializer
    assert onnx.numpy_helper.to_array(tensor).tolist() == [2**31 - 1]


def test_external_data_is_found_from_the_working_directory_and_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto, loss = two_layers()
    builder = popart.Builder(proto)
    builder.saveInitializersExternally(["w1"], "weights.bin")
    session = training_session(popart.Adam({}), (builder.getModelProto(), loss))
    run(session, batches())
    session.modelToHost("saved.onnx")
    saved = {
        each.name: onnx.numpy_helper.to_array(each) for each in onnx.load("saved.onnx").graph.initializer
    }
    assert_same(saved, read(session, *saved), 0)
    external = [saved[name].tobytes() for name in ("w1", "Accl1___w1", "Accl2___w1", "Step___w1")]
    assert saved["Step___w1"] == 1 and (tmp_path / "weights.bin").read_bytes() == b"".join(external)
    monkeypatch.chdir(tmp_path.parent)
    with pytest.raises(popart.popart_exception, match=r"weights\.bin"):
        session.resetHostWeights(str(tmp_path / "saved.onnx"))


def test_saving_a_model_with_an_unused_initializer_fails_after_writing_it(tmp_path):
    proto, loss = two_layers()
    builder = popart.Builder(proto)
    builder.addInitializedInputTensor(np.ones(1, np.float32), "unused")
    with pytest.raises(popart.popart_runtime_error, match="'unused'"):
        training_session(popart.ConstSGD(0.1), (builder.getModelProto(), loss)).modelToHost(
            str(tmp_path / "saved.onnx")
        )
    assert (tmp_path / "saved.onnx").exists()


def test_reset_host_weights():
    session, weights = training_session(popart.ConstSGD(0.1)), initial_weights()
    with pytest.raises(popart.popart_runtime_error, match="float16"):
        session.resetHostWeights(two_layers(np.float16)[0])
    other = two_layers(weights={"w0": weights["w0"] + 1, "other": weights["w1"] + 1})[0]
    with pytest.raises(popart.popart_runtime_error, match="'other'"):
        session.resetHostWeights(other)
    session.resetHostWeights(other, True)
    with pytest.raises(popart.popart_runtime_error, match="weightsFromHost"):
        run(session, batches())
    session.weightsFromHost()
    assert_same(read(session), {"w0": weights["w0"] + 1, "w1": weights["w1"]}, 0)
