"""Implicit copies to the host: after a step, the first use of one of the model's tensors fetches them all.

The tensors have a watching class only while they are out of date, so a training loop pays for it once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ipu_kit.capture.trace.call import name_of, words

_METADATA = words(
    "__hash__ __len__ _version device dim dtype element_size grad is_floating_point is_inference is_leaf layout "
    "ndim nelement numel requires_grad shape size"
)


class HostWeights:
    def __init__(self, model: nn.Module, fetch: Callable[[], None]) -> None:
        self._model, self._fetch = model, fetch
        self._classes: dict[type, type] = {}  # each class of tensor, and its watching subclass
        self._watched: list[tuple[torch.Tensor, type]] = []
        self.is_stale = False

    def mark_stale(self) -> None:
        if not self.is_stale:
            self.is_stale = True
            self._watched = [
                (each, type(each)) for each in (*self._model.parameters(), *self._model.buffers())
            ]
            for tensor, kind in self._watched:
                tensor.__class__ = self._classes.get(kind) or self._classes.setdefault(
                    kind, self._watching(kind)
                )

    def mark_fresh(self) -> None:
        for tensor, kind in self._watched:
            tensor.__class__ = kind
        self.is_stale, self._watched = False, []

    def _watching(self, kind: type) -> type:
        def on_use(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if self.is_stale and name_of(func) not in _METADATA:
                self._fetch()
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

        def deep_copy(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
            self._fetch()
            return tensor.__deepcopy__(memo)

        def reduce(tensor: torch.Tensor, protocol: int) -> Any:
            self._fetch()
            return tensor.__reduce_ex__(protocol)

        members = {
            "__torch_function__": classmethod(on_use),
            "__deepcopy__": deep_copy,
            "__reduce_ex__": reduce,
        }
        return type(kind.__name__, (kind,), members)


def fetch_stale(model: nn.Module) -> None:
    """Whichever executors train its tensors."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach()


def trainer_of(model: nn.Module) -> Any:
    """The executor that the model is wrapped by, if any."""
    return getattr(type(model), "_poptorch_trainer", None)


def own_class(model: nn.Module) -> type:
    return type(model).__bases__[0] if trainer_of(model) is not None else type(model)


def wrap(model: nn.Module, executor: Any) -> None:
    """Give the model `destroy` and `copyWeightsToHostIfNeeded`. Copies and pickles of it have its own class."""
    kind = type(model)
    members = {
        "__module__": kind.__module__,
        "_poptorch_trainer": executor,
        "destroy": lambda _: executor.destroy(),
        "copyWeightsToHostIfNeeded": lambda _: executor.copyWeightsToHostIfNeeded(),
        "__reduce_ex__": lambda self, protocol: (object.__new__, (kind,), *kind.__reduce_ex__(self, 2)[2:]),
    }
    model.__class__ = type(kind.__name__, (kind,), members)
