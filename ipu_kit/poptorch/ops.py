"""PopTorch's own operators, in torch's terms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ipu_kit.errors import warn
from ipu_kit.poptorch._impl import TRACE
from ipu_kit.poptorch.blocks import _BlockHook  # noqa: F401 (a model that PopTorch pickled looks for it here)
from ipu_kit.poptorch.poptorch_core import Error, NotEmulatedError, require

_CUSTOM_OPS: dict[tuple[str, str], Callable[..., Any]] = {}


def check_arguments(function: str, kind: type, **arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, kind):
            raise Error(
                f"poptorch.{function}: {name} must be of type {kind.__name__}, not {type(value).__name__}."
            )


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    require(
        reduction in ("sum", "mean", "none"), f"The reduction is 'sum', 'mean' or 'none', not {reduction!r}."
    )
    loss = x.clone() if reduction == "none" else x.sum() if reduction == "sum" else x.mean()
    if trace := TRACE.get():
        trace.mark_loss(loss)
    return loss


def nop(tensor: Tensor) -> Tensor:
    check_arguments("nop", Tensor, tensor=tensor)
    return tensor.clone()


def ipu_print_tensor(tensor: Tensor, title: str = "", *layout: Any, **named_layout: Any) -> Tensor:
    check_arguments("ipu_print_tensor", Tensor, tensor=tensor)
    if TRACE.get():
        warn("ipu_print_tensor prints nothing here. Return the tensor, or anchor it.")
    return tensor.clone()


def _positions(start: Tensor, size: int, step: int, length: int) -> Tensor:
    """As in PopLibs, they wrap around the end of the axis."""
    if TRACE.get() and size < 1:
        raise Error(f"A dynamic slice needs a size of 1 or more, not {size}.")
    return (start.reshape(1).long() + torch.arange(0, max(size, 0), step)) % length


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    check_arguments("dynamic_slice", Tensor, tensor=tensor, start=start)
    check_arguments("dynamic_slice", int, dim=dim, size=size, step=step)
    positions = _positions(start, size, step, tensor.shape[dim])
    if TRACE.get() and tensor.shape[dim] % size:
        raise Error(
            f"poptorch.dynamic_slice: the size {size} does not divide the axis, of {tensor.shape[dim]}."
        )
    return tensor.index_select(dim, positions)


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    check_arguments("dynamic_update", Tensor, input=input, src=src, start=start)
    check_arguments("dynamic_update", int, dim=dim, size=size)
    if (input.dim(), input.dtype) != (src.dim(), src.dtype):
        raise Error("poptorch.dynamic_update: input and src differ in their dtype or their number of axes.")
    shape = [size if axis == dim % src.dim() else 1 for axis in range(src.dim())]
    positions = _positions(start, size, 1, input.shape[dim])
    return input.scatter(dim, positions.reshape(shape).expand_as(src), src)


def fixed_bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """`torch.bincount` as PopTorch compiles it: `minlength` is also the greatest length."""
    if minlength < 1:
        raise Error(
            "In a compiled model torch.bincount needs a minlength, which is the length of its result."
        )
    terms = torch.ones_like(input, dtype=torch.long) if weights is None else weights
    return terms.new_zeros(minlength).scatter_add(0, input.long(), terms)


def _check_control_flow(name: str, *inputs: Any) -> None:
    if not all(isinstance(each, list) for each in inputs):
        raise ValueError(f"poptorch.{name} takes its inputs as a list.")
    if (trace := TRACE.get()) and trace.training:
        raise Error(f"PopART has no gradient for poptorch.{name}, so it cannot be in a training model.")


def _results(body: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    results = body(*(each.clone() if isinstance(each, Tensor) else each for each in inputs))
    return list(results) if isinstance(results, (list, tuple)) else [results]


def _check_alike(name: str, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
    shapes = [[list(tensor.shape) for tensor in tensors] for tensors in (first, second)]
    if shapes[0] != shapes[1]:
        raise Error(f"{name} must have the same shapes, but have {shapes[0]} and {shapes[1]}.")


def for_loop(count: int, body: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """Unrolled."""
    _check_control_flow("for_loop", inputs)
    if not all(isinstance(each, Tensor) for each in inputs):
        raise ValueError("Each of poptorch.for_loop's inputs must be a tensor.")
    values = inputs
    for _ in range(count):
        values = _results(body, values)
        _check_alike("A loop's inputs and results", inputs, values)
    return values


def cond(
    condition: Tensor,
    then_body: Callable[..., Any],
    then_inps: list[Tensor],
    else_body: Callable[..., Any],
    else_inps: list[Tensor],
) -> list[Tensor]:
    """In a compile both branches are computed, and the condition picks among their results."""
    _check_control_flow("cond", then_inps, else_inps)
    trace = TRACE.get()
    if trace is None:
        return _results(then_body, then_inps) if condition else _results(else_body, else_inps)
    with trace.branch():
        first, second = _results(then_body, then_inps), _results(else_body, else_inps)
    _check_alike("The results of two branches", first, second)
    return [torch.where(condition.reshape(()).bool(), *pair) for pair in zip(first, second)]


def register_custom_op(domain: str, name: str, function: Callable[..., Any]) -> None:
    """Not in PopTorch: `custom_op` then traces `function(*inputs, **attributes)` in place of the C++ operator."""
    _CUSTOM_OPS[domain, name] = function


def custom_op(
    inputs: Sequence[Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[Tensor],
    attributes: dict[str, Any] | None = None,
) -> list[Tensor]:
    if (domain, name) not in _CUSTOM_OPS:
        way_out = f"Give it a torch function with ipu_kit.poptorch.register_custom_op({domain!r}, {name!r}, function)."
        raise NotEmulatedError(f"The C++ operator {name}", way_out)
    results = _results(functools.partial(_CUSTOM_OPS[domain, name], **(attributes or {})), inputs)
    _check_alike(f"The results of {name} and its example_outputs", results, example_outputs)
    return results


def _not_emulated(name: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise NotEmulatedError(f"poptorch.{name}")

    return refuse


CPU, ctc_beam_search_decoder, fps, nearest = map(
    _not_emulated, ("CPU", "ctc_beam_search_decoder", "fps", "nearest")
)
