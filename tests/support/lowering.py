"""Small ONNX models, written in ONNX's text syntax, and ways to lower and run them."""

import numpy as np
import onnx
import onnx.parser
import torch

import ipu_kit as ik
from ipu_kit.capture.onnx_model import capture_onnx
from ipu_kit.graph.lowering import lower


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def make_model(body, inputs, stored=None, *, outputs=("y",), opset=18):
    """A model whose inputs have the types of the arrays in `inputs`, with `stored` as its initializers."""
    imports = f'"": {opset}, "ai.graphcore": 1, "custom.ops": 1'
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> main () => () {{ {body} }}")
    for name, array in inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    for name, value in (stored or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return model


def lowered(model, training=False, **options):
    return lower(capture_onnx(model, None, micro_batch_size=None, training=training), **options)


def ops(graph):
    assert not graph.problems
    return [node.op for node in graph.nodes]


def build(model, inputs, **arguments):
    strategy = ik.IpuStrategy(device="emulator", compilation_progress_logger=lambda done, total: None)
    return strategy.build(model, inputs or None, **arguments)


def run(model, inputs):
    with build(model, inputs) as session:
        onnx.checker.check_model(session.onnx_model)
        return list(session.run(**inputs).values())


def assert_matches_onnxruntime(model, inputs):
    import onnxruntime

    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    for got, wanted in zip(run(model, inputs), expected):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def assert_trains_like(function, body, weights, inputs=None, stored=None, opset=18):
    """`body` computes y. Its loss and its gradients for `weights` must be those of `function` in torch."""
    leaves = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    y = function(**leaves, **{name: torch.tensor(value) for name, value in (inputs or {}).items()})
    inputs = {**(inputs or {}), "probe": normal(*y.shape, seed=99)}
    loss = (y * torch.tensor(inputs["probe"])).sum()
    loss.backward()
    body += " weighted = Mul(y, probe) loss = ReduceSum<keepdims = 0>(weighted)"
    model = make_model(body, inputs, {**weights, **(stored or {})}, outputs=["loss"], opset=opset)
    with build(model, inputs, optimizer=ik.Optimizer("sgd", lr=1.0)) as session:
        np.testing.assert_allclose(session.run(**inputs)["loss"], loss.item(), rtol=1e-4, atol=1e-4)
        state = session.state_dict()
    for name, leaf in leaves.items():
        gradient = weights[name] - state[name].numpy()
        np.testing.assert_allclose(gradient, leaf.grad.numpy(), rtol=1e-3, atol=2e-5, err_msg=name)
    return state
