"""Continuous batching behind a server: steps a generator, and hands each request's news to the event loop."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from ipu_kit.generation.generator import Generator, is_enough
from ipu_kit.generation.request import Request
from ipu_kit.generation.settings import read_settings
from ipu_kit.generation.text import Tokenizer
from ipu_kit.serving.limits import Limits, Refusal, check_characters, too_long
from ipu_kit.serving.metrics import Metrics
from ipu_kit.serving.worker import IDLE_WAIT, Worker


@dataclass(frozen=True)
class Piece:
    """News of the prompt numbered `index`. Its last piece has the reason and all the tokens."""

    index: int
    text: str
    finish_reason: str | None = None
    tokens: Sequence[int] = ()
    prompt_length: int = 0


@dataclass
class _Listener:
    index: int
    streams: bool
    loop: asyncio.AbstractEventLoop
    news: asyncio.Queue[Piece | Refusal]
    arrival: float | None = field(default_factory=time.monotonic)  # until its first token

    def tell(self, news: Piece | Refusal) -> None:
        self.loop.call_soon_threadsafe(self.news.put_nowait, news)


class Decoding(Worker):
    def __init__(self, generator: Generator, limits: Limits, metrics: Metrics) -> None:
        super().__init__(generator.batch_size, limits, metrics)
        self.generator = generator
        self.max_prompt = generator.max_source_length or generator.max_length - 1

    @property
    def tokenizer(self) -> Tokenizer:
        if self.generator.tokenizer is None:
            raise Refusal(400, "The model has no tokenizer. Send token ids to its /v2 endpoint.")
        return self.generator.tokenizer

    def tokens_of(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            check_characters(len(prompt), self.max_prompt)
            prompt = self.tokenizer.encode(prompt)
        if len(prompt) > self.max_prompt:
            raise too_long(f"The prompt has {len(prompt)} tokens, and the model takes {self.max_prompt}.")
        return prompt

    def start(
        self, prompts: Sequence[tuple[Any, Mapping[str, Any]]], cleanup: ExitStack, *, streams: bool = False
    ) -> AsyncIterator[Piece]:
        """Submit each prompt with its settings, or raise. `cleanup` cancels those that have not ended by then."""
        for _, settings in prompts[:1]:
            self._refuse_compiling(settings)
        news: asyncio.Queue[Piece | Refusal] = asyncio.Queue()
        with self._changed:  # A request must have its listener before a step's news of it is read.
            self.require_room(len(prompts))
            for index, (prompt, settings) in enumerate(prompts):
                request = self.generator.submit(prompt, **settings)
                self._pending[request] = _Listener(index, streams, asyncio.get_running_loop(), news)
                cleanup.callback(self._cancel, request)
            self._changed.notify()
        return _pieces(news, len(prompts))

    async def finish(self, prompts: Sequence[tuple[Any, Mapping[str, Any]]]) -> list[Piece]:
        """The whole result of each prompt."""
        with ExitStack() as cleanup:
            pieces = [piece async for piece in self.start(prompts, cleanup)]
        return sorted(pieces, key=lambda piece: piece.index)

    def _refuse_compiling(self, settings: Mapping[str, Any]) -> None:
        """The generator would compile again, and every other request would wait for that."""
        generator, count = self.generator, self.generator.candidates
        if count and not is_enough(
            count, read_settings(generator.generation_config, settings), generator.vocab_size
        ):
            raise Refusal(
                400,
                f"These settings need more than the {count} best logits that the model returns. Set a top_k of "
                f"at most {count} and no penalty or bias, or serve it with generate.candidates=all.",
            )

    def work(self) -> None:
        with self._changed:
            if self.generator.idle:
                self._changed.wait(IDLE_WAIT)
                return
        start, rows = time.monotonic(), min(len(self._pending), self.capacity)
        changed = self.generator.step()
        self._note_step(rows, time.monotonic() - start)
        with self._changed:
            for request in filter(self._pending.__contains__, changed):
                self._report(request, self._pending[request])

    def _report(self, request: Request, listener: _Listener) -> None:
        if request.error is not None:
            self._refuse(request, Refusal(500, f"Generation failed: {request.error}"))
            return
        if listener.arrival is not None:
            self._metrics.first_token.observe(time.monotonic() - listener.arrival)
            listener.arrival = None
        is_wanted = self.generator.tokenizer is not None and (listener.streams or request.done)
        text = request.new_text() if is_wanted else ""
        if request.done:
            self._forget(request)
            reason, tokens = request.finish_reason, request.tokens
            listener.tell(Piece(listener.index, text, reason, tokens, request.prompt_length))
        elif text:
            listener.tell(Piece(listener.index, text))

    def _refuse(self, request: Request, refusal: Refusal) -> None:
        self._pending[request].tell(refusal)
        self._cancel(request)

    def _cancel(self, request: Request) -> None:
        with self._changed:
            request.cancel()
            self._forget(request)

    def _forget(self, request: Request) -> None:
        listener = self._pending.pop(request, None)
        if listener is not None and listener.arrival is None:
            self._metrics.tokens.labels("prompt").inc(request.prompt_length)
            self._metrics.tokens.labels("completion").inc(len(request.tokens))


async def _pieces(news: asyncio.Queue[Piece | Refusal], count: int) -> AsyncIterator[Piece]:
    while count:
        piece = await news.get()
        if isinstance(piece, Refusal):
            raise piece
        count -= piece.finish_reason is not None
        yield piece
