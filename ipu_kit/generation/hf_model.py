"""Captures a transformers model as a `TokenModel`, through its ordinary forward and whatever its architecture."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ipu_kit.capture.module.objects import preserved
from ipu_kit.capture.tensors import patched
from ipu_kit.capture.torch_module import capture_module
from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.generation import hf_cache
from ipu_kit.generation.position_guards import settle_guards
from ipu_kit.generation.token_model import (
    KEYS_OR_VALUES,
    LOGITS,
    POSITION,
    SOURCE,
    TOKEN,
    Facts,
    TokenModel,
)
from ipu_kit.graph.ir import Graph
from ipu_kit.graph.lowering import lower
from ipu_kit.graph.prune import prune
from ipu_kit.graph.updates import UPDATE, updates

if TYPE_CHECKING:
    from ipu_kit.strategy import IpuStrategy

_DEFAULT_LENGTH = 256
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def capture_token_model(
    strategy: IpuStrategy,
    model: Any,
    max_length: int | None,
    max_source_length: int | None,
    source_example: Mapping[str, Any] | None,
) -> TokenModel:
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    limit = limit if limit and limit > 1 else None
    length = max_length or min(_DEFAULT_LENGTH, limit or _DEFAULT_LENGTH)
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]), preserved(
        map(vars, model.modules())
    ):
        torch.manual_seed(0)
        model.eval()
        caller = _Caller(model, length, _sources(model, max_source_length or length, source_example))
        inputs, expected = caller.probe()
        try:
            graph = _trace(model, caller.step, {**inputs, POSITION: torch.tensor(length - 1)})
        except ModelError as error:
            if limit and length > limit:
                raise ConfigError(f"max_length is {length}, but the model has {limit} positions.") from error
            raise
        if not graph.problems and not expected.is_meta:
            _check_step(caller, inputs, expected, length)
    encoder_table = _encoder_table(model) if "input_ids" in caller.sources else None
    facts = Facts(
        max_length=length,
        vocab_size=expected.shape[-1],
        source_vocab_size=encoder_table,
        generation_config=_generation_config(model),
        transcribes=hasattr(model, "detect_language"),
    )
    return TokenModel(
        settle_guards(lower(_without_updates(graph), custom_ops=strategy.custom_ops), length), facts
    )


def _without_updates(graph: Graph) -> Graph:
    """A buffer that is written before it is read, as some rotary tables are, carries nothing to the next token."""
    written = updates(graph)
    result = prune(replace(graph, nodes=[node for node in graph.nodes if node.op != UPDATE]))
    message = "forward keeps state in a buffer here, which all the rows of a generator would share."
    result.problems += [
        update.problem("capture", message, "Keep it in the model's cache.")
        for name, update in written.items()
        if name in result.weights
    ]
    return result


def _trace(model: Any, forward: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Any:
    """A shallow copy stands in for the model, so that scopes and weights keep their names."""
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model), forward=forward)
    arguments: dict[str, Any] = {
        "loss": None,
        "target": None,
        "training": False,
        "trained": (),
        "batched": False,
    }
    return capture_module(stand_in, {}, inputs, **arguments, value_guards=True)


class _Caller:
    """Calls the model as `generate` would, for one sequence."""

    def __init__(self, model: Any, length: int, sources: dict[str, Tensor]) -> None:
        self._model, self._length, self.sources = model, length, sources
        base = model.get_base_model() if hasattr(model, "peft_config") else model
        self._accepted = inspect.signature(base.forward).parameters
        self._prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), "")
        self._pattern: Any = None
        if not self._cache_name:
            raise ModelError(f"{type(base).__name__} takes no cache, which a generator needs.")

    def _call(self, tokens: Tensor, sources: Mapping[str, Tensor], **arguments: Any) -> Any:
        return self._model(**sources, **{f"{self._prefix}input_ids": tokens}, **arguments, use_cache=True)

    def probe(self) -> tuple[dict[str, Tensor], Tensor]:
        """The inputs of a step at position 1, made from an ordinary call, and the logits of that call."""
        tokens, is_meta = torch.tensor([[3, 4]]), any(weight.is_meta for weight in self._model.parameters())
        results: list[Any] = []

        def run(**_: Tensor) -> Tensor:
            results.append(self._call(tokens, self.sources))
            return results[0].logits

        if is_meta:  # Only a capture can run it.
            _trace(self._model, run, {TOKEN: tokens})
        else:
            _eagerly(run)
        self._pattern = _cache_of(results[0])
        held = {name: tensor.detach() for name, tensor in hf_cache.contents(self._pattern).items()}
        if not is_meta and not all(name.startswith(KEYS_OR_VALUES) for name in held):
            earlier = _eagerly(lambda: self._call(tokens[:, :1], self.sources))
            before = hf_cache.contents(_cache_of(earlier))
            held = {name: held[name] if name.startswith(KEYS_OR_VALUES) else before[name] for name in held}
        inputs = {TOKEN: tokens[:, 1:], POSITION: torch.tensor(1)}
        for name, tensor in held.items():
            inputs[name] = self._at_full_length(name, tensor) if name.startswith(KEYS_OR_VALUES) else tensor
        inputs.update({SOURCE + name: tensor for name, tensor in self.sources.items()})
        logits = results[0].logits[:, -1]
        return inputs, torch.empty(logits.shape, device="meta") if is_meta else logits

    def _at_full_length(self, name: str, held: Tensor) -> Tensor:
        """Noise stands in the later positions, which must not matter."""
        if held.dim() < 3 or (held.shape[0], held.shape[-2]) != (1, 2):
            raise ModelError(f"For 2 tokens of one row, the cache's {name} has the shape {list(held.shape)}.")
        noise = torch.randn(*held.shape[:-2], self._length - 2, held.shape[-1])
        return torch.cat([held, noise.to(held.dtype)], -2)

    @torch.no_grad()
    def first_entries(self, last_position: int) -> Tensor | None:
        """What a token at position 1 adds to the cache, in a call that also has a token at `last_position`."""
        if self._prefix or "position_ids" not in self._accepted:
            return None
        tokens = torch.tensor([[3, 4]])
        places = {
            "position_ids": torch.tensor([[1, last_position]]),
            "attention_mask": torch.ones_like(tokens),
        }
        held = hf_cache.contents(_cache_of(self._call(tokens, {}, **places)))
        entries = [
            tensor[..., 0, :].flatten() for name, tensor in held.items() if name.startswith(KEYS_OR_VALUES)
        ]
        return torch.cat(entries) if entries else None

    def step(self, **inputs: Tensor) -> dict[str, Tensor]:
        position = inputs[POSITION]
        given = hf_cache.GivenCache(self._pattern, inputs, position)
        optional = {
            f"{self._prefix}position_ids": position.reshape(1, 1),
            "cache_position": position.reshape(1),
        }
        if any(name.startswith(KEYS_OR_VALUES) for name in inputs):
            optional[f"{self._prefix}attention_mask"] = torch.ones(1, self._length, dtype=torch.long)
        arguments: dict[Any, Any] = {
            name: value for name, value in optional.items() if name in self._accepted
        }
        sources = {name: inputs[SOURCE + name] for name in self.sources}
        with patched(torch, arange=partial(_arange, torch.arange)):
            result = self._call(inputs[TOKEN], sources, **arguments, **{self._cache_name: given.cache})
        return {**given.additions(), LOGITS: result.logits[:, -1]}


def _arange(stock: Callable[..., Tensor], *bounds: Any, **options: Any) -> Tensor:
    """`arange(position, position + 1)` has a fixed size, although its bounds are not."""
    if len(bounds) != 2 or not all(
        isinstance(bound, Tensor) and not bound.is_floating_point() for bound in bounds
    ):
        return stock(*bounds, **options)
    steps = stock(int(bounds[1] - bounds[0]), **options)
    return steps + bounds[0].to(steps.dtype)


def _cache_of(result: Any) -> Any:
    return next((result[name] for name in _CACHE_NAMES if name in result), None)


def _eagerly(call: Callable[[], Any]) -> Any:
    try:
        with torch.no_grad():
            return call()
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise ModelError(
            f"The model fails on one token with {type(error).__name__}: {error}. For an encoder-decoder, check "
            "max_source_length or source_example."
        ) from error


def _check_step(caller: _Caller, inputs: Mapping[str, Tensor], expected: Tensor, length: int) -> None:
    """Some models take the end of the cache for the present position, and would be quietly wrong."""
    found = _eagerly(lambda: caller.step(**inputs))[LOGITS].float()
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    far, near = (caller.first_entries(position) for position in (length - 1, 1))
    if far is not None and near is not None and (far - near).float().norm() > tolerance * near.float().norm():
        raise ConfigError(
            f"The model encodes a position in another way once the text is {length} tokens long, as dynamic and "
            "long RoPE do. Keep max_length within its original context."
        )
    if (found - expected).norm() > tolerance * expected.float().norm():
        raise ModelError(
            "The model gives other logits with a cache of fixed length than with one that grows, and shapes are "
            "fixed on an IPU. If it attends within a window, keep max_length within that."
        )


def _sources(model: Any, length: int, example: Mapping[str, Any] | None) -> dict[str, Tensor]:
    """One row of the encoder's inputs."""
    if not model.config.is_encoder_decoder:
        if example is not None:
            raise ConfigError("source_example is for an encoder-decoder, and this model is a decoder.")
        return {}
    name, config = model.main_input_name, getattr(model.config, "encoder", model.config)
    if example is not None:
        rows = {key: torch.as_tensor(value)[:1] for key, value in example.items()}
    elif name == "input_ids":
        rows = {name: torch.full((1, length), 3)}
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        rows = {name: torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)}
    elif name == "pixel_values" and hasattr(config, "image_size"):
        size = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        rows = {name: torch.randn(1, getattr(config, "num_channels", 3), *size)}
    else:
        raise ConfigError(f"The shape of {name!r} is not known. Pass source_example={{{name!r}: tensor}}.")
    if "input_ids" in rows:
        rows = {"input_ids": rows["input_ids"], "attention_mask": torch.ones_like(rows["input_ids"])}
    return {key: row.to(model.dtype) if row.is_floating_point() else row for key, row in rows.items()}


def _encoder_table(model: Any) -> int:
    return model.get_encoder().get_input_embeddings().weight.shape[0]


def _generation_config(model: Any) -> dict[str, Any]:
    config = copy.copy(getattr(model, "generation_config", None)) or GenerationConfig.from_model_config(
        model.config
    )
    return json.loads(json.dumps(config.to_diff_dict(), default=str))
