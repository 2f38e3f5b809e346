"""The common logits processors, for a host without transformers. They take the arguments of its classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import torch
from torch import Tensor

Processor = Callable[[Tensor, Tensor], Tensor]


def _without(scores: Tensor, tokens: Sequence[int]) -> Tensor:
    return scores.index_fill(
        1, torch.tensor([token for token in tokens if token < scores.shape[1]]).long(), -torch.inf
    )


def _banning(find: Callable[[list[int]], Sequence[int]]) -> Processor:
    """`find` gives the tokens that may not follow a row's."""
    return lambda ids, scores: torch.cat(
        [_without(row[None], find(tokens)) for tokens, row in zip(ids.tolist(), scores)]
    )


def _forcing(length: int, tokens: Sequence[int]) -> Processor:
    def process(ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[1] != length:
            return scores
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(tokens), 0)

    return process


def _at_least(floor: Callable[[Tensor], Tensor], keep: int) -> Processor:
    """Drops the scores below each row's floor, but not its `keep` best."""

    def process(_: Tensor, scores: Tensor) -> Tensor:
        kept = scores.topk(min(keep, scores.shape[1])).values[:, -1:]
        return scores.masked_fill(scores < torch.minimum(floor(scores), kept), -torch.inf)

    return process


def repetition_penalty(penalty: float) -> Processor:
    def process(ids: Tensor, scores: Tensor) -> Tensor:
        seen = scores.gather(1, ids)
        return scores.scatter(1, ids, torch.where(seen < 0, seen * penalty, seen / penalty))

    return process


def no_repeated_ngram(size: int) -> Processor:
    def completions(tokens: list[int]) -> list[int]:
        start = tokens[len(tokens) - size + 1 :]
        return [tokens[end] for end in range(size - 1, len(tokens)) if tokens[end - size + 1 : end] == start]

    return _banning(completions)


def no_bad_words(words: Sequence[list[int]], ends: Sequence[int]) -> Processor:
    words = [word for word in words if len(word) > 1 or word[0] not in ends]
    return _banning(
        lambda tokens: [word[-1] for word in words if tokens[len(tokens) - len(word) + 1 :] == word[:-1]]
    )


def top_p(mass: float, min_tokens_to_keep: int) -> Processor:
    def floor(scores: Tensor) -> Tensor:
        rising = scores.sort().values
        dropped = (rising.softmax(1).cumsum(1) <= 1 - mass).sum(1, keepdim=True)
        return rising.gather(1, dropped.clamp(max=scores.shape[1] - 1))

    return _at_least(floor, min_tokens_to_keep)


def min_p(share: float, min_tokens_to_keep: int) -> Processor:
    return _at_least(lambda scores: scores.amax(1, True) + torch.tensor(share).log(), min_tokens_to_keep)


BY_CLASS: dict[str, Callable[..., Processor]] = {
    "RepetitionPenaltyLogitsProcessor": repetition_penalty,
    "NoRepeatNGramLogitsProcessor": no_repeated_ngram,
    "NoBadWordsLogitsProcessor": no_bad_words,
    "MinLengthLogitsProcessor": lambda length, ends: (
        lambda ids, scores: _without(scores, ends) if ids.shape[1] < length else scores
    ),
    "ForcedBOSTokenLogitsProcessor": lambda token: _forcing(1, [token]),
    "ForcedEOSTokenLogitsProcessor": lambda length, tokens: _forcing(length - 1, tokens),
    "SuppressTokensLogitsProcessor": lambda tokens: lambda _, scores: _without(scores, tokens),
    "SuppressTokensAtBeginLogitsProcessor": lambda tokens, length: (
        lambda ids, scores: _without(scores, tokens) if ids.shape[1] == length else scores
    ),
    "TemperatureLogitsWarper": lambda temperature: lambda _, scores: scores / temperature,
    "TopKLogitsWarper": lambda count, min_tokens_to_keep: _at_least(
        lambda scores: scores.amax(1, True), max(count, min_tokens_to_keep)
    ),
    "TopPLogitsWarper": top_p,
    "MinPLogitsWarper": min_p,
    "LogitNormalization": lambda: lambda _, scores: scores.log_softmax(1),
}
