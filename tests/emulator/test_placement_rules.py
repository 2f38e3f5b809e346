"""What PopART refuses about virtual graphs, pipelines and options."""

import numpy as np
import pytest
from support.popart_models import assert_same, batches, read, run, training_session, two_layers

import ipu_kit.emulator as popart

MANUAL = {"virtualGraphMode": popart.VirtualGraphMode.Manual}
PIPELINE = {**MANUAL, "enablePipelining": True}


def session(model, ipus=2, optimizer=None, **options):
    device = popart.DeviceManager().acquireAvailableDevice(ipus)
    return training_session(optimizer or popart.Adam({}), model, device=device, **options)


@pytest.mark.parametrize(
    ("placement", "options", "message"),
    [
        ({}, {}, "each replica has one IPU"),
        ({}, MANUAL, "needs operators that have a virtual graph"),
        ({"ipus": (0, None, 1)}, MANUAL, "lack it: Tanh"),
        ({"ipus": (0, 1, 2)}, MANUAL, "only 2 IPUs"),
        ({"ipus": (0, 0, 1)}, {"enablePipelining": True}, "virtualGraphMode"),
        ({"ipus": (0, 0, 0)}, {**PIPELINE, "replicas": 2}, "more than one IPU"),
        ({"ipus": (0, 1, 0)}, {**PIPELINE, "accumulation": 5}, "from the later stage"),
        ({"ipus": (0, 0, 1), "stages": (0, None, 1)}, PIPELINE, "lack it: Tanh"),
        ({"ipus": (0, 1, 1), "stages": (0, 0, 1)}, PIPELINE, "spans IPUs"),
        ({"ipus": (0, 0, 1), "stages": (0, 0, 2)}, PIPELINE, "without gaps"),
        ({"ipus": (0, 0, 1), "stages": (0, 1, 2)}, {**PIPELINE, "accumulation": 2}, "at least 3, not 2"),
        ({"ipus": (0, 1, 0), "stages": (0, 1, 2)}, {**PIPELINE, "accumulation": 4}, "at least 5, not 4"),
        ({"ipus": (0, 0, 1)}, PIPELINE, "batchesPerStep must be at least 3"),
        ({}, {"accumulationFactor": 2}, "enableGradientAccumulation"),
        ({}, {"replicatedGraphCount": 2}, "enableReplicatedGraphs"),
        ({}, {"replicas": 4}, "do not divide"),
        ({}, {"enableExplicitMainLoops": True}, "useHostCopyOps"),
    ],
)
def test_refusals(placement, options, message):
    with pytest.raises(popart.popart_exception, match=message):
        session(two_layers(**placement), **options)


def test_a_pipeline_gives_the_results_of_one_ipu():
    pipelined = session(two_layers(ipus=(0, 1, 0), stages=(0, 1, 2)), accumulation=5, **PIPELINE)
    plain = session(two_layers(), ipus=1, accumulation=5)
    assert_same(run(pipelined, batches(5)), run(plain, batches(5)), 0)
    assert_same(read(pipelined), read(plain), 0)


def test_overlapping_updates_are_not_emulated():
    overlapping = session(two_layers(ipus=(0, 0, 1)), flow=popart.DataFlow(3, []), **PIPELINE)
    with pytest.raises(popart.NotEmulatedError, match="without gradient accumulation"):
        run(overlapping, batches(3))


def test_clipping_in_a_pipeline_needs_another_schedule():
    optimizer = popart.Adam({}, clip_norm_settings=[popart.ClipNormSettings.clipAllWeights(1.0)])
    with pytest.raises(popart.popart_exception, match="Serial"):
        session(two_layers(ipus=(0, 0, 1)), optimizer=optimizer, accumulation=3, **PIPELINE)


def test_a_pipelined_weight_lives_on_one_ipu():
    builder = popart.Builder()
    value, weight = (
        builder.addInputTensor("FLOAT", [1]),
        builder.addInitializedInputTensor(np.ones(1, "f"), "tied"),
    )
    for ipu in range(2):
        with builder.virtualGraph(ipu):
            value = builder.aiOnnx.mul([value, weight])
    with pytest.raises(popart.popart_exception, match="'tied' is used on IPUs 0 and 1"):
        session((builder.getModelProto(), value), accumulation=3, **PIPELINE)


def test_automatic_virtual_graphs_need_enough_cuts():
    automatic = {"virtualGraphMode": popart.VirtualGraphMode.Auto}
    assert [ipu["weights"] for ipu in popart.allocated_bytes(session(two_layers(), **automatic))] == [48, 32]
    with pytest.raises(popart.popart_exception, match="too few for 8 IPUs"):
        session(two_layers(), ipus=8, **automatic)


def test_allocated_bytes_are_in_device_types():
    sharded = session(two_layers(np.float16, ipus=(0, 0, 1)), accumulation=2, **MANUAL)
    expected = [
        {"weights": 2 * size, "gradients": 2 * size, "optimizer_state": 8 * size + 4} for size in (12, 8)
    ]
    assert popart.allocated_bytes(sharded) == expected


def test_a_loss_that_is_not_anchored_needs_nothing_restored():
    """PopART's compiler drops the last Sum, which would else need its first term recomputed in a second stage."""
    builder, terms = popart.Builder(opsets={"ai.onnx": 11, "ai.graphcore": 1}), []
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 2]), "x")
    for stage in range(2):
        with builder.pipelineStage(stage), builder.virtualGraph(stage):
            weight = builder.addInitializedInputTensor(np.ones((2, 2), np.float32), f"w{stage}")
            terms.append(builder.aiOnnx.reducemean([builder.aiOnnx.matmul([x, weight])], keepdims=0))
            x = builder.aiOnnx.add([x, x])
    with builder.pipelineStage(2), builder.virtualGraph(0):
        loss = builder.aiOnnx.sum(terms)
    options = popart.SessionOptions()
    options.virtualGraphMode, options.enablePipelining = popart.VirtualGraphMode.Manual, True
    options.enableGradientAccumulation, options.accumulationFactor = True, 8
    options.autoRecomputation = popart.RecomputationType.Pipeline
    built = popart.TrainingSession(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(1, terms),
        loss=loss,
        optimizer=popart.ConstSGD(0.1),
        deviceInfo=popart.DeviceManager().acquireAvailableDevice(2),
        userOptions=options,
    )
    built.prepareDevice()
    built.weightsFromHost()
    anchors = built.initAnchorArrays()
    built.run(popart.PyStepIO({"x": np.ones((8, 2, 2), np.float32)}, anchors))
    np.testing.assert_array_equal([anchors[term] for term in terms], [[2] * 8, [4] * 8])
