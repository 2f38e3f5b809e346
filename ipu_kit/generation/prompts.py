"""Reads what `generate` is given, and makes requests of it. All that is wrong is found before the device runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipu_kit.capture.tensors import to_numpy
from ipu_kit.errors import ConfigError, ModelError
from ipu_kit.generation.processors import Processors
from ipu_kit.generation.request import Request
from ipu_kit.generation.search import Beams, Sampling
from ipu_kit.generation.settings import TOKEN_LISTS, Settings
from ipu_kit.generation.text import Tokenizer
from ipu_kit.generation.token_model import TokenModel

_DEFAULT_NEW_TOKENS = 20  # transformers'


@dataclass(frozen=True)
class Prompts:
    ids: Tensor  # what the decoder starts from, padded
    mask: Tensor
    sources: list[dict[str, np.ndarray]]  # for each row of an encoder-decoder
    source_ids: Tensor  # what the `encoder_` processors look at

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: list[int]) -> Prompts:
        sources = [self.sources[row] for row in rows] if self.sources else []
        return Prompts(self.ids[rows], self.mask[rows], sources, self.source_ids[rows])

    def starting_with(self, ids: Tensor) -> Prompts:
        return replace(self, ids=ids, mask=torch.ones_like(ids, dtype=torch.bool))


def input_names(model: TokenModel) -> list[str]:
    """The main input comes first."""
    names = (
        [*model.sources, "decoder_input_ids", "decoder_attention_mask"] if model.sources else ["input_ids"]
    )
    return list(dict.fromkeys([*names, "attention_mask"]))


def read_prompts(model: TokenModel, settings: Settings, inputs: Mapping[str, Any]) -> Prompts:
    facts, main = model.facts, input_names(model)[0]
    if main not in inputs and not model.sources and settings.bos_token_id is not None:
        inputs = {main: [[settings.bos_token_id]]}
    if main not in inputs:
        raise ModelError(f"There is nothing to start from: pass {main}.")
    if main == "input_ids":
        size = facts.source_vocab_size or facts.vocab_size
        ids, mask = _tokens(
            main, inputs[main], inputs.get("attention_mask"), settings, size, is_source=bool(model.sources)
        )
        if not model.sources:
            return Prompts(ids, mask, [], ids)
        sources = _token_sources(ids, mask, model.sources[main].size)
    else:
        sources = _feature_sources(model, inputs)
        ids = torch.zeros(len(sources), 0, dtype=torch.long)
    return Prompts(*_decoder_start(model, settings, inputs, len(sources)), sources, ids)


def _tokens(
    name: str, given: Any, mask: Any, settings: Settings, vocab_size: int, *, is_source: bool = False
) -> tuple[Tensor, Tensor]:
    if isinstance(given, (list, tuple)) and mask is None and all(np.ndim(row) == 1 for row in given):
        lengths = [len(row) for row in given]
        width = max(lengths, default=0)
        # An encoder's positions start at its first token, and a decoder goes on from its last.
        mask = np.arange(width) < np.array(lengths)[:, None]
        mask = mask if is_source else mask[:, ::-1].copy()
        flat = _array(name, [token for row in given for token in row])
        given = np.full(mask.shape, settings.padding, flat.dtype if flat.size else np.int64)
        given[mask] = flat
    array = _array(name, given)
    if array.dtype.kind == "U":
        raise ModelError(f"{name} is text. Tokenize it, or give it to `stream` or `submit`.")
    if array.ndim != 2 or array.dtype.kind not in "iu" or not len(array):
        raise ModelError(
            f"{name} must be rows of token ids, and is {array.dtype} of shape {list(array.shape)}."
        )
    if mask is None:  # As in transformers, padding is recognised only if it differs from the end token.
        is_known = settings.pad_token_id is not None and settings.pad_token_id not in settings.eos_token_id
        mask = (
            array != settings.pad_token_id if is_known and name == "input_ids" else np.ones(array.shape, bool)
        )
    mask = _array("attention_mask", mask) != 0
    if mask.shape != array.shape:
        raise ModelError(
            f"The attention mask has the shape {list(mask.shape)}, and {name} {list(array.shape)}."
        )
    if not mask.any(1).all():
        raise ModelError(f"Row {mask.any(1).argmin()} of {name} has no token, or only padding.")
    outside = array[mask & ((array < 0) | (array >= vocab_size))]
    if outside.size:
        raise ModelError(f"{name} holds {outside[0]}, but the model's tokens are 0 to {vocab_size - 1}.")
    return torch.from_numpy(array.astype(np.int64)), torch.from_numpy(mask)


def _array(name: str, value: Any) -> np.ndarray:
    try:
        return to_numpy(value, name) if isinstance(value, Tensor) else np.asarray(value)
    except ValueError as error:
        raise ModelError(f"{name} is not an array: {error}") from error


def _token_sources(ids: Tensor, mask: Tensor, limit: int) -> list[dict[str, np.ndarray]]:
    lengths = [int(row.nonzero().max()) + 1 for row in mask]
    if max(lengths) > limit:
        raise ModelError(
            f"The source has {max(lengths)} tokens, and the generator holds {limit}. Shorten it, or build with a "
            "larger max_source_length."
        )
    return [
        {"input_ids": (row * kept)[:length].int().numpy(), "attention_mask": kept[:length].int().numpy()}
        for row, kept, length in zip(ids, mask, lengths)
    ]


def _feature_sources(model: TokenModel, inputs: Mapping[str, Any]) -> list[dict[str, np.ndarray]]:
    arrays = {name: _array(name, inputs.get(name)) for name in model.sources}
    count = next(iter(arrays.values())).shape[:1]
    for name, type_ in model.sources.items():
        if (
            arrays[name].shape != (*count, *type_.shape[1:])
            or count == (0,)
            or arrays[name].dtype.kind not in "fiub"
        ):
            raise ModelError(
                f"{name} must be rows of the shape {list(type_.shape[1:])}, and has the shape "
                f"{list(arrays[name].shape)}. Pad it, or build with a source_example of this shape."
            )
        if not np.isfinite(arrays[name]).all():
            raise ModelError(f"{name} holds NaN or infinity.")
    mask = inputs.get("attention_mask")
    if mask is not None and "attention_mask" not in arrays and not model.facts.transcribes:
        raise ConfigError("The generator was built without an attention_mask. Put one in its source_example.")
    return [
        {name: array[row].astype(model.sources[name].dtype) for name, array in arrays.items()}
        for row in range(count[0])
    ]


def _decoder_start(
    model: TokenModel, settings: Settings, inputs: Mapping[str, Any], rows: int
) -> tuple[Tensor, Tensor]:
    start = (
        settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    )
    if start is None:
        raise ConfigError(
            "The model names no token for its decoder to start with. Pass decoder_start_token_id."
        )
    name, first = "decoder_input_ids", torch.full((rows, 1), start)
    ids, mask = _tokens(
        name, inputs.get(name, first), inputs.get("decoder_attention_mask"), settings, model.facts.vocab_size
    )
    if len(ids) != rows:
        raise ModelError(f"{name} has {len(ids)} rows, and the source has {rows}.")
    if (ids[:, 0] != start).all() and not model.facts.transcribes:
        return torch.cat([first, ids], 1), torch.cat([torch.ones_like(mask[:, :1]), mask], 1)
    return ids, mask


def make_requests(
    model: TokenModel, settings: Settings, prompts: Prompts, tokenizer: Tokenizer | None, rows: int
) -> list[Request]:
    """Rows that fit the batch together advance together, and so draw the random numbers that transformers would."""
    _check_settings(model, settings, tokenizer, rows)
    max_length = _max_length(model, settings, prompts)
    copies = settings.num_beams if settings.num_beams > 1 else settings.num_return_sequences
    order = [index for index in range(len(prompts)) for _ in range(copies)]
    size = copies if settings.num_beams > 1 else len(order) if len(order) <= rows else 1
    ends = partial(tokenizer.ends_in, settings.stop_strings) if tokenizer and settings.stop_strings else None
    requests = []
    for start in range(0, len(order), size):
        own = prompts[order[start : start + size]]
        processors = Processors(settings, own.ids, own.mask, own.source_ids, max_length, order[start])
        if settings.seed is not None and start:
            settings = settings.model_copy(update={"seed": (settings.seed + 1) % 2**64})
        search = (Beams if settings.num_beams > 1 else Sampling)(
            settings, own.ids, max_length, processors, ends
        )
        tokens = [row[kept].tolist() for row, kept in zip(own.ids, own.mask)]
        requests.append(Request(search, tokens, own.sources, settings.stop_strings, tokenizer))
    return requests


def _check_settings(model: TokenModel, settings: Settings, tokenizer: Tokenizer | None, rows: int) -> None:
    if settings.num_beams > rows:
        raise ConfigError(
            f"num_beams is {settings.num_beams}, but each beam takes a row and batch_size is {rows}. Build the "
            f"generator with a batch_size of at least {settings.num_beams}."
        )
    if settings.stop_strings and tokenizer is None:
        raise ConfigError("stop_strings needs a tokenizer. Pass `tokenizer` here or to build_generator.")
    for name in TOKEN_LISTS:
        highest = max(_flat(getattr(settings, name)), default=0)
        if highest >= model.facts.vocab_size:
            raise ConfigError(
                f"{name} holds {highest}, but the model's tokens are 0 to {model.facts.vocab_size - 1}."
            )


def _flat(value: Any) -> Sequence[int]:
    if isinstance(value, list):
        return [token for item in value for token in _flat(item)]
    return [value] if isinstance(value, int) else []


def _max_length(model: TokenModel, settings: Settings, prompts: Prompts) -> int:
    """With the padding, as transformers counts. Only a length that the caller did not choose is cut to fit."""
    width, longest, capacity = prompts.ids.shape[1], int(prompts.mask.sum(1).max()), model.facts.max_length
    room, new, total = capacity - longest, settings.max_new_tokens, settings.max_length
    is_default = not settings.is_given("max_new_tokens" if new else "max_length")
    if new is None:
        new = _DEFAULT_NEW_TOKENS if total is None else total if model.facts.transcribes else total - width
    if new < 1:
        raise ConfigError(
            f"max_length is {total}, and the prompt has {width} tokens already. Pass max_new_tokens."
        )
    if room < 1 or (new > room and not is_default):
        raise ConfigError(
            f"A prompt of {longest} tokens and {new} new ones need {longest + new} positions, and the generator has "
            f"{capacity}. Ask for fewer, or build with a larger max_length."
        )
    return width + min(new, room)
