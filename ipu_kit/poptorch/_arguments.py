"""An executor's arguments: bound to `forward`'s parameters, and held to those of the compile."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.module.outputs import unused_name
from ipu_kit.poptorch._utils import children, named_tensors, reconstructTensorStructure
from ipu_kit.poptorch.poptorch_core import Error, require

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Parameters:
    def __init__(self, model: torch.nn.Module) -> None:
        self._signature = inspect.signature(model.forward)
        parameters = self._signature.parameters
        is_plain = all(each.kind in _POSITIONAL for each in parameters.values())
        self._plain_names = list(parameters) if is_plain else None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every parameter's value, defaults included."""
        if self._plain_names is not None and len(args) == len(self._plain_names) and not kwargs:
            return dict(zip(self._plain_names, args))
        try:
            bound = self._signature.bind_partial(*args, **kwargs)
        except TypeError as error:
            raise AssertionError(f"The arguments do not fit forward{self._signature}: {error}.") from None
        bound.apply_defaults()
        if missing := [name for name in self._signature.parameters if name not in bound.arguments]:
            raise Error(f"forward needs {', '.join(missing)}, which the call leaves out.")
        return dict(bound.arguments)

    def unbind(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = inspect.BoundArguments(self._signature, arguments)
        return bound.args, bound.kwargs


class CompiledInputs:
    def __init__(self, arguments: dict[str, Any], micro_batches: int) -> None:
        named = [pair for name, value in arguments.items() for pair in named_tensors(value, name)]
        self.names: list[str] = []
        self.example: dict[str, Tensor] = {}  # the first micro-batch
        for name, tensor in named:
            self.names.append(unused_name(name, self.example))
            self.example[self.names[-1]] = _first_micro_batch(name, tensor.detach(), micro_batches)
        self.arguments = reconstructTensorStructure(arguments, (tensor.detach() for _, tensor in named))

    def filled(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        return reconstructTensorStructure(self.arguments, map(inputs.__getitem__, self.names))

    def tensors(self, arguments: dict[str, Any]) -> list[Tensor]:
        """Those of a call, in the order of `names`."""
        found: list[Tensor] = []
        for name, compiled in self.arguments.items():
            _collect(compiled, arguments[name], name, found)
        return found


def _first_micro_batch(name: str, tensor: Tensor, count: int) -> Tensor:
    if not tensor.numel():
        raise Error(f"The input {name!r} has shape {list(tensor.shape)}, and PopTorch takes no empty tensor.")
    rows = len(tensor) if tensor.dim() else 1
    require(
        rows % count == 0,
        f"The input {name!r} has {rows} rows, which cannot be split into {count} micro-batches "
        "(deviceIterations x gradientAccumulation x replicationFactor). poptorch.DataLoader makes batches that can.",
    )
    return tensor[: rows // count] if tensor.dim() else tensor


def _collect(compiled: Any, given: Any, name: str, found: list[Tensor]) -> None:
    if isinstance(compiled, Tensor) and isinstance(given, Tensor):
        if compiled.shape != given.shape:
            raise _mismatch(name, "shape", list(compiled.shape), list(given.shape))
        if compiled.dtype != given.dtype:
            raise _mismatch(name, "dtype", compiled.dtype, given.dtype)
        found.append(given)
    elif type(compiled) is not type(given):
        raise _mismatch(name, "type", type(compiled).__name__, type(given).__name__)
    elif (parts := children(compiled)) is not None:
        given_parts = children(given) or {}
        if parts.keys() != given_parts.keys():
            raise _mismatch(
                name, "keys" if isinstance(given, dict) else "items", list(parts), list(given_parts)
            )
        for key, part in parts.items():
            _collect(part, given_parts[key], f"{name}[{key!r}]", found)
    elif compiled is not given and compiled != given:
        raise _mismatch(name, "value", compiled, given)


def _mismatch(name: str, what: str, compiled: Any, given: Any) -> Error:
    return Error(
        f"The model was compiled for {name} with the {what} {compiled}, but is given {given}. It is compiled once: "
        "pass the same, or call destroy() first."
    )
