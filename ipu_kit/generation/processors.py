"""From settings to logits processors, in transformers' order: its own classes where it is installed."""

from __future__ import annotations

import importlib
import importlib.util
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ipu_kit.errors import ConfigError
from ipu_kit.generation.basic_processors import BY_CLASS, Processor
from ipu_kit.generation.logits import Logits
from ipu_kit.generation.settings import Settings

_BANS = frozenset(
    ["min_length", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"]
)


@lru_cache(maxsize=None)
def _library() -> ModuleType | None:
    installed = importlib.util.find_spec("transformers") is not None
    return importlib.import_module("transformers.generation.logits_process") if installed else None


def _make(setting: str, name: str, *arguments: Any, **named: Any) -> Processor:
    make = getattr(_library(), name, None) or BY_CLASS.get(name)
    if make is None:
        raise ConfigError(
            f"{setting} needs a transformers that has {name}. Install it, or pass {setting}=None."
        )
    try:
        return make(*arguments, **named)
    except (ValueError, TypeError, IndexError) as error:
        raise ConfigError(f"{setting}: {error}") from error


def candidates_needed(settings: Settings) -> int | None:
    """How many of each row's best scores decide the next token, or None if all do."""
    sees_all = settings.logits_processor or settings.prefix_allowed_tokens_fn or settings.output_scores
    if sees_all or (settings.renormalize_logits and settings.num_beams > 1):
        return None
    if settings.do_sample:
        return max(settings.top_k, _ends(settings)) if settings.top_k and settings.top_h is None else None
    return _ends(settings) * settings.num_beams


def _ends(settings: Settings) -> int:
    """A beam needs a way to go on besides every way to end."""
    return 1 if settings.num_beams == 1 else 1 + max(len(settings.eos_token_id), 1)


class Processors:
    """For the rows that start from `prompts`, which are padded where `mask` is false."""

    def __init__(
        self,
        settings: Settings,
        prompts: Tensor,
        mask: Tensor,
        source: Tensor,
        max_length: int,
        first_index: int,
    ) -> None:
        self._settings, self._mask, self._needed = settings, mask, candidates_needed(settings)
        self._rules = _rules(settings, prompts.shape[1], source, max_length, first_index)
        self._warpers = _warpers(settings) if settings.do_sample else []
        if settings.renormalize_logits and self._needed is None:  # Otherwise it changes no choice.
            self._warpers.append(_make("renormalize_logits", "LogitNormalization"))
        self._only_bans = all(setting in _BANS for setting, _ in self._rules)
        self.are_idle = not self._rules and not self._warpers and self._needed == 1

    def scores(self, ids: Tensor, logits: Logits) -> Tensor:
        def process(scores: Tensor) -> Tensor:
            for setting, rule in self._rules:
                scores = rule(self._without_padding(ids) if setting == "repetition_penalty" else ids, scores)
            return scores

        as_log_probs = self._settings.num_beams > 1
        scores = logits.processed(
            process if self._rules else None,
            self._needed,
            as_log_probs=as_log_probs,
            only_bans=self._only_bans,
        )
        if self._needed is None or not self._warpers:
            return self._warped(ids, scores)
        # top_k drops the rest, so the warpers need not sort the vocabulary. Twice as many leave room for ties.
        best = scores.topk(min(2 * self._needed, scores.shape[1]))
        return torch.full_like(scores, -torch.inf).scatter_(1, best.indices, self._warped(ids, best.values))

    def _warped(self, ids: Tensor, scores: Tensor) -> Tensor:
        for warper in self._warpers:
            scores = warper(ids, scores)
        return scores

    def _without_padding(self, ids: Tensor) -> Tensor:
        """A token of the row itself takes its place, and is penalised once all the same."""
        prompts, new = ids.split([self._mask.shape[1], ids.shape[1] - self._mask.shape[1]], 1)
        own = prompts.gather(1, self._mask.long().argmax(1, True).expand(len(ids), 1))
        return torch.cat([torch.where(self._mask, prompts, own), new], 1)


def _rules(
    s: Settings, start: int, source: Tensor, max_length: int, first_index: int
) -> list[tuple[str, Processor]]:
    """Those that greedy search obeys too."""
    allowed, decay = s.prefix_allowed_tokens_fn, s.exponential_decay_length_penalty
    ends = [token for token in s.eos_token_id if token >= 0]
    least = s.min_length if s.min_new_tokens is None else start + s.min_new_tokens
    begin = start + (start == 1 and s.forced_bos_token_id is not None)

    def allowed_in_row(index: int, ids: Tensor) -> Any:
        assert allowed is not None
        return allowed(first_index + index // (1 if s.num_beams > 1 else s.num_return_sequences), ids)

    table: list[tuple[Any, ...]] = [
        ("sequence_bias", s.sequence_bias, "SequenceBiasLogitsProcessor", s.sequence_bias),
        ("encoder_repetition_penalty", s.encoder_repetition_penalty != 1,
         "EncoderRepetitionPenaltyLogitsProcessor", s.encoder_repetition_penalty, source),
        ("repetition_penalty", s.repetition_penalty != 1, "RepetitionPenaltyLogitsProcessor", s.repetition_penalty),
        ("no_repeat_ngram_size", s.no_repeat_ngram_size, "NoRepeatNGramLogitsProcessor", s.no_repeat_ngram_size),
        ("encoder_no_repeat_ngram_size", s.encoder_no_repeat_ngram_size,
         "EncoderNoRepeatNGramLogitsProcessor", s.encoder_no_repeat_ngram_size, source),
        ("bad_words_ids", s.bad_words_ids, "NoBadWordsLogitsProcessor", s.bad_words_ids, ends),
        ("min_length", ends and least > start, "MinLengthLogitsProcessor", least, ends),
        ("prefix_allowed_tokens_fn", allowed, "PrefixConstrainedLogitsProcessor", allowed_in_row, s.num_beams),
        ("forced_bos_token_id", s.forced_bos_token_id is not None,
         "ForcedBOSTokenLogitsProcessor", s.forced_bos_token_id),
        ("forced_eos_token_id", s.forced_eos_token_id,
         "ForcedEOSTokenLogitsProcessor", max_length, s.forced_eos_token_id),
        ("remove_invalid_values", s.remove_invalid_values, "InfNanRemoveLogitsProcessor"),
        ("exponential_decay_length_penalty", decay, "ExponentialDecayLengthPenalty", decay, ends, start),
        ("suppress_tokens", s.suppress_tokens, "SuppressTokensLogitsProcessor", s.suppress_tokens),
        ("begin_suppress_tokens", s.begin_suppress_tokens,
         "SuppressTokensAtBeginLogitsProcessor", s.begin_suppress_tokens, begin),
    ]  # fmt: skip
    rules = [(setting, _make(setting, *rest)) for setting, applies, *rest in table if applies]
    return [*rules, *(("logits_processor", own) for own in s.logits_processor)]


def _warpers(s: Settings) -> list[Processor]:
    table = [
        ("temperature", s.temperature != 1, "TemperatureLogitsWarper"),
        ("top_h", s.top_h is not None, "TopHLogitsWarper"),
        ("top_k", s.top_k, "TopKLogitsWarper"),
        ("top_p", s.top_p < 1, "TopPLogitsWarper"),
        ("min_p", s.min_p is not None, "MinPLogitsWarper"),
        ("typical_p", s.typical_p < 1, "TypicalLogitsWarper"),
        ("epsilon_cutoff", s.epsilon_cutoff, "EpsilonLogitsWarper"),
        ("eta_cutoff", s.eta_cutoff, "EtaLogitsWarper"),
    ]
    keep = {"min_tokens_to_keep": _ends(s)}
    return [
        _make(setting, name, getattr(s, setting), **({} if setting in ("temperature", "top_h") else keep))
        for setting, applies, name in table
        if applies
    ]
