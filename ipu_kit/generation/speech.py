"""The prompt of a speech model: its language, its task and no timestamps, as its generation_config names them."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from ipu_kit.errors import ConfigError, near_matches
from ipu_kit.generation.settings import Settings


def speech_prompts(
    settings: Settings, starts: Tensor, vocab_size: int, first_tokens: Callable[[Settings], list[int]]
) -> Tensor:
    """`first_tokens` generates one token after `starts` in each row. It finds a language that is not given."""
    chosen = settings.language is not None or settings.task is not None
    forced = [] if chosen else [token for _, token in settings.forced_decoder_ids]
    language, *rest = forced or [None]
    if settings.language is not None:
        language = _language_token(settings.language, settings.lang_to_id)
    if settings.task is not None and settings.task not in settings.task_to_id:
        raise ConfigError(
            f"task is {settings.task!r}, and the model's are: {', '.join(settings.task_to_id) or 'none'}."
        )
    if chosen and settings.task_to_id:
        rest = [settings.task_to_id[settings.task or "transcribe"]]
    if settings.no_timestamps_token_id not in (language, *rest):
        rest.append(settings.no_timestamps_token_id)
    languages = [language] * len(starts)
    if language is None and settings.lang_to_id:
        others = sorted(set(range(vocab_size)) - set(settings.lang_to_id.values()))
        languages = list(first_tokens(Settings(max_new_tokens=1, suppress_tokens=others)))
    rows = [[token for token in (own, *rest) if token is not None] for own in languages]
    return torch.cat([starts, torch.tensor(rows, dtype=torch.long)], 1)


def _language_token(language: str, known: dict[str, int]) -> int:
    code = language.lower()
    if importlib.util.find_spec("transformers"):  # It knows the languages' names.
        code = importlib.import_module(
            "transformers.models.whisper.tokenization_whisper"
        ).TO_LANGUAGE_CODE.get(code, code)
    codes = {token.strip("<|>"): number for token, number in known.items()}
    if code.strip("<|>") not in codes:
        raise ConfigError(
            f"The model has no language {language!r}. Give its code, such as 'en'.{near_matches(code, codes)}"
        )
    return codes[code.strip("<|>")]
