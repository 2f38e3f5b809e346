"""Opens the splits that a job's `data` section names: files, folders and whatever a factory returns."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ipu_kit.capture.bundle import warn_if_changed
from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.job.data.array_files import read_arrays
from ipu_kit.job.data.images import ImageFolder
from ipu_kit.job.data.splits import ArraySplit, Batch, DatasetSplit, Split, seed_generators
from ipu_kit.job.data.streams import StreamSplit
from ipu_kit.job.data.tables import FactoryTable, Table, open_table
from ipu_kit.job.schema import Data
from ipu_kit.job.user_code import call_factory, find_function

if TYPE_CHECKING:
    from ipu_kit.job.data.encoding import Encoder

SPLITS = ("train", "eval")
_HELD_OUT = ("eval", "validation", "valid", "val", "dev", "test")
_log = logging.getLogger(__name__)


class Sources:
    """Reads each split on first use, so that inference never opens the training file.

    With `by_steps`, training has a length of its own, and its rows need never end.
    """

    encoder: Encoder  # for tables and images; it is set once there is a model

    def __init__(self, section: Data, seed: int, *, by_steps: bool = False) -> None:
        self._section, self._seed, self._by_steps = section, seed, by_steps
        self._splits: dict[str, Split | None] = {}
        self._raw: dict[str, Table | ImageFolder | None] = {}

    def get(self, name: str) -> Split | None:
        if name not in self._splits:
            source, raw = getattr(self._section, name), self.raw(name)
            if raw is not None:
                self._splits[name] = self.encoder.split(raw, training=name == "train")
            elif source and source.file:
                self._splits[name] = self._wrap(name, read_arrays(f"data.{name}", Path(source.file)))
                warn_if_changed(Path(source.file))
            else:
                content = self._content(name)
                self._splits[name] = None if content is None else self._wrap(name, content)
        return self._splits[name]

    def from_file(self, key: str, path: Path) -> Split:
        raw = self._open(key, path)
        return self.encoder.split(raw, training=False) if raw else ArraySplit(key, read_arrays(key, path))

    def raw(self, name: str) -> Table | ImageFolder | None:
        """The split, if it is of a kind that becomes arrays only once the model is known."""
        if name not in self._raw:
            source, key = getattr(self._section, name), f"data.{name}"
            if source and source.file:
                self._raw[name] = self._open(key, Path(source.file))
            elif self._section.names_columns and (content := self._content(name)) is not None:
                self._raw[name] = FactoryTable(key, content, lambda: self._content(name, anew=True))
            else:
                self._raw[name] = None
        return self._raw[name]

    def _open(self, key: str, path: Path) -> Table | ImageFolder | None:
        section = self._section
        if not path.is_dir():
            wanted = [*section.inputs, *filter(None, [section.label])]
            return open_table(key, path, wanted, section.encoding)
        try:
            return ImageFolder(key, path)
        except OSError as error:
            raise ConfigError(f"{key}: cannot read {path}: {error.strerror or error}.") from None

    def _content(self, name: str, anew: bool = False) -> Any:
        source = getattr(self._section, name)
        if source is not None:
            return self._call(f"data.{name}", source.factory, source.args)
        return (self._make_whole_set() if anew else self._whole_set).get(name)

    @cached_property
    def _whole_set(self) -> Mapping[str, Any]:
        return self._make_whole_set()

    def _make_whole_set(self) -> Mapping[str, Any]:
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

    @cached_property
    def _collate(self) -> Callable[..., Any] | None:
        section = self._section.collate_fn
        if section is None:
            return None
        if section.factory is None:
            return find_function("data.collate_fn", section.function or "")
        collate = call_factory("data.collate_fn", section.factory, section.args)
        if not callable(collate):
            raise ModelError(f"data.collate_fn.factory returned {type(collate).__name__}. Return a function.")
        return collate

    def _wrap(self, name: str, content: Any) -> Split:
        key, section = f"data.{name}", self._section
        if isinstance(content, torch.utils.data.DataLoader):
            raise ModelError(f"{key} is a DataLoader. Return its dataset: the job makes the batches itself.")
        if name == "train" and section.pack:
            raise ConfigError(f"data.pack joins the texts of a table, and {key} is none. Set data.text.")
        if isinstance(content, Mapping) or _is_array(content) or _is_columns(content, section):
            for option in ("workers", "collate_fn"):
                if getattr(section, option) and name == "train":
                    _log.warning(
                        "data.%s has no effect on %s, which holds arrays and not a Dataset", option, key
                    )
            return ArraySplit(key, content)
        is_stream = isinstance(content, torch.utils.data.IterableDataset)
        if not is_stream and hasattr(content, "__len__") and hasattr(content, "__getitem__"):
            return DatasetSplit(key, content, self._seed, section.workers, self._collate)
        if not isinstance(content, Iterable):
            raise ModelError(f"{key} is a {type(content).__name__}. Return arrays, a Dataset or an iterable.")
        if section.workers and name == "train":
            _log.warning("data.workers has no effect on %s, which can only be read in order", key)
        endless = self._by_steps and name == "train"
        return StreamSplit(
            key, lambda: self._content(name, anew=True), self._seed, self._collate, endless=endless
        )


def _is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, torch.Tensor))


def _is_columns(value: Any, section: Data | None = None) -> bool:
    """A list of arrays is a list of samples if there is a function to collate them."""
    is_samples = isinstance(value, list) and section is not None and section.collate_fn is not None
    return isinstance(value, (tuple, list)) and any(map(_is_array, value)) and not is_samples


def _by_split(content: Any) -> Mapping[str, Any]:
    """A factory returns one split, a pair of splits, a mapping with the keys train and eval, or a DatasetDict."""
    if (
        isinstance(content, Mapping)
        and content
        and all(hasattr(part, "column_names") for part in content.values())
    ):
        held_out = next((name for name in _HELD_OUT if name in content), None)
        if held_out is None and "train" not in content:
            raise ModelError(
                f"data.factory returned the splits {', '.join(content)}. Name them train and eval."
            )
        if held_out not in (None, "eval"):
            _log.info("data.eval is the split %r", held_out)
        return {"train": content.get("train"), "eval": content.get(held_out)}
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
