"""Operators that combine the elements of several tensors, with broadcasting."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ipu_kit.emulator.engine.definition import Call, Kernel, Stacking, graphcore_op, onnx_op
from ipu_kit.emulator.engine.model import TensorType
from ipu_kit.emulator.engine.ops.derivatives import stored, with_backward
from ipu_kit.emulator.exceptions import NotEmulatedError

Binary = Callable[[Tensor, Tensor], Tensor]

_ARITHMETIC: dict[str, Binary] = {"Add": torch.add, "Sub": torch.sub, "Pow": torch.pow}
_BITWISE: dict[str, Binary] = {
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "BitwiseXnor": lambda a, b: ~(a ^ b),
}
_COMPARISONS: dict[str, Binary] = {"Equal": torch.eq, "Greater": torch.gt, "Less": torch.lt}
_LOGIC: dict[str, Binary] = {"And": torch.logical_and, "Or": torch.logical_or}


def _result(call: Call) -> TensorType:
    inputs = call.inputs()
    return inputs[-1].with_shape(call.broadcast(*(each.shape for each in inputs)))


def _binary(call: Call, run: Binary, **traits: Any) -> Kernel:
    call.require(len(call.types) == 2, f"it takes 2 inputs, not {len(call.types)}")
    call.same_dtype(*call.inputs())
    return Kernel(run, [_result(call)], Stacking.BROADCAST, **traits)


@onnx_op(*_ARITHMETIC)
def arithmetic(call: Call) -> Kernel:
    return _binary(call, _ARITHMETIC[call.node.op])


@onnx_op("Mul")
def multiply(call: Call) -> Kernel:
    """Alone among these, it takes a float32 scalar with a float16 tensor."""
    inputs = [call.input(0), call.input(1)]
    if any(each.is_half for each in inputs) and any(x.dtype == np.float32 and x.size == 1 for x in inputs):
        return Kernel(torch.mul, [_result(call).with_dtype(np.float16)], Stacking.BROADCAST)
    return _binary(call, torch.mul)


@onnx_op("Div")
def divide(call: Call) -> Kernel:
    if not call.input().is_half:
        return _binary(
            call, torch.div if call.input().is_float else partial(torch.div, rounding_mode="trunc")
        )
    store = stored(call)  # The divisor's square can leave float16's range.
    return _binary(
        call, with_backward(call, torch.div, lambda g, y, a, b: [g / b, -store(g * a) / store(b * b)])
    )


@onnx_op("Mod")
@graphcore_op("Fmod", "Remainder")
def modulo(call: Call) -> Kernel:
    if call.node.op == "Fmod" or call.attribute("fmod", 0):
        return _binary(call, torch.fmod, no_gradient=[1])
    # PopART builds it from Fmod, whose divisor gets no gradient, so the divisor's comes from the sum alone.
    return _binary(call, lambda a, b: torch.fmod(b + torch.fmod(a, b.detach()), b.detach()))


@graphcore_op("Atan2")
def atan2(call: Call) -> Kernel:
    call.float_input()
    store = stored(call)

    def backward(gradient: Tensor, y: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        squares = store(a * a + b * b)
        return [gradient * b / squares, -gradient * a / squares]

    return _binary(call, with_backward(call, torch.atan2, backward))


@onnx_op("PRelu")
def prelu(call: Call) -> Kernel:
    return _binary(call, lambda x, slope: torch.where(x < 0, x * slope, x))


@graphcore_op(*_BITWISE)
def bitwise(call: Call) -> Kernel:
    call.index_input(0)
    return _binary(call, _BITWISE[call.node.op])


@onnx_op(*_COMPARISONS)
def comparison(call: Call) -> Kernel:
    a, b = call.input(0), call.input(1)
    kernel = Kernel(_COMPARISONS[call.node.op], [_result(call).with_dtype(bool)], Stacking.BROADCAST)
    # By then a 64-bit constant has been narrowed.
    if a.dtype.name.replace("64", "32") != b.dtype.name.replace("64", "32"):
        kernel.device_refusal = f"the inputs differ in type: {a}, {b}"
    return kernel


@onnx_op(*_LOGIC)
def logic(call: Call) -> Kernel:
    return Kernel(_LOGIC[call.node.op], [_result(call).with_dtype(bool)], Stacking.BROADCAST)


@onnx_op("Where")
def where(call: Call) -> Kernel:
    call.require(call.input(0).dtype == bool, f"the condition must be boolean, and is {call.input(0)}")
    call.same_dtype(call.input(1), call.input(2))
    run = with_backward(call, torch.where, lambda g, y, mask, a, b: [mask, g * mask, g * ~mask])
    return Kernel(run, [_result(call)], Stacking.BROADCAST, exact=True)


@graphcore_op("ScaledAdd")
def scaled_add(call: Call) -> Kernel:
    scales = call.attribute("scale0", 1.0), call.attribute("scale1", 1.0)

    def run(a: Tensor, b: Tensor, scale0: Tensor | None = None, scale1: Tensor | None = None) -> Tensor:
        return (
            a * (scales[0] if scale0 is None else scale0) + b * (scales[1] if scale1 is None else scale1)
        ).to(a)

    return Kernel(run, [call.input()])


def _variadic(call: Call, run: Callable[..., Tensor], *, exact: bool = False) -> Kernel:
    inputs = call.inputs()
    call.same_dtype(*inputs)
    if call.node.opset < 8:
        listed = ", ".join(map(str, inputs))
        call.require(
            len(set(inputs)) == 1, f"before opset 8 its inputs must have one shape, and are {listed}"
        )
    return Kernel(run, [_result(call)], Stacking.BROADCAST, exact=exact)


@onnx_op("Sum")
def sum_of(call: Call) -> Kernel:
    return _variadic(call, lambda *inputs: reduce(torch.add, inputs))


@onnx_op("Mean")
def mean_of(call: Call) -> Kernel:
    return _variadic(call, lambda *inputs: (reduce(torch.add, inputs) / len(inputs)).to(inputs[0].dtype))


@graphcore_op("AllReduce")
def all_reduce(call: Call) -> Kernel:
    """Across the IPUs of one replica, each of which gives an input and gets an output."""
    if call.attribute("__collectiveOperator", 0) != 0:
        raise NotEmulatedError("AllReduce with an operator other than Add")
    inputs = call.inputs()
    call.require(len(set(inputs)) == 1, "its inputs must have one type and shape")
    call.require(len(inputs) == len(call.attribute("ipus")), "it needs one input for each entry of 'ipus'")
    run = (lambda *parts: [reduce(torch.add, parts)] * len(parts)) if len(inputs) > 1 else lambda x: x
    return Kernel(run, inputs, Stacking.ALL)


@onnx_op("Max", "Min")
def extreme_of(call: Call) -> Kernel:
    """Every tie gets the whole gradient, which torch would share out."""
    function = torch.maximum if call.node.op == "Max" else torch.minimum
    run = with_backward(
        call,
        lambda *inputs: reduce(function, inputs, inputs[0]),
        lambda g, y, *inputs: [g * (x == y) for x in inputs],
    )
    return _variadic(call, run, exact=True)
