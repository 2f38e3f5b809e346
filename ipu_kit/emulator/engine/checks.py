"""Floating-point checks: name the operator and the pass in which the first NaN or Inf appears."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NoReturn, Sequence

import torch

from ipu_kit.emulator.engine.model import Node, TensorType
from ipu_kit.emulator.exceptions import poplar_application_runtime_error


def with_forward_check(run: Callable[..., Any], node: Node, masks: Sequence[int]) -> Callable[..., Any]:
    """`masks` are the arguments that may hold infinities on purpose, as an attention mask does."""

    def checked(*inputs: Any) -> Any:
        results = run(*inputs)
        for result in [results] if torch.is_tensor(results) else results:
            if _finite(result) or (not result.isnan().any() and not all(_finite(inputs[i]) for i in masks)):
                continue
            inherited = not all(_finite(each) for each in inputs if torch.is_tensor(each))
            _report(node, "forward", result, "One of its inputs already held it." if inherited else _OVERFLOW)
        return results

    return checked


def with_backward_check(
    run: Callable[..., Any], node: Node, differentiated: dict[int, TensorType]
) -> Callable[..., Any]:
    def check(half: bool, gradient: torch.Tensor) -> None:
        gradient = gradient.half().float() if half else gradient
        if not _finite(gradient):
            _report(node, "backward", gradient, "If that is an overflow, lower the loss scaling.")

    def checked(*inputs: Any) -> Any:
        arguments = list(inputs)
        for index, each in differentiated.items():
            if inputs[index].requires_grad:
                arguments[index] = inputs[index].view_as(inputs[index])
                arguments[index].register_hook(partial(check, each.is_half))
        return run(*arguments)

    return checked


_OVERFLOW = "Its inputs were finite. If that is a float16 overflow, run this scope in float32."


def _finite(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or bool(tensor.isfinite().all())


def _report(node: Node, direction: str, tensor: torch.Tensor, hint: str) -> NoReturn:
    value = "NaN" if tensor.isnan().any() else "Inf"
    scope = node.name.rpartition("/")[0].strip("/").replace("/", ".")
    where = f"scope '{scope}'" if scope else "the top-level scope"
    raise poplar_application_runtime_error(
        f"Floating-point check: {value} in the {direction} pass of {node}, in {where}. {hint}"
    )
