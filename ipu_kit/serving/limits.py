"""Admission control: what a server takes, and the error with which it refuses the rest."""

from __future__ import annotations

from dataclasses import dataclass, fields

from ipu_kit.errors import ConfigError

# A longer text is refused before the tokenizer spends time on it.
CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Limits:
    """Sizes are in bytes and times in seconds."""

    max_body: int = 16 << 20
    max_answer: int = 64 << 20  # of the output tensors
    max_rows: int = 2048  # in one request
    max_queue: int = 256  # requests beyond those that one step holds
    batch_wait: float = 0.005
    body_timeout: float = 60
    drain_timeout: float = 30

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            if not isinstance(value, (int, float)) or not 0 <= value < float("inf"):
                raise ConfigError(f"{name} must be a number of at least 0, got {value!r}.")


class Refusal(Exception):
    """An answer other than 200. `code` and `param` are those of OpenAI's errors."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def too_long(message: str) -> Refusal:
    return Refusal(400, message, "context_length_exceeded")


def check_characters(count: int, positions: int) -> None:
    if count > CHARACTERS_PER_TOKEN * positions:
        raise too_long(
            f"The text has {count} characters, and the model takes {positions} tokens. Shorten it."
        )
