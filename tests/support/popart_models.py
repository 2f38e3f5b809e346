"""A small model written with the Builder, its twin in PyTorch, and sessions over it."""

import numpy as np
import torch

import ipu_kit.emulator as popart

ROWS, FEATURES = 2, 3
SHAPES = {"w0": (FEATURES, 4), "w1": (4, 2)}


def initial_weights(dtype=np.float32):
    generator = np.random.default_rng(0)
    return {name: generator.normal(size=shape).astype(dtype) for name, shape in SHAPES.items()}


def two_layers(dtype=np.float32, ipus=None, stages=None, dropout=0.0, offset=0.0, weights=None):
    """sum((tanh(x @ w0) @ w1 + offset) ** 2), as (model, loss). `ipus` and `stages` place its three parts."""
    builder = popart.Builder(opsets={"ai.onnx": 11, "ai.graphcore": 1})
    x = builder.addInputTensor(popart.TensorInfo(dtype, [ROWS, FEATURES]), "x")
    w0, w1 = (
        builder.addInitializedInputTensor(value, name)
        for name, value in (weights or initial_weights(dtype)).items()
    )
    ops = builder.aiOnnx
    parts = [[ops.matmul([x, w0])]]
    parts.append([ops.tanh(parts[0])])
    if dropout:
        parts[1] += ops.dropout(parts[1], 1, dropout)
    product = ops.matmul([parts[1][-1], w1])
    shifted = ops.add([product, ops.constant(np.array(offset, dtype))])
    parts.append([product, shifted, ops.reducesumsquare([shifted], keepdims=0)])
    for annotate, numbers in ((builder.virtualGraph, ipus), (builder.pipelineStage, stages)):
        for part, number in zip(parts, numbers or ()):
            for name in part if number is not None else ():
                annotate(name, number)
    return builder.getModelProto(), parts[2][-1]


def torch_weights():
    return {name: torch.tensor(value, requires_grad=True) for name, value in initial_weights().items()}


def torch_loss(weights, x):
    return (torch.tanh(torch.as_tensor(x) @ weights["w0"]) @ weights["w1"]).square().sum()


def batches(*leading, seed=1, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=(*leading, ROWS, FEATURES)).astype(dtype)


def session_options(accumulation=1, replicas=1, **others):
    options = popart.SessionOptions()
    options.enableGradientAccumulation, options.accumulationFactor = accumulation > 1, accumulation
    options.enableReplicatedGraphs, options.replicatedGraphCount = replicas > 1, replicas
    for name, value in others.items():
        setattr(options, name, value)
    return options


def training_session(optimizer, model=None, flow=None, device=None, prepare=True, **options):
    proto, loss = model or two_layers()
    device = device or popart.DeviceManager().acquireAvailableDevice(options.get("replicas", 1))
    flow = flow or popart.DataFlow(1, [loss])
    session = popart.TrainingSession(
        proto, flow, loss, optimizer, device, userOptions=session_options(**options)
    )
    if prepare:
        session.prepareDevice()
        session.weightsFromHost()
    return session


def run(session, x):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"x": x}, anchors))
    return anchors


def read(session, *names):
    infos = {name: session.getInfo(name) for name in names or SHAPES}
    arrays = {name: np.empty(info.shape(), info.data_type_lcase()) for name, info in infos.items()}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(arrays))
    return arrays


def assert_same(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        value = value.detach().numpy() if isinstance(value, torch.Tensor) else value
        np.testing.assert_allclose(actual[name], value, rtol=tolerance, atol=tolerance, err_msg=name)
