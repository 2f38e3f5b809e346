"""Completions and chat completions, whole or as server-sent events."""

from __future__ import annotations

import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from torch import Tensor

from ipu_kit.serving.decoding import Decoding, Piece
from ipu_kit.serving.limits import Refusal, check_characters, too_long
from ipu_kit.serving.messages import json_response, off_loop_if_large, openai_error, to_json
from ipu_kit.serving.models import GeneratingModel
from ipu_kit.serving.openai.bodies import Chat, Completion, Generation, read_prompts
from ipu_kit.serving.state import State

_COMPLETION_TOKENS = 16  # OpenAI's default. A chat goes on to its end.
_COLDEST = 1e-5  # Below this temperature the scores overflow, and sampling is greedy anyway.
_MOST_STOPS, _LONGEST_STOP = 16, 256


@dataclass(frozen=True)
class _Form:
    """How an endpoint words its answer."""

    id_prefix: str
    whole: str
    chunk: str
    content: Callable[[str], dict[str, Any]]
    delta: Callable[[str], dict[str, Any]]
    opening: Callable[[str], dict[str, Any]]


def _text(text: str) -> dict[str, Any]:
    return {"text": text}


_COMPLETION = _Form("cmpl", "text_completion", "text_completion", _text, _text, _text)
_CHAT = _Form(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    lambda text: {"message": {"role": "assistant", "content": text}},
    lambda text: {"delta": {"content": text} if text else {}},
    lambda text: {"delta": {"role": "assistant", "content": text}},
)


async def completions(state: State, request: Request) -> Response:
    data = await request.body()

    def read() -> tuple[Completion, list[list[int]], list[str]]:
        body = Completion.read(data)
        worker = _worker(state, body)
        given = read_prompts("prompt", body.prompt, state.limits.max_rows)
        prompts = [worker.tokens_of(prompt) for prompt in given]
        texts = (each if isinstance(each, str) else worker.tokenizer.decode(each) for each in given)
        return body, prompts, list(texts) if body.echo else []

    body, prompts, echoes = await off_loop_if_large(len(data), read)
    return await _answer(state, request, body, prompts, _COMPLETION, echoes)


async def chat_completions(state: State, request: Request) -> Response:
    data = await request.body()

    def read() -> tuple[Chat, list[int]]:
        body = Chat.read(data)
        worker, messages = _worker(state, body), [turn.plain() for turn in body.messages]
        body.max_tokens = body.max_completion_tokens or body.max_tokens
        check_characters(sum(len(message["content"]) for message in messages), worker.max_prompt)
        return body, worker.tokens_of(worker.tokenizer.encode_chat(messages))

    body, prompt = await off_loop_if_large(len(data), read)
    return await _answer(state, request, body, [prompt], _CHAT, [])


def _worker(state: State, body: Generation) -> Decoding:
    model = state.model_named(body.model)
    if not isinstance(model, GeneratingModel) or "text_input" not in model.inputs:
        raise Refusal(400, f"The model {state.name!r} does not generate text from text.", param="model")
    body.refuse_others()
    return model.worker


async def _answer(
    state: State,
    request: Request,
    body: Generation,
    prompts: Sequence[list[int]],
    form: _Form,
    echoes: Sequence[str],
) -> Response:
    worker, copies = _worker(state, body), body.n or 1
    worker.require_room(len(prompts) * copies)
    generator = worker.generator
    longest = 1 if generator.is_encoder_decoder else max(map(len, prompts))
    if longest + (body.max_tokens or 0) > generator.max_length:
        raise too_long(
            f"The model has {generator.max_length} positions, and the prompt takes {longest}. Ask for a "
            f"max_tokens of at most {generator.max_length - longest}."
        )
    default_length = generator.max_length if form is _CHAT else _COMPLETION_TOKENS
    submitted = [
        (prompt, _settings(body, worker, default_length, copy))
        for prompt in prompts
        for copy in range(copies)
    ]
    openings = [echoes[index // copies] if echoes else "" for index in range(len(submitted))]
    head = {"id": f"{form.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": state.name}
    if body.stream:
        news = worker.start(submitted, request.scope["cleanup"], streams=True)
        events = _events(news, {**head, "object": form.chunk}, form, openings, body)
        return StreamingResponse(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )
    pieces = await worker.finish(submitted)
    choices = [_choice(replace(each, text=openings[each.index] + each.text), form.content) for each in pieces]
    return json_response({**head, "object": form.whole, "choices": choices, "usage": _usage(pieces, copies)})


async def _events(
    news: AsyncIterator[Piece],
    head: Mapping[str, Any],
    form: _Form,
    openings: Sequence[str],
    body: Generation,
) -> AsyncIterator[str]:
    def event(**content: Any) -> str:
        return f"data: {to_json({**head, **content})}\n\n"

    for index, text in enumerate(openings):
        if text or form is _CHAT:
            yield event(choices=[_choice(Piece(index, text), form.opening)])
    ended = []
    try:
        async for piece in news:
            yield event(choices=[_choice(piece, form.delta)])
            ended += [piece] if piece.finish_reason else []
    except Refusal as refusal:  # The status has been sent.
        yield f"data: {to_json(openai_error(refusal))}\n\n"
        return
    if body.stream_options and body.stream_options.include_usage:
        yield event(choices=[], usage=_usage(ended, body.n or 1))
    yield "data: [DONE]\n\n"


def _choice(piece: Piece, content: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    return {
        "index": piece.index,
        **content(piece.text),
        "logprobs": None,
        "finish_reason": piece.finish_reason,
    }


def _usage(ended: Sequence[Piece], copies: int) -> dict[str, int]:
    prompt, new = sum(each.prompt_length for each in ended) // copies, sum(len(each.tokens) for each in ended)
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


def _settings(body: Generation, worker: Decoding, default_length: int, copy: int) -> dict[str, Any]:
    """Under transformers' names. What the request leaves out comes from the model's generation_config."""
    settings: dict[str, Any] = {
        "max_new_tokens": body.max_tokens,
        "min_new_tokens": body.min_tokens,
        "stop_strings": _stops(body.stop),
        "seed": None if body.seed is None else body.seed + copy,
        "repetition_penalty": body.repetition_penalty,
    }
    top_k = body.top_k and max(body.top_k, 0)
    sampling = {"temperature": body.temperature, "top_p": body.top_p, "top_k": top_k, "min_p": body.min_p}
    if body.temperature is not None and body.temperature < _COLDEST:
        settings["do_sample"] = False
    elif any(value is not None for value in sampling.values()):
        settings.update(sampling, do_sample=True)
    if body.frequency_penalty or body.presence_penalty or body.logit_bias:
        settings["logits_processor"] = [_Penalties(body, worker.generator.vocab_size)]
    if not worker.generator.generation_config.get("max_new_tokens"):
        settings["generation_config"] = {"max_new_tokens": default_length}  # As a default, it is cut to fit.
    return {name: value for name, value in settings.items() if value is not None}


def _stops(stop: Any) -> list[str] | None:
    if stop in (None, "", []):
        return None
    stops = stop if isinstance(stop, list) else [stop]
    if len(stops) > _MOST_STOPS or not all(isinstance(s, str) and 0 < len(s) <= _LONGEST_STOP for s in stops):
        message = f"stop must be up to {_MOST_STOPS} texts of 1 to {_LONGEST_STOP} characters."
        raise Refusal(400, message, param="stop")
    return stops


class _Penalties:
    """OpenAI's logit_bias, and its penalties, which count the new tokens and not the prompt's."""

    def __init__(self, body: Generation, vocab_size: int) -> None:
        self._frequency, self._presence = body.frequency_penalty or 0, body.presence_penalty or 0
        self._start: int | None = None
        biases = body.logit_bias or {}
        for token, bias in biases.items():
            is_token = token.isdecimal() and len(token) < 10 and int(token) < vocab_size
            if not is_token or type(bias) not in (int, float) or not -100 <= bias <= 100:
                message = f"logit_bias must map token ids below {vocab_size} to numbers from -100 to 100."
                raise Refusal(400, message, param="logit_bias")
        self._tokens = torch.tensor(list(map(int, biases)), dtype=torch.long)
        self._biases = torch.tensor(list(biases.values()), dtype=torch.float32)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self._start = self._start or ids.shape[1]
        new = ids[:, self._start :]
        counts = torch.zeros_like(scores).scatter_add_(1, new, torch.ones_like(new, dtype=scores.dtype))
        scores = scores - self._frequency * counts - self._presence * (counts > 0)
        scores[:, self._tokens] += self._biases
        return scores
