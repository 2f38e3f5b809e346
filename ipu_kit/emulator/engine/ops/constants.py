"""Operators that make a tensor from attributes or from a shape."""

from __future__ import annotations

import numpy as np

from ipu_kit import spec
from ipu_kit.emulator.engine.definition import Call, Kernel, graphcore_op, onnx_op
from ipu_kit.emulator.engine.model import TensorType
from ipu_kit.emulator.engine.protos import read_dtype
from ipu_kit.emulator.engine.storage_types import borrow


def _giving(value: np.ndarray) -> Kernel:
    return Kernel(lambda: borrow(value), [TensorType.of(value)], exact=True)


@onnx_op("Constant")
def constant(call: Call) -> Kernel:
    call.forbid("sparse_value")
    return _giving(call.attribute("value"))


@onnx_op("ConstantOfShape")
def constant_of_shape(call: Call) -> Kernel:
    shape, value = call.static_ints(0, "shape"), call.attribute("value")
    call.require(value.size == 1 and min(shape, default=0) >= 0, f"it cannot fill {shape} with {value}")
    return _giving(np.full(shape, value.reshape(()), value.dtype))


@onnx_op("Shape")
def shape_of(call: Call) -> Kernel:
    return _giving(np.array(call.input().shape, np.int64))


@graphcore_op("Init")
def init(call: Call) -> Kernel:
    call.attribute("tensor_type")
    call.choice("init_type", [0, 1])
    code = spec.onnx_type_code(call.attribute("data_type"))
    return _giving(np.zeros(call.attribute("shape"), read_dtype(code)))
