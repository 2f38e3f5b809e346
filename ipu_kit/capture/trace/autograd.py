"""Custom autograd Functions, whose Python backward cannot run on the device."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, _SingleLevelFunction

from ipu_kit.capture.module.generators import preserved_generators
from ipu_kit.capture.tensors import map_leaves, map_tensors, patched, tensors_in
from ipu_kit.capture.trace.interceptor import Interceptor
from ipu_kit.capture.trace.tape import Tape, Value, ValueType

_LOST_BACKWARD_FIX = (
    "Write it with ordinary operators: `x + (f(x) - x).detach()` has the value of f(x) and the gradient of x. "
    "For a custom PopART operator, give the class a `symbolic` method."
)
# Noise to add to the inputs, and the size of the incoming gradient. Large ones expose masking and clipping.
_PROBES = ((0.0, 1.0), (1.0, 1e-4), (30.0, 1e6))


class _OnlyForExport(Exception):
    """A `symbolic` that needs the exporter's helpers to restate its forward, as DeBERTa's do. The forward will do."""


@contextmanager
def captured_functions(interceptor: Interceptor) -> Iterator[None]:
    """Handle `Function.apply`. The patch sits on a base class, to catch `apply` methods bound long ago."""
    thread = threading.get_ident()

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or not interceptor.is_on:
            return _stock_apply(function, *args, **kwargs)
        if function.__name__ == "CheckpointFunction":  # torch.utils.checkpoint, which changes no result
            return args[0](*args[2:])
        if hasattr(function, "symbolic"):
            with suppress(_OnlyForExport):
                return interceptor.float_types.call(
                    function,
                    args,
                    {},
                    lambda _function, args, _: _custom_operator(interceptor, function, args),
                )
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args)):
            _check_backward(interceptor, function, args)
        return _forward(function, *args, **kwargs)

    with patched(_SingleLevelFunction, apply=classmethod(apply)):
        yield


def _stock_apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)


def _forward(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Its forward alone, as ordinary operators that autograd follows."""
    if inspect.getattr_static(function, "setup_context") is not vars(_SingleLevelFunction)["setup_context"]:
        return function.forward(*args, **kwargs)
    context: Any = FunctionCtx()
    context.needs_input_grad = (False,) * len(args)
    return function.forward(context, *args, **kwargs)


def _check_backward(interceptor: Interceptor, function: Any, args: Sequence[Any]) -> None:
    """Nothing is lost if the backward is just the derivative of the forward, written by hand to save memory."""
    with interceptor.off(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        try:
            is_derivative = all(_gradients_agree(function, args, *probe) for probe in _PROBES)
        except Exception:  # whatever the cause, the two are not known to agree
            is_derivative = False
    if not is_derivative:
        message = f"{function.__name__} has a backward of its own, which would not run on the device."
        interceptor.recorder.findings.report(message, _LOST_BACKWARD_FIX, "gradient")


def _gradients_agree(function: Any, args: Sequence[Any], noise: float, scale: float) -> bool:
    def perturbed(tensor: Tensor) -> Tensor:
        return (
            (tensor.detach() + noise * torch.randn_like(tensor)).requires_grad_()
            if tensor.requires_grad
            else tensor
        )

    args = map_tensors(perturbed, tuple(args))
    leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
    gradients = []
    for run in (_stock_apply, _forward):
        with preserved_generators():  # so that a dropout draws the same mask in both
            results = run(function, *map_tensors(Tensor.clone, args))
        outputs = [x for x in tensors_in(results) if x.requires_grad]
        incoming = [scale * torch.arange(1, x.numel() + 1).sin().reshape(x.shape) for x in outputs]
        gradients.append(torch.autograd.grad(outputs, leaves, incoming))
    return all(
        torch.allclose(own, true, rtol=0, atol=1e-4 * float(true.nan_to_num().abs().max()), equal_nan=True)
        for own, true in zip(*gradients)
    )


def _custom_operator(interceptor: Interceptor, function: Any, args: Any) -> Any:
    recorder = interceptor.recorder
    with interceptor.off():
        args = map_leaves(interceptor.substitute, args)
        inputs = [recorder.operand(arg) for arg in args if isinstance(arg, Tensor)]
        # Copies, because a placeholder forward often returns its input.
        result = _stock_apply(function, *map_tensors(Tensor.clone, args))
        for tensor in tensors_in(result):
            recorder.flow.memory(tensor).varying = True
        values = iter([recorder.bindings.value(tensor) for tensor in inputs])
        arguments = [next(values) if isinstance(arg, Tensor) else arg for arg in args]
        _call_symbolic(recorder.tape, function, arguments, list(tensors_in(result)))
        return interceptor.handed_out(result)


def _call_symbolic(tape: Tape, function: Any, arguments: list[Any], results: list[Tensor]) -> None:
    try:
        made = function.symbolic(tape, *arguments)
        values = list(made) if isinstance(made, (tuple, list)) else [made]
        if len(values) < len(results) or not all(isinstance(item, Value) for item in values[: len(results)]):
            raise TypeError(f"it must return a result of g.op for each of forward's {len(results)} tensors")
    except Exception as error:  # the user's code, which may fail in any way
        code = getattr(inspect.unwrap(function.symbolic), "__code__", None)
        if code and "symbolic_" in str(code.co_names) and "::" not in str(code.co_consts):
            raise _OnlyForExport from error
        message = f"{function.__name__}.symbolic fails: {str(error).strip().rstrip('.')}."
        fix = "Build its result with `g.op` alone. An input's shape is `x.type().sizes()`."
        tape.refuse(results, [item for item in arguments if isinstance(item, Value)], message, fix)
        return
    for tensor, value in zip(results, values):
        tape.bind(tensor, value.setType(ValueType(tensor.dtype, tuple(tensor.shape))))
