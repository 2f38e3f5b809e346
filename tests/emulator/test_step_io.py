"""Streams, anchors and the order of a session's calls."""

import numpy as np
import pytest
from support.popart_models import (
    assert_same,
    batches,
    initial_weights,
    read,
    run,
    session_options,
    torch_loss,
    torch_weights,
    training_session,
    two_layers,
)

import ipu_kit.emulator as popart

STILL = popart.SGD({"defaultLearningRate": (0.0, False)})
LOSS = two_layers()[1]


def losses(data):
    weights = torch_weights()
    flat = [float(torch_loss(weights, x).detach()) for x in data.reshape(-1, *data.shape[-2:])]
    return np.reshape(flat, data.shape[:-2])


@pytest.mark.parametrize(
    ("return_type", "select"),
    [
        (("All",), lambda every: every),
        (("final",), lambda every: every[-1, -1]),
        (("SUM",), lambda every: every.sum((0, 1))),
        (("EveryN", 2), lambda every: every.reshape(12, 2)[1::2].reshape(2, 3, 2)),
    ],
)
def test_return_types(return_type, select):
    flow = popart.DataFlow(4, {LOSS: popart.AnchorReturnType(*return_type)})
    data = batches(4, 3, 2)
    result = run(training_session(STILL, flow=flow, accumulation=3, replicas=2), data)[LOSS]
    assert result.shape == select(losses(data)).shape
    np.testing.assert_allclose(result, select(losses(data)), rtol=1e-5)


def test_an_anchored_weight_is_read_after_its_update():
    session = training_session(popart.ConstSGD(0.1), flow=popart.DataFlow(1, ["w0"]))
    assert_same(run(session, batches()), read(session, "w0"), 0)


def test_an_anchored_accumulator_sums_the_gradients_so_far():
    session = training_session(STILL, flow=popart.DataFlow(1, ["Accum___w0"]), accumulation=2)
    data, weights = batches(2), torch_weights()
    for x, accumulated in zip(data, run(session, data)["Accum___w0"]):
        torch_loss(weights, x).backward()
        np.testing.assert_allclose(accumulated, weights["w0"].grad, atol=1e-5)


def test_callbacks_stream_one_micro_batch_at_a_time():
    data, results = batches(3), np.zeros((3, 1), np.float32)
    inputs, outputs, completed = iter(data), iter(results), []
    io = popart.PyStepIOCallback(
        lambda *_: next(inputs), completed.append, lambda _: next(outputs), completed.append
    )
    training_session(STILL, flow=popart.DataFlow(3, [LOSS])).run(io)
    np.testing.assert_allclose(results[:, 0], losses(data), rtol=1e-5)
    assert completed == ["x"] * 3 + [LOSS] * 3


def test_a_broadcast_input_has_no_replica_axis_and_int64_feeds_int32():
    builder = popart.Builder()
    shared = builder.addInputTensor(
        "INT32", [2], popart.InputSettings(popart.ReplicatedStreamMode.Broadcast), "x"
    )
    doubled = builder.aiOnnx.add([shared, shared])
    device = popart.DeviceManager().acquireAvailableDevice(2)
    flow, options = popart.DataFlow(1, [doubled]), session_options(replicas=2)
    session = popart.InferenceSession(builder.getModelProto(), flow, device, userOptions=options)
    session.prepareDevice()
    assert run(session, np.array([1, 2], np.int64))[doubled].tolist() == [[2, 4], [2, 4]]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"x": batches(2)}, popart.popart_runtime_error, "6 elements"),
        ({"x": batches(), "y": batches()}, popart.popart_runtime_error, "not an input"),
        ({}, popart.popart_runtime_error, "no array for 'x'"),
        ({"x": batches(dtype=np.float16)}, popart.popart_runtime_error, "type float16"),
        ({"x": batches(dtype=np.float64)}, popart.popart_exception, "float64"),
        ({"x": np.asfortranarray(batches())}, popart.popart_exception, "contiguous"),
    ],
)
def test_bad_inputs(inputs, error, message):
    session = training_session(STILL)
    with pytest.raises(error, match=message):
        session.run(popart.PyStepIO(inputs, session.initAnchorArrays()))


def test_sizes_are_checked_on_the_first_run_only():
    session, data = training_session(STILL), batches(2)
    anchors = run(session, data[0])
    ring = popart.PyStepIO({"x": data}, anchors)
    for expected in losses(data)[[0, 1, 0]]:
        session.run(ring)
        assert anchors[LOSS] == pytest.approx(expected, rel=1e-5)


def test_order_of_calls():
    session = training_session(STILL, prepare=False)
    with pytest.raises(popart.popart_runtime_error, match="prepareDevice"):
        session.weightsFromHost()
    session.prepareDevice()
    with pytest.raises(popart.popart_runtime_error, match="weightsFromHost"):
        run(session, batches())


def test_the_download_buffer_and_the_upload_copy_are_separate():
    session, stale = training_session(popart.ConstSGD(0.1)), {"w0": np.ones((3, 4), np.float32)}
    run(session, batches())
    session.readWeights(popart.PyWeightsIO(stale))
    assert not stale["w0"].any()
    trained = read(session)
    session.writeWeights(popart.PyWeightsIO({"w0": trained["w0"], "unknown": trained["w0"]}))
    session.weightsFromHost()
    assert_same(read(session), {"w0": trained["w0"], "w1": initial_weights()["w1"]}, 0)


def test_each_replica_group_trains_its_own_value():
    builder = popart.Builder()
    settings = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Orthogonal, 2))
    weight = builder.addInitializedInputTensor(np.array([[10], [20]], np.float32), settings, "w")
    loss = builder.aiOnnx.mul([weight, builder.addInputTensor("FLOAT", [1], "x")])
    session = training_session(popart.ConstSGD(1.0), (builder.getModelProto(), loss), replicas=4)
    assert run(session, np.array([1, 2, 3, 4], np.float32))[loss].ravel().tolist() == [10, 40, 30, 80]
    values = np.empty((2, 1), np.float32)
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({"w": values}))
    assert values.ravel().tolist() == [10 - 1 - 3, 20 - 2 - 4]


def test_a_grouped_weight_stays_a_variable_in_inference():
    builder = popart.Builder()
    settings = popart.VariableSettings(popart.CommGroup(popart.CommGroupType.Ungrouped, 0))
    weight = builder.addInitializedInputTensor(np.array([[10], [20]], np.float32), settings)
    product = builder.aiOnnx.mul([weight, builder.addInputTensor("FLOAT", [1], "x")])
    flow, device = popart.DataFlow(1, [product]), popart.DeviceManager().acquireAvailableDevice(2)
    session = popart.InferenceSession(
        builder.getModelProto(), flow, device, userOptions=session_options(replicas=2)
    )
    session.prepareDevice()
    session.weightsFromHost()
    assert run(session, np.array([1, 2], np.float32))[product].tolist() == [[10], [40]]


def test_batch_statistics_are_the_first_replicas():
    builder, ones = popart.Builder(), np.ones(1, np.float32)
    inputs = [builder.addInputTensor("FLOAT", [2, 1, 1], "x")]
    inputs += [
        builder.addInitializedInputTensor(ones, name) for name in ("scale", "bias", "mean", "variance")
    ]
    loss = builder.aiGraphcore.l1loss(builder.aiOnnx.batchnormalization(inputs, 5, momentum=0.5)[:1], 1.0)
    session = training_session(STILL, (builder.getModelProto(), loss), replicas=2)
    run(session, np.array([2, 4, 100, 200], np.float32))
    assert read(session, "mean")["mean"] == pytest.approx(0.5 * 1 + 0.5 * 3)


def test_a_new_session_continues_from_the_seed_bit_for_bit(tmp_path):
    def start(model, seed):
        options = {
            "accumulation": 2,
            "replicas": 2,
            "enableStochasticRounding": True,
            "enableLoadAndOffloadRNGState": True,
        }
        session = training_session(popart.Adam({"defaultLearningRate": (0.01, True)}), model, **options)
        session.setRandomSeed(seed)
        return session

    model, data = two_layers(np.float16, dropout=0.5), np.tile(batches(dtype=np.float16), (2, 2, 1, 1))
    first = start(model, 7)
    assert len(np.unique(run(first, data)[model[1]])) == 4
    assert first.getRandomSeed() == (2 << 32) + 7 + 2 * 2
    first.modelToHost(str(tmp_path / "saved.onnx"))
    second = start((str(tmp_path / "saved.onnx"), model[1]), first.getRandomSeed())
    second.setRNGState(first.getRNGState())
    assert_same(run(second, data), run(first, data), 0)
    assert_same(read(second), read(first), 0)
