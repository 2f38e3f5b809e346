"""Reads the example that `build` is given: names its inputs, finds the target, and cuts one micro-batch."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ipu_kit.capture.nesting import filled, flattened
from ipu_kit.errors import ConfigError, ModelError, near_matches

_MORE_THAN_AN_IPU = 10**9  # bytes
_USUAL_TARGET_NAMES = ("target", "targets", "labels", "label", "y")


@dataclass(frozen=True)
class Example:
    values: dict[str, Any]  # tensors, nested or not, and arguments such as None that are fixed at capture
    positional: bool
    target: str | None = None  # the key of the value that goes to the loss and not to the model

    @property
    def model_values(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name != self.target}

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """By their flat names."""
        return {
            name: value for name, value in flattened(self.values).items() if isinstance(value, torch.Tensor)
        }

    @property
    def has_common_rows(self) -> bool:
        return len({tensor.shape[:1] for tensor in self.tensors.values()}) == 1

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> Example:
        return replace(self, values=filled(self.values, tensors))

    def micro_batch(self, rows: int | None, micro_batches: int = 1) -> Example:
        """The example cut or repeated to `rows` rows, or with its own number.

        Inputs whose first axes differ cannot be: they are one micro-batch, or a step of `micro_batches`.
        """
        tensors = self.tensors
        sizes = first_axes({name: tuple(tensor.shape) for name, tensor in tensors.items()})
        if self.has_common_rows:
            if rows and rows > sizes[0]:
                _refuse_huge_inputs(tensors, rows)
            chosen = torch.arange(rows or sizes[0]) % sizes[0]
            return self.with_tensors({name: tensor[chosen] for name, tensor in tensors.items()})
        if rows is None:
            return self
        may_be_step = rows * micro_batches in sizes and not any(size % micro_batches for size in sizes)
        if may_be_step and (rows not in sizes or sizes[-1] == rows * micro_batches):
            return self.with_tensors(
                {name: tensor.chunk(micro_batches)[0] for name, tensor in tensors.items()}
            )
        if rows not in sizes:
            listed = ", ".join(f"{name} has {size}" for name, size in zip(tensors, sizes))
            raise ModelError(
                f"micro_batch_size is {rows}, but of the example's rows {listed}. Inputs that differ in axis 0 "
                "cannot be cut to size: give exactly one micro-batch, and leave micro_batch_size out."
            )
        return self

    def step(self, rows: int, micro_batches: int) -> Example:
        """The example cut or repeated to `micro_batches` of `rows` rows."""
        if self.has_common_rows:
            return self.micro_batch(rows * micro_batches)
        one = self.micro_batch(rows, micro_batches)
        return self.with_tensors({name: torch.cat([x] * micro_batches) for name, x in one.tensors.items()})


def first_axes(shapes: Mapping[str, tuple[int, ...]]) -> list[int]:
    """The sizes of the axes along which a step is split into micro-batches."""
    if not shapes or any(shape[:1] in ((), (0,)) for shape in shapes.values()):
        raise _no_batch_axis(shapes, "of a size above 0")
    return [shape[0] for shape in shapes.values()]


def _refuse_huge_inputs(tensors: Mapping[str, torch.Tensor], rows: int) -> None:
    """Repeating the example to such a size would exhaust the host before any check could speak."""
    for name, tensor in tensors.items():
        nbytes = rows * tensor[0].numel() * min(tensor.element_size(), 2)  # even in fp16
        if nbytes > _MORE_THAN_AN_IPU:
            raise ConfigError(
                f"micro_batch_size is {rows:,}, so the input {name!r} alone would take {nbytes / 1e9:,.1f} GB "
                "or more, which no IPU holds. Lower it, and raise accumulation_factor for a large batch."
            )


def common_rows(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The size of the batch axis, where every input must share it."""
    if len(set(first_axes(shapes))) > 1:
        raise _no_batch_axis(shapes, "of one size")
    return next(iter(shapes.values()))[0]


def _no_batch_axis(shapes: Mapping[str, tuple[int, ...]], needed: str) -> ModelError:
    listed = ", ".join(f"{name} is {list(shape)}" for name, shape in shapes.items()) or "there is no tensor"
    return ModelError(
        f"Axis 0 of every input must be the batch, {needed}, but {listed}. "
        "Give each input one row for each sample, and keep what all samples share in a buffer of the model."
    )


def read_example(
    inputs: Any, module: torch.nn.Module | None, *, has_loss: bool, target: str | None
) -> Example:
    if target is not None and not has_loss:
        raise ConfigError(f"target={target!r} names an input for `loss`, but no `loss` is given.")
    if isinstance(inputs, (np.ndarray, torch.Tensor)):
        inputs = (inputs,)
    if isinstance(inputs, Mapping):
        values = dict(inputs)
        target = _target_key(values, module, target) if has_loss else None
    elif isinstance(inputs, (tuple, list)):
        values, target = _named(inputs, module, has_loss, target)
    else:
        raise ModelError(
            f"`inputs` must be an example, as a tuple or a dict of arrays or tensors, not {type(inputs).__name__}."
        )
    scalars = {name: np.asarray(value) for name, value in values.items() if isinstance(value, np.generic)}
    values = {**values, **scalars}
    values = filled(values, {name: _as_tensor(name, value) for name, value in flattened(values).items()})
    if target is not None and not isinstance(values[target], torch.Tensor):
        raise ModelError(
            f"The target {target!r} must be an array or a tensor, not {type(values[target]).__name__}."
        )
    return Example(values, not isinstance(inputs, Mapping), target)


def _parameters(module: torch.nn.Module | None) -> list[inspect.Parameter]:
    try:
        return [] if module is None else list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):  # A built-in has no signature.
        return []


def _named(
    inputs: Sequence[Any], module: torch.nn.Module | None, has_loss: bool, target: str | None
) -> tuple[dict[str, Any], str | None]:
    if has_loss and len(inputs) < 2 and module is not None:
        raise ModelError("With a `loss`, the example needs the target as well: pass inputs=(x, y).")
    has_target = has_loss and len(inputs) > 1
    count = len(inputs) - has_target
    declared = [p.name for p in _parameters(module) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [*declared, *(f"input_{index}" for index in range(len(declared), count))][:count]
    if not has_target:
        return dict(zip(names, inputs)), None
    if target in names:
        raise ConfigError(
            f"In a tuple the target comes last, but {target!r} does not. Pass the example as a dict."
        )
    target = target or ("loss_target" if "target" in names else "target")
    return dict(zip([*names, target], inputs)), target


def _target_key(values: Mapping[str, Any], module: torch.nn.Module | None, target: str | None) -> str:
    if target is not None:
        if target not in values:
            known = ", ".join(map(str, values))
            raise ConfigError(
                f"target={target!r} is not among the inputs ({known}).{near_matches(target, values)}"
            )
        return target
    accepted = {parameter.name for parameter in _parameters(module)}
    for candidates in (
        [key for key in values if key not in accepted],
        [key for key in values if key in _USUAL_TARGET_NAMES],
    ):
        if len(candidates) == 1 and len(values) > 1:
            return candidates[0]
    raise ConfigError(
        f"Say which of the inputs ({', '.join(map(str, values))}) goes to the loss: pass target=NAME."
    )


def _as_tensor(name: str, value: torch.Tensor | np.ndarray) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        try:
            return torch.from_numpy(np.require(value, requirements=("C", "W")))
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The input {name!r} has dtype {value.dtype}. Use floats, integers or bool."
            ) from error
    return torch.zeros(value.shape, dtype=value.dtype) if value.is_meta else value.detach().cpu()
