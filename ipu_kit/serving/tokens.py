"""Tokenising and padding: brings texts and shorter sequences to the one length that a session was compiled for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ipu_kit.errors import ConfigError, ModelError, warn
from ipu_kit.generation.text import Tokenizer
from ipu_kit.graph.losses import IGNORED_LABEL
from ipu_kit.serving.batcher import are_alike
from ipu_kit.serving.limits import CHARACTERS_PER_TOKEN, Refusal, check_characters, too_long
from ipu_kit.session.session import Session
from ipu_kit.session.signature import Signature, TensorSpec

MASK, _TYPES = "attention_mask", "token_type_ids"
# Any other output of two axes could be as wide as the sequence by chance.
_SCORES_OF_TOKENS = ("start_logits", "end_logits")


def token_inputs(session: Session, tokenizer: Any, pad_token_id: int | None) -> TokenInputs | None:
    """None if the model takes no tokens, or if nothing says that padding is harmless to it."""
    signature = session.signature
    name = "input_ids" if "input_ids" in signature.inputs else next(iter(signature.inputs))
    spec = signature.inputs[name]
    if not signature.takes_any_rows or len(spec.shape) != 2 or spec.dtype.kind not in "iu":
        if tokenizer is not None:
            raise ConfigError(
                f"There is a tokenizer, but the model's input {name!r} is no batch of token ids."
            )
        return None
    if pad_token_id is None:
        pad_token_id = getattr(tokenizer, "pad_token_id", None)
    tokens = TokenInputs(signature, name, tokenizer and Tokenizer.of(tokenizer), pad_token_id or 0)
    if pad_token_id is not None or (MASK in tokens.fills and _ignores_masked_tokens(session, tokens)):
        return tokens
    if MASK in tokens.fills or tokenizer is not None:
        warn(
            "The model needs its own padding token, which is not known, so nothing is padded. Name its tokenizer."
        )
    return None


def _ignores_masked_tokens(session: Session, tokens: TokenInputs) -> bool:
    """A decoder's classifier does not: it looks for the last token that is not its own padding."""
    signature, kept = session.signature, max(tokens.length // 2, 1)
    inputs, specs = signature.random_inputs(1, 0), signature.outputs_for(signature.required)
    short = {name: array[:, :kept] if name in tokens.fills else array for name, array in inputs.items()}
    first, second = tokens.pad(short), tokens.pad(short)
    second[tokens.ids][:, kept:] = 1
    try:
        results = [session.predict(**arrays) for arrays in (first, second)]
    except ModelError:  # A value guard may refuse random rows.
        return False
    return all(
        are_alike(
            *(each[name][:, :kept] if tokens.is_per_token(name, spec) else each[name] for each in results)
        )
        for name, spec in specs.items()
    )


class TokenInputs:
    def __init__(self, signature: Signature, ids: str, tokenizer: Tokenizer | None, padding: int) -> None:
        self.ids, self.length, self.has_tokenizer = ids, signature.inputs[ids].shape[1], tokenizer is not None
        self._tokenizer = tokenizer
        fills = {ids: padding, MASK: 0, _TYPES: 0, "position_ids": 0, "labels": IGNORED_LABEL}
        self.fills = {
            name: fill
            for name, fill in fills.items()
            if name in signature.inputs and signature.inputs[name].shape == (1, self.length)
        }
        self.implied = [
            name for name in (MASK, _TYPES) if name in self.fills
        ]  # A request may leave them out.
        self._dtypes = {name: signature.inputs[name].dtype for name in self.fills}
        self._padding = padding

    @cached_property
    def _backends(self) -> dict[bool, Any]:
        """One that truncates and one that does not, since threads cannot share one whose settings change."""
        from tokenizers import Tokenizer as Backend

        assert self._tokenizer is not None
        backends = {cuts: Backend.from_str(self._tokenizer.definition) for cuts in (False, True)}
        for backend in backends.values():
            backend.no_padding()
            backend.no_truncation()
        backends[True].enable_truncation(self.length)
        return backends

    def encode(self, *columns: Sequence[str], truncate: bool = False) -> dict[str, np.ndarray]:
        """One column of texts, or two for pairs."""
        if not self.has_tokenizer:
            raise Refusal(400, "The model has no tokenizer. Send token ids, or serve it with data.tokenizer.")
        encodings = []
        for texts in zip(*columns):
            if truncate:
                texts = tuple(text[: CHARACTERS_PER_TOKEN * self.length] for text in texts)
            check_characters(max(map(len, texts)), self.length)
            encodings.append(self._backends[truncate].encode(*texts))
            self._check_length(len(encodings[-1]))
        arrays = self.from_lists([each.ids for each in encodings])
        if _TYPES in arrays:
            arrays[_TYPES] = self._padded([each.type_ids for each in encodings], 0)
        return arrays

    def from_lists(self, rows: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
        for row in rows:
            self._check_length(len(row))
        mask = self._padded([[1] * len(row) for row in rows], 0)
        implied = {MASK: mask, _TYPES: np.zeros_like(mask)}
        return {
            self.ids: self._padded(rows, self._padding),
            **{name: implied[name].astype(self._dtypes[name]) for name in self.implied},
        }

    def _padded(self, rows: Sequence[Sequence[int]], fill: int) -> np.ndarray:
        array = np.full((len(rows), self.length), fill, np.int64)
        for target, row in zip(array, rows):
            target[: len(row)] = row
        return array

    def _check_length(self, count: int) -> None:
        if not count:
            raise Refusal(400, "An input has no tokens.")
        if count > self.length:
            raise too_long(
                f"An input has {count} tokens, and the model was compiled for {self.length}. Shorten it, or ask "
                "for `truncate` with a text."
            )

    def pad(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """On the right, where it moves no token's position. The values must have been checked."""
        ids = arrays[self.ids]
        self._check_length(ids.shape[1])
        implied = {name: np.full(ids.shape, name == MASK, self._dtypes[name]) for name in self.implied}
        padded = {**implied, **arrays}
        for name in self.fills.keys() & padded.keys():
            array = padded[name]
            if array.shape != ids.shape:
                shapes = f"{list(array.shape)}, and {self.ids!r} has {list(ids.shape)}"
                raise Refusal(400, f"The input {name!r} has the shape {shapes}.")
            padded[name] = np.full((len(ids), self.length), self.fills[name], self._dtypes[name])
            padded[name][:, : ids.shape[1]] = array
        return padded

    def is_per_token(self, name: str, spec: TensorSpec) -> bool:
        """Whether axis 1 of this output is the sequence."""
        is_sequence = spec.batch_axis == 0 and spec.shape[:2] == (1, self.length)
        return is_sequence and (len(spec.shape) > 2 or name in _SCORES_OF_TOKENS)
