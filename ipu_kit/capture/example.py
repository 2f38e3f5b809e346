"""Reads the example that `build` is given: names its inputs, finds the target, and cuts one micro-batch."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ipu_kit.errors import ConfigError, ModelError, near_matches

_USUAL_TARGET_NAMES = ("target", "targets", "labels", "label", "y")


@dataclass(frozen=True)
class Example:
    values: dict[str, Any]  # tensors, and arguments such as None or False that are fixed at capture
    positional: bool
    target: str | None = None  # the key of the value that goes to the loss and not to the model

    @property
    def model_values(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name != self.target}

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.values.items() if isinstance(value, torch.Tensor)}

    def micro_batch(self, rows: int | None) -> Example:
        """The example cut or repeated to `rows` rows, or with its own number."""
        own = common_rows({name: tuple(tensor.shape) for name, tensor in self.tensors.items()})
        chosen = torch.arange(rows or own) % own
        return replace(self, values={**self.values, **{name: t[chosen] for name, t in self.tensors.items()}})


def common_rows(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The size of the batch axis, which every input must share."""
    leading = {shape[:1] for shape in shapes.values()}
    if len(leading) != 1 or leading & {(), (0,)}:
        listed = (
            ", ".join(f"{name} is {list(shape)}" for name, shape in shapes.items()) or "there is no tensor"
        )
        raise ModelError(
            f"Axis 0 of every input must be the batch, of one size above 0, but {listed}. "
            "Give each input one row for each sample, and keep what all samples share in a buffer of the model."
        )
    return leading.pop()[0]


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
    values = {name: _as_tensor(name, value) for name, value in values.items()}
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


def _as_tensor(name: str, value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        try:
            value = torch.from_numpy(np.require(value, requirements=("C", "W")))
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The input {name!r} has dtype {value.dtype}. Use floats, integers or bool."
            ) from error
    if not isinstance(value, torch.Tensor):
        if _holds_tensors(value):
            raise ModelError(
                f"The input {name!r} is a {type(value).__name__} of tensors. Pass each as an input of its own."
            )
        return value
    return torch.zeros(value.shape, dtype=value.dtype) if value.is_meta else value.detach().cpu()


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, (Mapping, tuple, list)):
        return any(map(_holds_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, (np.ndarray, torch.Tensor))
