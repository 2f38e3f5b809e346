"""Small ONNX models, and running them on the emulator's engine and on onnxruntime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from ipu_kit.emulator import engine

GRAPHCORE = "ai.graphcore"


def node(op, inputs, outputs="y", name="", **attributes):
    """`gc.Op` is in the ai.graphcore domain. Names are separated by spaces, and `-` is an omitted one."""
    domain = GRAPHCORE if op.startswith("gc.") else ""
    inputs, outputs = ([each.strip("-") for each in names.split()] for names in (inputs, outputs))
    return helper.make_node(op.rpartition(".")[2], inputs, outputs, name, domain=domain, **attributes)


def make_model(nodes, inputs=None, weights=None, constants=None, opset=11):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in (inputs or {}).items()
    ]
    fixed = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))
        for name, value in (constants or {}).items()
    ]
    initializers = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    graph = helper.make_graph([*fixed, *nodes], "test", declared, [], initializers)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(GRAPHCORE, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=6)


class Runner:
    """A compiled model with its variables."""

    def __init__(self, model, anchors=("y",), loss=None, observed=(), **options):
        self.graph = engine.load_graph(model, anchors, loss=loss, options=engine.GraphOptions(**options))
        self.program = engine.compile_graph(self.graph, observed=observed)
        self.variables = {name: engine.to_torch(value) for name, value in self.graph.variables.items()}

    def group(self, streams, seeds, **arguments):
        return self.program.run(self.variables, streams, seeds, **arguments)

    def __call__(self, inputs=None, seed=0, **arguments):
        """One micro-batch: its anchors and, as `d/<name>`, the gradients of its weights."""
        result = self.group(
            {name: value[None] for name, value in (inputs or {}).items()}, [seed], **arguments
        )
        gradients = {f"d/{name}": value.numpy() for name, value in result.gradients.items()}
        return {**{name: value[0] for name, value in result.anchors.items()}, **gradients}


def run_onnxruntime(model, inputs, outputs):
    onnxruntime = pytest.importorskip("onnxruntime")
    copy = type(model).FromString(model.SerializeToString())
    copy.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return dict(
        zip(outputs, onnxruntime.InferenceSession(copy.SerializeToString(), options).run(outputs, inputs))
    )


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)
