"""Matches a split's arrays to the model's inputs, by name or else in order, and finds the labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

from ipu_kit.errors import ConfigError, Problem, near_matches, raise_problems
from ipu_kit.job.data.cells import LABEL_NAMES
from ipu_kit.job.data.splits import Batch
from ipu_kit.job.models import Signature


@dataclass(frozen=True)
class Binding:
    """`fed` are the arrays that the session takes. With `to_loss`, the last is the labels, for the loss."""

    fed: tuple[str, ...]
    by_name: bool
    labels: str | None
    to_loss: bool
    keeps_float64: bool
    labels_input: str | None = None  # the model's own name for the labels, if it is another

    @property
    def target(self) -> str | None:
        """The `target` argument of a build."""
        return self.labels if self.by_name and self.to_loss else None

    @property
    def depends_on_order(self) -> bool:
        """Whether several inputs have names of their own, and yet go to the model by position."""
        inputs = [name for name in self.fed if name != self.labels]
        return not self.by_name and len(inputs) > 1 and not _are_unnamed(inputs)

    def inputs(self, batch: Batch) -> Any:
        arrays = {self.input_name(name): self._narrow(batch[name]) for name in self.fed}
        return arrays if self.by_name else tuple(arrays.values())

    def input_name(self, name: str) -> str:
        return self.labels_input if self.labels_input and name == self.labels else name

    def call(self, method: Callable[..., Any], batch: Batch) -> dict[str, Any]:
        inputs = self.inputs(batch)
        return method(**inputs) if self.by_name else method(*inputs)

    def _narrow(self, array: np.ndarray) -> np.ndarray:
        # NumPy makes float64 unless told otherwise, and torch makes float32.
        return array.astype(np.float32) if array.dtype == np.float64 and not self.keeps_float64 else array


def bind(
    key: str, names: Sequence[str], model: Signature, *, target: str | None, has_loss: bool, training: bool
) -> Binding:
    """Bind the arrays `names` of the split `key`. Only training needs labels."""
    labels = _find_labels(key, names, model, target, needed=training and (has_loss or target is not None))
    others = [name for name in names if name != labels]
    if has_loss and labels is not None:
        return Binding((*others, labels), _by_name(key, others, model), labels, True, model.takes_float64)
    own_name = next((name for name in LABEL_NAMES if name in model.names and name not in others), None)
    if labels is not None and own_name and labels not in model.names and not _are_unnamed(names):
        position = model.names.index(own_name)
        renamed = [*others[:position], own_name, *others[position:]]
        fed = tuple(labels if name == own_name else name for name in renamed)
        return Binding(fed, _by_name(key, renamed, model), labels, False, model.takes_float64, own_name)
    if labels is None or _takes_labels(names, labels, model):
        labels = labels or _last_is_labels(names)
        return Binding(tuple(names), _by_name(key, names, model), labels, False, model.takes_float64)
    if training:
        raise ConfigError(
            f"{key} has the array {labels!r}, which the model does not take, and the job has no loss. "
            "Add one, as in `loss: cross_entropy`."
        )
    return Binding(tuple(others), _by_name(key, others, model), labels, False, model.takes_float64)


def refuse_integers_for_floats(key: str, inputs: Any, model: Signature) -> None:
    """A graph's input types are fixed, and `run` would refuse these only after the compile."""
    arrays = inputs if isinstance(inputs, dict) else dict(zip(model.names, inputs))
    problems = []
    for name, array in arrays.items():
        if name in model.floats and array.dtype.kind != "f":
            fix = "Save it as float32" + (
                ", and divide pixels by 255 as in training." if array.dtype == "uint8" else "."
            )
            problems.append(Problem("data", f"{key} gives {array.dtype} to the float input {name!r}.", fix))
    raise_problems(problems)


def _find_labels(
    key: str, names: Sequence[str], model: Signature, target: str | None, needed: bool
) -> str | None:
    if target not in names and target in model.names and _are_unnamed(names):
        position = model.names.index(target)
        return names[position] if position < len(names) else None
    if target is not None and (target in names or not _are_unnamed(names)):
        if target not in names and needed:
            raise ConfigError(
                f"target: {key} has no array {target!r}, only {', '.join(names)}.{near_matches(target, names)}"
            )
        return target if target in names else None
    spare = [name for name in names if name not in model.required]
    # A model with its own loss may need the labels, under another of their usual names.
    takes_labels = any(name in model.required and name not in names for name in LABEL_NAMES)
    if takes_labels and (usual := [name for name in LABEL_NAMES if name in spare]):
        return usual[0]
    if len(names) <= max(1, len(model.required)):
        if needed:
            raise ConfigError(
                f"{key} has no labels for the loss: the model takes all of its arrays ({', '.join(names)}). "
                "Add the labels as the last array."
            )
        return None
    usual = [name for name in LABEL_NAMES if name in spare]
    unknown = [name for name in spare if name not in model.names]
    candidates = usual[:1] or unknown or (spare if needed else [])
    return candidates[-1] if candidates else None


def _are_unnamed(names: Sequence[str]) -> bool:
    return all(name.startswith("arr_") for name in names)


def _takes_labels(names: Sequence[str], labels: str, model: Signature) -> bool:
    """Whether a model that the job gives no loss for has an input for the labels."""
    others_are_named = any(name in model.names for name in names)
    if labels in model.names or (others_are_named and model.takes_any_name):
        return True
    return model.takes_any_count or len(names) <= len(model.names)


def _last_is_labels(names: Sequence[str]) -> str | None:
    """The labels of a model that computes its own loss."""
    usual = [name for name in LABEL_NAMES if name in names]
    return usual[0] if usual else names[-1] if _are_unnamed(names) and len(names) > 1 else None


def _by_name(key: str, names: Sequence[str], model: Signature) -> bool:
    """Whether the arrays go to the model by name. If they fit neither by name nor in order, say so."""
    known = [name for name in names if name in model.names]
    unknown = [name for name in names if name not in model.names]
    # `**kwargs` would swallow a misspelt name, and the input that it was meant for would stay empty.
    hints = "".join(near_matches(name, set(model.names) - set(known)) for name in unknown)
    if set(model.required) <= set(names) and (not unknown or (known and model.takes_any_name and not hints)):
        return True
    if not model.names and model.takes_any_name and not model.takes_any_count:
        return True
    count_fits = len(model.required) <= len(names) and (
        model.takes_any_count or len(names) <= len(model.names)
    )
    in_place = all(names.index(name) == model.names.index(name) for name in known)
    if count_fits and in_place and not (known and hints):
        return False
    raise ConfigError(
        f"{key} gives the model {', '.join(names) or 'no arrays'}, but it takes {', '.join(model.names)}. "
        f"Name the arrays after the model's inputs, or save them in that order with the labels last.{hints}"
    )
