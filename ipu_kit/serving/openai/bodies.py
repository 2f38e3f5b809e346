"""The request bodies of OpenAI's API. A field that would change the answer is obeyed or refused, never ignored."""

from __future__ import annotations

from typing import Any, Dict, List, Literal, Optional

from pydantic import Field

from ipu_kit.errors import near_matches
from ipu_kit.serving.limits import Refusal
from ipu_kit.serving.messages import Message

_HARMLESS = frozenset(
    [
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "parallel_tool_calls",
    ]
)
# Each with the values at which it does nothing, beside null.
_UNSUPPORTED: dict[str, list[Any]] = {
    "best_of": [1],
    "logprobs": [False],
    "top_logprobs": [0],
    "suffix": [""],
    **{name: [[]] for name in ("tools", "functions")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


class Body(Message):
    model: Optional[str] = None

    def refuse_others(self) -> None:
        for name, value in (self.model_extra or {}).items():
            is_idle = any(type(value) is type(idle) and value == idle for idle in _UNSUPPORTED.get(name, ()))
            if value is not None and name not in _HARMLESS and not is_idle:
                hint = "" if name in _UNSUPPORTED else near_matches(name[:100], type(self).model_fields)
                message = f"The server does not support {name[:100]!r}. Leave it out.{hint}"
                raise Refusal(400, message, "unsupported_parameter", name)


class _StreamOptions(Message):
    include_usage: Optional[bool] = None


class Generation(Body):
    max_tokens: Optional[int] = Field(None, ge=1)
    n: Optional[int] = Field(None, ge=1, le=128)
    stop: Any = None
    stream: Optional[bool] = None
    stream_options: Optional[_StreamOptions] = None
    seed: Optional[int] = Field(None, ge=-(2**63), lt=2**63)
    temperature: Optional[float] = Field(None, ge=0, le=2)
    top_p: Optional[float] = Field(None, ge=0, le=1)
    frequency_penalty: Optional[float] = Field(None, ge=-2, le=2)
    presence_penalty: Optional[float] = Field(None, ge=-2, le=2)
    logit_bias: Optional[Dict[str, Any]] = Field(None, max_length=1024)
    # Not OpenAI's, but usual among servers of open models.
    top_k: Optional[int] = Field(None, ge=-1)
    min_p: Optional[float] = Field(None, ge=0, le=1)
    repetition_penalty: Optional[float] = Field(None, gt=0)
    min_tokens: Optional[int] = Field(None, ge=0)


class Completion(Generation):
    prompt: Any
    echo: Optional[bool] = None


class _Turn(Message):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any

    def plain(self) -> dict[str, str]:
        parts = self.content if isinstance(self.content, list) else [{"text": self.content}]
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else None for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise Refusal(400, "A message's content must be text, or a list of text parts.", param="messages")
        return {"role": "system" if self.role == "developer" else self.role, "content": "\n".join(texts)}


class Chat(Generation):
    messages: List[_Turn] = Field(min_length=1, max_length=2048)
    max_completion_tokens: Optional[int] = Field(None, ge=1)


class Embedding(Body):
    input: Any
    encoding_format: Optional[Literal["float", "base64"]] = None
    dimensions: Optional[int] = Field(None, ge=1)
    truncate: Optional[bool] = None  # not OpenAI's


def read_prompts(field: str, value: Any, most: int) -> list[Any]:
    """A text, a list of token ids, or a list of either, as a list of texts or of lists of ids."""
    is_one = not isinstance(value, list) or (value and type(value[0]) is int)
    prompts = [value] if is_one else value
    if not 0 < len(prompts) <= most:
        raise Refusal(400, f"{field} has {len(prompts)} items, and needs 1 to {most}.", param=field)
    if not (all(isinstance(each, str) for each in prompts) or all(map(_is_tokens, prompts))):
        raise Refusal(400, f"{field} must be a text, a list of token ids, or a list of either.", param=field)
    return prompts


def _is_tokens(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int and 0 <= token < 2**31 for token in value)
