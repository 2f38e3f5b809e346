"""Custom autograd Functions and backward hooks, whose Python code cannot run on the device."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction

from ipu_kit.capture.interceptor import Interceptor
from ipu_kit.capture.patching import patched
from ipu_kit.capture.tensors import map_leaves, tensors_in

_LOST_BACKWARD_FIX = (
    "Write it with ordinary operators: `x + (f(x) - x).detach()` has the value of f(x) and the gradient of x. "
    "For a custom PopART operator, give the class a `symbolic` method."
)


@contextmanager
def captured_functions(interceptor: Interceptor) -> Iterator[None]:
    """Handle `Function.apply`. The patch sits on a base class, to catch `apply` methods bound long ago."""
    thread = threading.get_ident()

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return _stock_apply(function, *args, **kwargs)
        if function.__name__ == "CheckpointFunction":  # torch.utils.checkpoint, which changes no result
            return args[0](*args[2:])
        if function.__name__ == "BackwardHookFunction":  # reported with its module
            return args
        if hasattr(function, "symbolic"):
            return _custom_operator(interceptor, function, args)
        return _inline(interceptor, function, args, kwargs)

    with patched(_SingleLevelFunction, apply=classmethod(apply)):
        yield


def _stock_apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)  # type: ignore[misc]


def _inline(interceptor: Interceptor, function: Any, args: Any, kwargs: Any) -> Any:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args)):
        message = f"The backward of {function.__name__} is Python code, which would not run on the device."
        interceptor.recorder.findings.report(message, _LOST_BACKWARD_FIX, "gradient")
    if inspect.getattr_static(function, "setup_context") is not vars(_SingleLevelFunction)["setup_context"]:
        return function.forward(*args, **kwargs)
    context: Any = FunctionCtx()
    context.needs_input_grad = (False,) * len(args)
    return function.forward(context, *args, **kwargs)


def _custom_operator(interceptor: Interceptor, function: Any, args: Any) -> Any:
    with interceptor.off():
        args = map_leaves(interceptor.substitute, args)
        if not torch.is_grad_enabled():
            args = [
                interceptor.recorder.bindings.detach(x) if isinstance(x, torch.Tensor) else x for x in args
            ]
        inputs = [arg for arg in args if isinstance(arg, torch.Tensor)]
        # Copies, because a placeholder forward often returns its input, or zeros.
        result = _stock_apply(
            function, *[arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
        )
        results = list(tensors_in(result))
        for tensor in results:
            interceptor.recorder.flow.memory(tensor).varying = True

        def symbolic(g: Any, *values: Any) -> Any:
            remaining = iter(values)
            return function.symbolic(
                g, *[next(remaining) if is_tensor else arg for is_tensor, arg in pattern]
            )

        pattern = [(True, None) if isinstance(arg, torch.Tensor) else (False, arg) for arg in args]
        interceptor.recorder.bindings.emit(results, inputs, symbolic)
    return result
