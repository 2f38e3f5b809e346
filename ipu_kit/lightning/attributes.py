"""The plain attributes that a LightningModule's step reads or writes, which a compiled graph knows nothing of."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Tuple
from unittest.mock import patch

import torch
import torchmetrics
from lightning.pytorch import LightningModule

from ipu_kit.errors import ConfigError, ModelError

_SETTINGS = (bool, int, float, str, type(None))
_BOOKKEEPING = vars(LightningModule()).keys() - {"training"}
Path = Tuple[Any, ...]  # an attribute's name, and the keys and indices that lead into it


class Settings:
    """The numbers and strings that a step read, from any submodule or from `hparams`. They are compiled in."""

    def __init__(self, module: Any, method: str) -> None:
        self._module, self._method = module, method
        self._tables: dict[str, tuple[dict[str, Any], str]] = {}  # where each is kept, by its name
        self._values: dict[str, Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        hparams = self._module.hparams
        prefixes = {
            id(each): f"self.{path}".rstrip(".")
            for path, each in self._module.named_modules()
            if not isinstance(each, torchmetrics.Metric)
        }

        def attribute(module: torch.nn.Module, name: str) -> Any:
            value = object.__getattribute__(module, name)
            if isinstance(value, _SETTINGS) and id(module) in prefixes and name not in _BOOKKEEPING:
                self._tables[f"{prefixes[id(module)]}.{name}"] = (vars(module), name)
            return value

        def item(table: dict[str, Any], name: str) -> Any:
            value = dict.__getitem__(table, name)
            if table is hparams and isinstance(value, _SETTINGS):
                self._tables[f"self.hparams.{name}"] = (table, name)
            return value

        before = dict(vars(self._module))
        with patch.object(torch.nn.Module, "__getattribute__", attribute), patch(
            "lightning.fabric.utilities.data.AttributeDict.__getitem__", item
        ):
            yield
        for name, old in before.items():
            was_read = isinstance(old, (int, float)) and f"self.{name}" in self._tables
            if was_read and not isinstance(old, bool) and vars(self._module).get(name) is not old:
                raise ModelError(
                    f"{self._method} updates self.{name}, which the device would lose. Append to a list of the "
                    "module instead, or use a torchmetrics metric such as SumMetric."
                )

    def check(self) -> None:
        """The first call follows the build, which has undone its own changes by then."""
        for label, (table, name) in self._tables.items():
            first = self._values.setdefault(label, table.get(name))
            if table.get(name) is not first and table.get(name) != first:
                raise ConfigError(
                    f"{self._method} was compiled with {label} = {first!r}, which has since changed. Compute it "
                    "from self.current_epoch or self.global_step inside the step, or pass it in the batch."
                )


@contextmanager
def noting_results(module: torch.nn.Module, note: Callable[..., Any]) -> Iterator[None]:
    """Take back what a step appends to the module's lists, and `note` it and the tensors it assigns as calls."""
    before, lengths = dict(vars(module)), {id(kept): len(kept) for _, kept in _lists(vars(module))}
    yield
    for name, value in list(vars(module).items()):
        if isinstance(value, torch.Tensor) and value is not before.get(name):
            note(partial(setattr, module, name), value)
    for path, kept in list(_lists(vars(module))):
        if id(kept) in lengths or len(path) > 1:
            for item in kept[lengths.get(id(kept), 0) :]:
                note(_Appending(module, path), item)
            del kept[lengths.get(id(kept), 0) :]


def _lists(holder: Any, path: Path = ()) -> Iterator[tuple[Path, list[Any]]]:
    """The attributes that are lists, and the lists in those and in dicts, as one for each loader would be."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, list):
            yield (*path, key), value
        if len(path) < 2 and isinstance(value, (dict, list)):
            yield from _lists(value, (*path, key))


@dataclass(frozen=True)
class _Appending:
    """By its path, since hooks often replace the list instead of clearing it."""

    module: Any
    path: Path

    def __call__(self, item: Any) -> None:
        holder: Any = vars(self.module)
        for key in self.path[:-1]:
            holder = holder[key]
        last = self.path[-1]
        (holder.setdefault(last, []) if isinstance(holder, dict) else holder[last]).append(item)
