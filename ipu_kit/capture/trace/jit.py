"""What models expect of TorchScript while they are traced, provided without its tracer."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ipu_kit.capture.findings import Refusal
from ipu_kit.capture.tensors import patched

# Under TorchScript's tracer a size is a tensor, so tracing branches give sizes to these.
_TAKING_SIZES = ("ceil", "floor", "round", "sqrt")


@contextmanager
def as_if_tracing() -> Iterator[None]:
    """In this thread, `torch.jit.is_tracing()` is true, and a scripted function runs as the Python that it was."""
    thread = threading.get_ident()
    stock_is_tracing = torch._C._is_tracing

    def is_tracing() -> bool:
        return threading.get_ident() == thread or stock_is_tracing()

    def inlining(stock_call: Any) -> Any:
        def call(function: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return stock_call(function, *args, **kwargs)
            if not hasattr(function, "_torchdynamo_inline"):  # where torch keeps the original
                message = (
                    f"{function.name}() is compiled with TorchScript, and has no Python source to trace."
                )
                raise Refusal(message, "Call the Python function or the module that it was made from.")
            return function._torchdynamo_inline(*args, **kwargs)

        return call

    def taking_numbers(stock: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            is_number = args and isinstance(args[0], (int, float)) and threading.get_ident() == thread
            return stock(torch.tensor(args[0]), *args[1:], **kwargs) if is_number else stock(*args, **kwargs)

        return call

    with ExitStack() as stack:
        # Below `torch.jit.is_tracing`, so that a name imported from there sees it too.
        stack.enter_context(patched(torch._C, _is_tracing=is_tracing))
        for compiled in (torch._C.ScriptFunction, torch._C.ScriptMethod):
            stack.enter_context(patched(compiled, __call__=inlining(compiled.__call__)))
        stack.enter_context(
            patched(torch, **{name: taking_numbers(getattr(torch, name)) for name in _TAKING_SIZES})
        )
        yield
