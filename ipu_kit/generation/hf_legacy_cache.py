"""`hf_cache` for the decoders of transformers 4, which the SDK's Python runs. Their cache is a tuple of pairs.

The model takes the token for the last of a full cache, and the attention mask hides the positions after its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ipu_kit.capture.tensors import patched
from ipu_kit.errors import ModelError
from ipu_kit.generation.token_model import NEW, key_and_value_names

NEEDS_NEWER = (
    "A generator for this model needs transformers 5. Export a bundle with that, and build from it here."
)


def contents(cache: Any) -> dict[str, Tensor]:
    pairs = cache.to_legacy_cache() if hasattr(cache, "to_legacy_cache") else cache
    if not isinstance(pairs, (tuple, list)) or not all(
        isinstance(pair, tuple) and len(pair) == 2 for pair in pairs
    ):
        raise ModelError(NEEDS_NEWER)
    return {
        name: tensor
        for index, pair in enumerate(pairs)
        for name, tensor in zip(key_and_value_names(index), pair)
    }


class GivenCache:
    def __init__(self, pattern: Any, tensors: Mapping[str, Tensor], position: Tensor) -> None:
        self._tensors, self._position = tensors, position
        self._pasts = {name: tensors[name][..., :-1, :] for name in contents(pattern)}
        self._added: dict[str, Tensor] = {}
        pasts = list(self._pasts.values())
        self.cache = tuple(zip(pasts[::2], pasts[1::2]))
        if hasattr(pattern, "from_legacy_cache"):
            self.cache = pattern.from_legacy_cache(self.cache)

    def arguments(self, length: int) -> dict[str, Tensor]:
        mask = (torch.arange(length) <= self._position).long()
        return {"attention_mask": mask[None], "position_ids": self._position.reshape(1, 1)}

    def installed(self) -> AbstractContextManager[Any]:
        stock: Callable[..., Tensor] = torch.cat

        def cat(parts: Any, *arguments: Any, **options: Any) -> Tensor:
            name = next((name for name, past in self._pasts.items() if past is parts[0]), None)
            if name is None:
                return stock(parts, *arguments, **options)
            self._added[NEW + name] = parts[1]
            return self._tensors[name]

        return patched(torch, cat=cat)

    def additions(self) -> dict[str, Tensor]:
        if len(self._added) != len(self._pasts):
            raise ModelError(NEEDS_NEWER)
        return self._added
