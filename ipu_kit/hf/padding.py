"""Static shapes for collators that pad each batch to its own longest sequence."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Dict, Tuple

import torch
from torch import Tensor
from torch.nn import functional

from ipu_kit.capture.module.generators import preserved_generators
from ipu_kit.errors import ModelError
from ipu_kit.graph.losses import IGNORED_LABEL

Shapes = Dict[str, Tuple[int, ...]]  # of one row of each input
_MASK = "attention_mask"


def row_shapes(batch: Mapping[str, Any]) -> Shapes:
    return {name: tuple(x.shape[1:]) for name, x in batch.items() if isinstance(x, Tensor)}


def largest_shapes(batches: Iterable[Mapping[str, Any]]) -> Shapes:
    """It takes a pass over the data, unless the first batch holds images or other fixed features alone."""
    largest: Shapes = {}
    with preserved_generators():
        for batch in batches:
            for name, shape in row_shapes(batch).items():
                largest[name] = tuple(map(max, shape, largest.get(name, shape)))
            tensors = (x for x in batch.values() if isinstance(x, Tensor))
            if not any(x.dim() > 1 and (x.dim() < 4 or not x.is_floating_point()) for x in tensors):
                break
    return largest


def given_shapes(batch: Mapping[str, Any], max_length: int | Mapping[str, int] | None) -> Shapes:
    """One length for all inputs that are sequences of integers, or a length for each name."""
    shapes = row_shapes(batch)
    if isinstance(max_length, int):
        sequences = [name for name, shape in shapes.items() if shape and not batch[name].is_floating_point()]
        max_length = dict.fromkeys(sequences, max_length)
    lengths = max_length or {}
    return {
        name: (*shape[:-1], lengths[name]) if name in lengths else shape for name, shape in shapes.items()
    }


class Padding:
    def __init__(self, shapes: Shapes, pad_token_id: int, takes_mask: bool) -> None:
        self.shapes, self._pad_token_id = shapes, pad_token_id
        self._adds_mask = takes_mask and "input_ids" in shapes and _MASK not in shapes
        # For each axis of a result: the inputs' axes that it may follow, and None if it may be fixed.
        self._sources: dict[tuple[str, int], set[tuple[str, int] | None]] = {}

    def holds(self, shapes: Shapes) -> bool:
        return shapes.keys() == self.shapes.keys() and all(
            size <= largest
            for name, shape in shapes.items()
            for size, largest in zip(shape, self.shapes[name])
        )

    def pad(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """On the right, where padding moves no token to another position."""
        own = row_shapes(batch)
        if not self.holds(own):
            raise ModelError(
                f"A batch has rows of shape {own}, but the model was compiled for {self.shapes}. "
                "Pass the greatest length as Trainer(max_length=...), or truncate the data."
            )
        padded = {**batch, _MASK: torch.ones_like(batch["input_ids"])} if self._adds_mask else dict(batch)
        for name, shape in row_shapes(padded).items():
            largest = self.shapes.get(name, self.shapes.get("input_ids", ()))
            if shape != largest:
                widths = [n for size, wanted in zip(shape[::-1], largest[::-1]) for n in (0, wanted - size)]
                padded[name] = functional.pad(padded[name], widths, value=self._filler(name, padded[name]))
        return padded

    def _filler(self, name: str, tensor: Tensor) -> int:
        if "label" in name and not tensor.is_floating_point():
            return IGNORED_LABEL
        return self._pad_token_id if name.endswith("input_ids") else 0

    def trim(
        self, results: Mapping[str, Tensor], own: Shapes, unpadded: Callable[[], Mapping[str, Tensor]]
    ) -> dict[str, Tensor]:
        """Cut `results` back to a batch's `own` lengths. Where sizes cannot tell which, `unpadded` results do."""
        trimmed, reference = dict(results), None
        for name, tensor in results.items():
            for axis, size in list(enumerate(tensor.shape))[1:]:
                alike = {
                    (key, n)
                    for key, shape in self.shapes.items()
                    for n in range(len(shape))
                    if shape[n] == size
                }
                sources = self._sources.setdefault((name, axis), {None, *alike})
                sizes = {source: size if source is None else own[source[0]][source[1]] for source in sources}
                if len(set(sizes.values())) > 1:
                    reference = reference or unpadded()
                    sources &= {source for source in sources if sizes[source] == reference[name].shape[axis]}
                trimmed[name] = trimmed[name].narrow(axis, 0, sizes.get(next(iter(sources), None), size))
        return trimmed
