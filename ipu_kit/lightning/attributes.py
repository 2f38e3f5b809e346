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
    """What a step read and is compiled in: numbers and strings of any submodule or of `hparams`, and own tensors."""

    def __init__(self, module: Any, method: str) -> None:
        self._module, self._method = module, method
        self._read: dict[str, Callable[[], Any]] = {}  # by the user's name for each
        self._values: dict[str, Any] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        own, hparams = self._module, self._module.hparams
        assigned: set[str] = set()
        stock_getattr, stock_setattr = torch.nn.Module.__getattr__, torch.nn.Module.__setattr__
        prefixes = {
            id(each): f"self.{path}".rstrip(".")
            for path, each in own.named_modules()
            if not isinstance(each, torchmetrics.Metric)
        }

        def attribute(module: torch.nn.Module, name: str) -> Any:
            value = object.__getattribute__(module, name)
            is_setting = isinstance(value, _SETTINGS) or (module is own and isinstance(value, torch.Tensor))
            if is_setting and id(module) in prefixes and name not in _BOOKKEEPING:
                is_computed = isinstance(getattr(type(module), name, None), property)
                if not is_computed and name not in assigned_to(module):
                    self._read[f"{prefixes[id(module)]}.{name}"] = partial(getattr, module, name, None)
            return value

        def buffer(module: torch.nn.Module, name: str) -> Any:
            if module is own and name in own._buffers and name not in assigned:
                self._read[f"self.{name}"] = partial(getattr, module, name, None)
            return stock_getattr(module, name)

        def assign(module: torch.nn.Module, name: str, value: Any) -> None:
            assigned_to(module).add(name)
            stock_setattr(module, name, value)

        def assigned_to(module: torch.nn.Module) -> set[str]:
            return assigned if module is own else set()

        def item(table: dict[str, Any], name: str) -> Any:
            value = dict.__getitem__(table, name)
            if table is hparams and isinstance(value, _SETTINGS):
                self._read[f"self.hparams.{name}"] = partial(table.get, name)
            return value

        before = {**vars(own), **own._buffers}
        versions = {
            name: x._version for name, x in own._buffers.items() if x is not None and not x.is_inference()
        }
        with patch.multiple(
            torch.nn.Module, __getattribute__=attribute, __getattr__=buffer, __setattr__=assign
        ), patch("lightning.fabric.utilities.data.AttributeDict.__getitem__", item):
            yield
        assigned.update(name for name, version in versions.items() if before[name]._version != version)
        self._sort_out(assigned, before)

    def _sort_out(self, written: set[str], before: dict[str, Any]) -> None:
        """A training session keeps the buffers that it writes. An inference session reads them anew at each turn."""
        buffers, trains = self._module._buffers, self._method == "training_step"
        for name in [name for name in before if f"self.{name}" in self._read]:
            is_total = isinstance(before[name], (int, float, torch.Tensor)) and not isinstance(
                before[name], bool
            )
            if name in written and is_total and not (trains and name in buffers):
                raise ModelError(
                    f"{self._method} updates self.{name}, which the device would lose. Append to a list of the "
                    "module instead, or use a torchmetrics metric such as SumMetric."
                )
            is_loaded = not trains and name in buffers.keys() - self._module._non_persistent_buffers_set
            if name in written or is_loaded:
                del self._read[f"self.{name}"]

    def check(self) -> None:
        """The first call follows the build, which has undone its own changes by then."""
        for label, read in self._read.items():
            value = read()
            if isinstance(value, torch.Tensor):
                value = value.detach().double().numpy().tobytes()
            first = self._values.setdefault(label, value)
            if value is not first and value != first:
                shown = label if isinstance(first, bytes) else f"{label} = {first!r}"
                raise ConfigError(
                    f"{self._method} was compiled with {shown}, which has since changed. Compute it "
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
