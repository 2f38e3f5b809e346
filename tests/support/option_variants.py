"""Strategies that each change one of PopART's options or patterns, and small builds to try them on."""

import numpy as np
import onnx.parser
from onnx import numpy_helper
from support.small_models import emulated

import ipu_kit as ik
from ipu_kit import spec
from ipu_kit.strategy import popart_types

_SAMPLES = {
    "std::vector<float>": [[0.5]],
    "std::vector<int>": [[0]],
    "std::map<TensorId, unsigned>": [{"x": 0}, {"x": 2}],
    "std::map<std::string, std::string>": [{"name": "true"}],
    "nonstd::optional<std::vector<TensorId>>": [["absent"]],
    **dict.fromkeys(("float", "double"), (-1.0, 2.0)),
    **dict.fromkeys(("int", "int64_t"), (-1, 0, 2, 32, 2000)),
    **dict.fromkeys(("unsigned", "size_t"), (0, 2)),
}
_PIPELINE = {"enable_pipelining": True, "accumulation_factor": 3, "scopes": {"second": {"ipu": 1}}}
SETUPS = {
    "inference": ({}, None),
    "momentum": ({}, {"name": "sgd", "lr": 0.1, "momentum": 0.9}),
    "pipeline": (
        {**_PIPELINE, "enable_fp16": True, "loss_scaling": "auto", "replicated_graph_count": 2},
        {"name": "adam"},
    ),
}


def option_variants():
    for path, leaf in popart_types.leaves().items():
        kind, default = leaf["type"], popart_types.default_of(path)
        if popart_types.is_enum(kind):
            values = [f"{kind}.{member}" for member in spec.popart_api()["enums"][kind]]
        else:
            values = [True, False] if kind == "bool" else _SAMPLES.get(kind, ())
        if popart_types.canonical(path) == path:
            yield from ({"popart_options": {path: value}} for value in values if value != default)


def two_layers():
    model = onnx.parser.parse_model("""
        <ir_version: 6, opset_import: ["": 11]>
        g (float[2, 4] x) => (float[2, 4] y) { h = MatMul(x, u) a = Tanh(h) y = MatMul(a, v) }""")
    for node, name in zip(model.graph.node, ("/first/MatMul", "/first/Tanh", "/second/MatMul")):
        node.name = name
    model.graph.initializer.extend(numpy_helper.from_array(np.eye(4, dtype="f"), name) for name in "uv")
    return model


def trial(setup, variant):
    """A strategy, and the arguments of its `check` and `build`."""
    options, optimizer = SETUPS[setup]
    training = {"loss": "mse", "optimizer": ik.Optimizer(**optimizer)} if optimizer else {}
    return emulated(**options, **variant), {"model": two_layers(), **training}
