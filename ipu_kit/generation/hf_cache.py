"""A transformers cache made of a graph's inputs, which notes what the model adds to it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ipu_kit.capture.tensors import patched
from ipu_kit.errors import ModelError
from ipu_kit.generation.token_model import KEYS_OR_VALUES, NEW, RECURRENT, key_and_value_names

_RECURRENT_TABLES = ("conv_states", "recurrent_states")


class _GivenLayer(cache_utils.DynamicLayer):
    """Like a static layer, it has its full length from the start. A sliding window is left to the mask."""

    is_compileable = True

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self._position = position
        self.added: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.added += [keys, values]
        return self.keys, self.values

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.keys.shape[-2], 0

    def get_seq_length(self) -> Tensor:
        return self._position

    def get_max_length(self) -> int:
        return self.keys.shape[-2]


def contents(cache: Any) -> dict[str, Tensor]:
    """The tensors of a cache that the model made itself, under the names of their ports."""
    found: dict[str, Tensor] = {}
    for index, layer in enumerate(_own(cache).layers):
        if getattr(layer, "keys", None) is not None and layer.keys.numel():
            found.update(zip(key_and_value_names(index), (layer.keys, layer.values)))
        found.update({name: table[key] for name, table, key in _recurrent(index, layer)})
    if not found:
        raise ModelError(
            "The model keeps nothing in its cache, so it would read its whole text for each token."
        )
    return found


class GivenCache:
    """`cache` is laid out like `pattern`, and holds `tensors`."""

    def __init__(self, pattern: Any, tensors: Mapping[str, Tensor], position: Tensor) -> None:
        self._position, self._has_keys = position, any(name.startswith(KEYS_OR_VALUES) for name in tensors)
        self._own = copy.copy(_own(pattern))
        self._own.layers = [
            _layer_like(layer, index, tensors, position) for index, layer in enumerate(self._own.layers)
        ]
        self._own.layer_class_to_replicate = None
        self.cache = self._own
        if isinstance(pattern, cache_utils.EncoderDecoderCache):
            self.cache = cache_utils.EncoderDecoderCache(self._own, cache_utils.DynamicCache())

    def arguments(self, length: int) -> dict[str, Tensor]:
        """What else the model is given, if it takes it."""
        places = {"position_ids": self._position.reshape(1, 1), "cache_position": self._position.reshape(1)}
        return (
            {**places, "attention_mask": torch.ones(1, length, dtype=torch.long)}
            if self._has_keys
            else places
        )

    def installed(self) -> AbstractContextManager[Any]:
        return patched(torch, arange=partial(_arange, torch.arange))

    def additions(self) -> dict[str, Tensor]:
        """Under the names of their ports, once the model has run."""
        found: dict[str, Tensor] = {}
        for index, layer in enumerate(self._own.layers):
            if isinstance(layer, _GivenLayer):
                if len(layer.added) != 2:
                    raise ModelError(f"Layer {index} does not add one key and one value for each token.")
                found.update(zip(key_and_value_names(index), layer.added))
            found.update({name: table[key] for name, table, key in _recurrent(index, layer)})
        return {NEW + name: tensor for name, tensor in found.items()}


def _own(cache: Any) -> Any:
    cache = getattr(cache, "self_attention_cache", cache)
    if not isinstance(cache, cache_utils.Cache) or not hasattr(cache, "layers"):
        raise ModelError(
            f"The model keeps its past in a {type(cache).__name__}, and a generator needs transformers' own Cache."
        )
    return cache


def _recurrent(index: int, layer: Any) -> Iterator[tuple[str, dict[int, Tensor], int]]:
    for kind in _RECURRENT_TABLES:
        table = getattr(layer, kind, None) or {}
        yield from (
            (f"{RECURRENT}{index}_{kind}_{key}", table, key) for key in table if table[key] is not None
        )


def _layer_like(layer: Any, index: int, tensors: Mapping[str, Tensor], position: Tensor) -> Any:
    has_keys, given = key_and_value_names(index)[0] in tensors, copy.copy(layer)
    if any(_recurrent(index, layer)):
        vars(given).update(
            {key: dict(table) for key, table in vars(layer).items() if isinstance(table, dict)}
        )
        for name, table, key in _recurrent(index, given):
            table[key] = tensors[name].clone()
        given.cumulative_length_linear = position.clone()
        if has_keys:
            given.__class__ = type("HybridLayer", (_GivenLayer, cache_utils.LinearAttentionLayer), {})
            keys, values = (tensors[name] for name in key_and_value_names(index))
            vars(given).update(keys=keys, values=values, _position=position, added=[])
        return given
    if not has_keys:
        return given
    keys, values = (tensors[name] for name in key_and_value_names(index))
    return _GivenLayer(keys, values, position)


def _arange(stock: Callable[..., Tensor], *bounds: Any, **options: Any) -> Tensor:
    """`arange(position, position + 1)` has a fixed size, although its bounds are not."""
    if len(bounds) != 2 or not all(
        isinstance(bound, Tensor) and not bound.is_floating_point() for bound in bounds
    ):
        return stock(*bounds, **options)
    steps = stock(int(bounds[1] - bounds[0]), **options)
    return steps + bounds[0].to(steps.dtype)
