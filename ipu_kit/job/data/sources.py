"""Reads the splits that a job's `data` section names."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ipu_kit.capture.bundle import warn_if_changed
from ipu_kit.errors import ModelError
from ipu_kit.job.data.array_files import read_arrays
from ipu_kit.job.data.splits import ArraySplit, Batch, DatasetSplit, Split, seed_generators
from ipu_kit.job.schema import Data
from ipu_kit.job.user_code import call_factory

SPLITS = ("train", "eval")
_log = logging.getLogger(__name__)


class Sources:
    """Reads each split on first use, so that inference never opens the training file."""

    def __init__(self, section: Data, seed: int) -> None:
        self._section = section
        self._seed = seed
        self._splits: dict[str, Split | None] = {}

    def get(self, name: str) -> Split | None:
        if name not in self._splits:
            content = self._content(name)
            self._splits[name] = None if content is None else self._wrap(f"data.{name}", content)
        return self._splits[name]

    def _content(self, name: str) -> Any:
        source = getattr(self._section, name)
        if source is None:
            return self._whole_set.get(name)
        if source.file is not None:
            arrays = read_arrays(f"data.{name}", Path(source.file))
            warn_if_changed(Path(source.file))
            return arrays
        return self._call(f"data.{name}", source.factory, source.args)

    @cached_property
    def _whole_set(self) -> Mapping[str, Any]:
        if self._section.builtin is not None:
            return _digits()
        if self._section.factory is None:
            return {}
        return _by_split(self._call("data", self._section.factory, self._section.args))

    def _call(self, key: str, reference: str, args: Mapping[str, Any]) -> Any:
        seed_generators(self._seed)  # Random data or a random split must be the same after a resume.
        content = call_factory(key, reference, args)
        if content is None:
            raise ModelError(f"{key}.factory returned None. Return arrays or a torch Dataset.")
        return content

    def _wrap(self, key: str, content: Any) -> Split:
        if isinstance(content, torch.utils.data.DataLoader):
            raise ModelError(f"{key} is a DataLoader. Return its dataset: the job makes the batches itself.")
        if isinstance(content, Mapping) or _is_array(content) or _is_columns(content):
            if self._section.workers and key == "data.train":
                _log.warning("data.workers has no effect on %s, which holds arrays and not a Dataset", key)
            return ArraySplit(key, content)
        is_stream = isinstance(content, torch.utils.data.IterableDataset)
        if is_stream or not (hasattr(content, "__len__") and hasattr(content, "__getitem__")):
            raise ModelError(
                f"{key} is a {type(content).__name__}, whose rows cannot be taken by number, as shuffling and "
                "resuming need. Return arrays, or a Dataset with __len__ and __getitem__."
            )
        return DatasetSplit(key, content, self._seed, self._section.workers)


def _is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, torch.Tensor))


def _is_columns(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and any(map(_is_array, value))


def _by_split(content: Any) -> Mapping[str, Any]:
    """A factory returns one split, a pair of splits, or a mapping with the keys train and eval."""
    if isinstance(content, Mapping) and any(name in content for name in SPLITS):
        unknown = [name for name in content if name not in SPLITS]
        if unknown:
            raise ModelError(f"data.factory returned the split {unknown[0]!r}. Name them train and eval.")
        return content
    if isinstance(content, (tuple, list)) and len(content) == 2 and not _is_columns(content):
        return dict(zip(SPLITS, content))
    return {"train": content}


def _digits() -> dict[str, Batch]:
    """UCI's handwritten digits; `data/README.md` gives the credit."""
    table = np.loadtxt(Path(__file__).parent / "digits.csv.gz", delimiter=",", dtype=np.int64)
    images = (table[:, :-1].astype(np.float32) / 16).reshape(-1, 1, 8, 8)
    held_out = np.arange(len(table)) % 5 == 0
    return {
        name: {"images": images[chosen], "labels": table[chosen, -1]}
        for name, chosen in zip(SPLITS, (~held_out, held_out))
    }
