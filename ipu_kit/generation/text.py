"""The tokenizer and its chat template, on the `tokenizers` library alone, so that a bundle needs no transformers."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from ipu_kit.errors import ConfigError

# Tokens of context, without which a decoder cannot tell whether a word starts with a space.
_CONTEXT = 4


class Tokenizer:
    """`definition` is the text of a tokenizer.json, and `special_tokens` are the names that a template may use."""

    def __init__(
        self,
        definition: str,
        chat_template: str | None = None,
        special_tokens: Mapping[str, str] | None = None,
    ) -> None:
        self.definition, self.chat_template = definition, chat_template
        self.special_tokens = dict(special_tokens or {})

    @classmethod
    def of(cls, tokenizer: Any) -> Tokenizer:
        """From one of transformers' tokenizers or processors, or from a `tokenizers.Tokenizer`."""
        if isinstance(tokenizer, cls):
            return tokenizer
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not hasattr(backend, "to_str"):
            raise ConfigError(
                f"A generator needs a fast tokenizer, and {type(tokenizer).__name__} is not one."
            )
        template = getattr(tokenizer, "chat_template", None)
        names = getattr(tokenizer, "special_tokens_map", {})
        return cls(
            backend.to_str(),
            template.get("default") if isinstance(template, dict) else template,
            {name: token for name, token in names.items() if isinstance(token, str)},
        )

    @cached_property
    def _backend(self) -> Any:
        try:
            import tokenizers
        except ImportError as error:
            raise ConfigError("Text needs the package `tokenizers`: pip install 'ipu-kit[text]'.") from error
        try:
            backend = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # It raises nothing more specific.
            raise ConfigError(
                f"tokenizers {tokenizers.__version__} cannot read the tokenizer: {error}"
            ) from error
        backend.no_padding()
        backend.no_truncation()
        return backend

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            return self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        except TypeError as error:
            raise ConfigError("The prompt is not valid Unicode text.") from error

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._backend.decode([int(token) for token in tokens if token >= 0], skip_special_tokens)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """The prompt that asks for the assistant's next turn. Each message has a `role` and a `content`."""
        from jinja2 import TemplateError  # torch depends on it

        try:
            text = self._template.render(
                **{"messages": messages, "add_generation_prompt": True, **self.special_tokens, **variables}
            )
        except (TemplateError, TypeError) as error:
            raise ConfigError(f"The chat template refuses these messages: {error}") from error
        return self.encode(text, add_special_tokens=False)

    @cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        if self.chat_template is None:
            raise ConfigError("The tokenizer has no chat template. Give the model a plain prompt.")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        environment.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )
        # transformers' `generation` blocks only mark what to train on.
        return environment.from_string(_TRAINING_TAGS.sub(_as_condition, self.chat_template))

    def continuation(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that `tokens` add to `prompt`."""
        context = list(prompt[-_CONTEXT:])
        return self.decode([*context, *tokens])[len(self.decode(context)) :]

    def ends_in(self, stops: Sequence[str], tokens: Sequence[int]) -> bool:
        """Whether the last token completes one of `stops`."""
        tail = tokens[-(max(len(stop.encode()) for stop in stops) + _CONTEXT) :]
        before, text = (self.decode(part, skip_special_tokens=False) for part in (tail[:-1], tail))
        known = len(before.rstrip("\ufffd"))
        return any(stop in text[max(known - len(stop) + 1, 0) :] for stop in stops)


_TRAINING_TAGS = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def _as_condition(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


def _refuse(message: str) -> NoReturn:
    raise ConfigError(f"The chat template refuses these messages: {message}")


def settled(text: str, stops: Sequence[str], *, is_final: bool) -> str:
    """The part of a growing text that will not change: without a stop string, its start, or half a character."""
    text = text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
    if is_final:
        return text
    text = text.rstrip("\ufffd")
    starts = (
        size
        for stop in stops
        for size in range(1, min(len(stop), len(text) + 1))
        if text.endswith(stop[:size])
    )
    return text[: len(text) - max(starts, default=0)]
