"""Calls a transformers model for one sequence, as its `generate` would: in the ordinary way, or as one step."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.generation.token_model import KEYS_OR_VALUES, LOGITS, POSITION, SOURCE, TOKEN

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_IS_LEGACY = transformers.__version__.startswith("4.")

_caches = importlib.import_module(f"ipu_kit.generation.{'hf_legacy_cache' if _IS_LEGACY else 'hf_cache'}")


class Caller:
    """`probe` comes first, since it finds out what the model's cache is like."""

    def __init__(self, model: Any, length: int, sources: dict[str, Tensor]) -> None:
        self._model, self._length, self._sources = model, length, sources
        base = model.get_base_model() if hasattr(model, "peft_config") else model
        self._accepted = set(inspect.signature(base.forward).parameters)
        self._prefix = "decoder_" if sources else ""
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), "")
        self._pattern: Any = None
        if not self._cache_name:
            raise ModelError(f"{type(base).__name__} takes no cache, which a generator needs.")
        if sources and _IS_LEGACY:
            raise ModelError(_caches.NEEDS_NEWER)
        is_composite = sources and hasattr(base.config, "decoder") and hasattr(base, "decoder")
        if is_composite and "position_ids" in inspect.signature(base.decoder.forward).parameters:
            self._accepted.add("decoder_position_ids")  # It is handed on with the other keywords.

    def _call(
        self, tokens: Tensor, sources: Mapping[str, Tensor], optional: Mapping[str, Tensor], **more: Any
    ) -> Any:
        named = {
            name if name == "cache_position" else self._prefix + name: value
            for name, value in optional.items()
        }
        more.update({name: value for name, value in named.items() if name in self._accepted})
        if sources:
            more["encoder_outputs"] = self._model.get_encoder()(**sources, return_dict=True)
            more.update({name: sources[name] for name in sources.keys() & {"attention_mask"}})
        return self._model(**{f"{self._prefix}input_ids": tokens}, **more, use_cache=True, return_dict=True)

    def _read(self, *positions: int) -> tuple[Tensor, Any]:
        """The last logits and the cache after an ordinary call, with the tokens 3, 4 and so on."""
        tokens = torch.arange(len(positions))[None] + 3
        optional = {"position_ids": torch.tensor([positions]), "attention_mask": torch.ones_like(tokens)}
        result = self._call(tokens, self._sources, optional)
        return result.logits[:, -1], next((result[name] for name in _CACHE_NAMES if name in result), None)

    def probe(self, run: Callable[[Callable[[], Any]], Any]) -> tuple[dict[str, Tensor], Tensor]:
        """The inputs of a step at position 1, and the logits that it should give. `run` makes each call."""
        logits, self._pattern = run(lambda: self._read(0, 1))
        held = {name: tensor.detach() for name, tensor in _caches.contents(self._pattern).items()}
        recurrent = [name for name in held if not name.startswith(KEYS_OR_VALUES)]
        before = _caches.contents(run(lambda: self._read(0))[1]) if recurrent else {}
        inputs = {TOKEN: torch.tensor([[4]]), POSITION: torch.tensor(1)}
        for name, tensor in held.items():
            inputs[name] = before[name].detach() if name in recurrent else self._at_full_length(name, tensor)
        return {**inputs, **{SOURCE + name: tensor for name, tensor in self._sources.items()}}, logits

    def _at_full_length(self, name: str, held: Tensor) -> Tensor:
        """Noise stands in the later positions, which must not matter."""
        if held.dim() < 3 or (held.shape[0], held.shape[-2]) != (1, 2):
            raise ModelError(f"For 2 tokens of one row, the cache's {name} has the shape {list(held.shape)}.")
        return torch.cat([held, noise(*held.shape[:-2], self._length - 2, held.shape[-1]).to(held.dtype)], -2)

    def step(self, **inputs: Tensor) -> dict[str, Tensor]:
        """The function that a `TokenModel` is the graph of."""
        given = _caches.GivenCache(self._pattern, inputs, inputs[POSITION])
        sources, cache = (
            {name: inputs[SOURCE + name] for name in self._sources},
            {self._cache_name: given.cache},
        )
        with given.installed():
            result = self._call(inputs[TOKEN], sources, given.arguments(self._length), **cache)
        return {**given.additions(), LOGITS: result.logits[:, -1]}

    def check(self, inputs: Mapping[str, Tensor], expected: Tensor) -> None:
        """Refuses a model whose steps would be quietly wrong. It takes what `probe` gave."""
        if not _are_close(eagerly(lambda: self.step(**inputs))[LOGITS], expected):
            raise ModelError(
                "The model gives other logits with a cache of fixed length than with one that grows, and shapes are "
                "fixed on an IPU. If it attends within a window, keep max_length within that."
            )
        if self._sources:
            return
        far, near = (
            _caches.contents(eagerly(partial(self._read, 1, last))[1]) for last in (self._length - 1, 1)
        )
        entries = [name for name in near if name.startswith(KEYS_OR_VALUES)]
        if not all(_are_close(far[name][..., 0, :], near[name][..., 0, :]) for name in entries):
            raise ConfigError(
                f"The model encodes a position in another way once the text is {self._length} tokens long, as dynamic "
                "and long RoPE do. Keep max_length within its original context."
            )


def _are_close(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    return not (found - expected).float().norm() > tolerance * expected.float().norm()


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def eagerly(call: Callable[[], Any]) -> Any:
    try:
        with torch.no_grad():
            return call()
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"The model fails on a short example with {type(error).__name__}: {reason}. For an encoder-decoder, "
            "check max_source_length or source_example."
        ) from error
