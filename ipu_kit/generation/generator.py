"""`Generator`: a language model on a device, with transformers' `generate` and a step-wise interface."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipu_kit.errors import ConfigError, DeviceError, warn
from ipu_kit.generation.processors import candidates_needed
from ipu_kit.generation.prompts import Prompts, input_names, make_requests, read_prompts
from ipu_kit.generation.request import Request
from ipu_kit.generation.rows import Rows
from ipu_kit.generation.scheduler import Scheduler
from ipu_kit.generation.search import Continuation
from ipu_kit.generation.settings import Settings, read_settings
from ipu_kit.generation.speech import speech_prompts
from ipu_kit.generation.step_graph import StepSizes
from ipu_kit.generation.text import Tokenizer
from ipu_kit.generation.token_model import TokenModel
from ipu_kit.session.session import Session


@dataclass(frozen=True)
class GenerateOutput:
    """What `generate` returns with `return_dict_in_generate`."""

    sequences: Any
    sequences_scores: Tensor | None = None  # of beams
    scores: tuple[Tensor, ...] | None = None  # with `output_scores`: one for each step

    def __getitem__(self, name: str) -> Any:
        return {item.name: getattr(self, item.name) for item in fields(self)}[name]


class Generator:
    """Made by `IpuStrategy.build_generator`. Use it in a `with` block, or call `close`, to give the IPUs back."""

    def __init__(
        self,
        model: TokenModel,
        sizes: StepSizes,
        tokenizer: Tokenizer | None,
        open_session: Callable[[StepSizes], Session],
    ) -> None:
        self.batch_size, self.max_length, self.vocab_size = (
            sizes.rows,
            model.facts.max_length,
            model.facts.vocab_size,
        )
        self.is_encoder_decoder = bool(model.sources)
        self.max_source_length = model.sources["input_ids"].size if "input_ids" in model.sources else None
        # What an encoder takes in place of tokens, for one row. The main input comes first.
        self.features = {} if "input_ids" in model.sources else dict(model.sources)
        self.generation_config = model.facts.generation_config
        self.tokenizer = tokenizer
        self._model, self._open_session = model, open_session
        self._lock, self._closed = threading.RLock(), False
        self._news: dict[Request, None] = {}
        self._scheduler = Scheduler(Rows(open_session(sizes), model, sizes), self._with_all_logits)
        self.device = self.session.device

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ipu_kit.Generator on {self.device}, {self.batch_size} rows of {self.max_length} tokens>"

    @property
    def session(self) -> Session:
        """The compiled step, for `detach`, `load_state_dict`, `cache_status` and the like."""
        return self._scheduler.device.session

    @property
    def candidates(self) -> int | None:
        """How many logits each row returns. None is all."""
        return self._scheduler.device.sizes.candidates

    def close(self) -> None:
        """Give the IPUs up for good, and cancel every request."""
        with self._lock:
            self._closed = True
            for request in (*self._scheduler.waiting, *(each.request for each in self._scheduler.running)):
                request.cancel()
            self.session.close()

    def generate(
        self, inputs: Any = None, *, streamer: Any = None, tokenizer: Any = None, **arguments: Any
    ) -> Any:
        """transformers' `generate`, for any number of rows. The result is a tensor unless the input is an array."""
        tokenizer = self.tokenizer if tokenizer is None else Tokenizer.of(tokenizer)
        given, settings = self._split(inputs, arguments)
        if streamer is not None and settings.num_beams > 1:
            raise ConfigError("Beam search knows no token before it ends, so it takes no streamer.")
        prompts = self._prompts(given, settings)
        requests = make_requests(self._model, settings, prompts, tokenizer, self.batch_size)
        ids = prompts.ids.repeat_interleave(settings.num_return_sequences, 0)
        self._finish(
            requests, settings, _Streaming(streamer, ids, requests, settings.padding) if streamer else None
        )

        results = [each for request in requests for each in request.search.results[: _returned(settings)]]
        sequences: Any = self._sequences(ids, results, settings)
        if any(isinstance(value, np.ndarray) for value in given.values()):
            sequences = sequences.numpy()
        if not settings.return_dict_in_generate:
            return sequences
        beam_scores = torch.tensor([each.score for each in results]) if settings.num_beams > 1 else None
        return GenerateOutput(sequences, beam_scores, _scores(requests) if settings.output_scores else None)

    def stream(self, prompt: Any, **settings: Any) -> Iterator[str]:
        """The text that follows one prompt, piece by piece. It takes what `submit` takes."""
        request = self._submit(prompt, settings, is_reported=False)
        try:
            while True:
                self._advance()
                is_done = request.done  # first, since another thread may step too
                if piece := request.new_text():
                    yield piece
                if is_done:
                    return _raise_error(request)
        finally:
            request.cancel()

    def submit(self, prompt: Any, **settings: Any) -> Request:
        """Queue one prompt with its own settings: text, chat messages, token ids, or one row of the main input.

        Any thread may call it. A mistake is raised here, and so reaches no other request.
        """
        return self._submit(prompt, settings, is_reported=True)

    def step(self) -> list[Request]:
        """Run the device once, unless it is `idle`. It returns the requests that have new tokens or have ended."""
        with self._lock:
            self._advance()
            news, self._news = list(self._news), {}
            return news

    @property
    def waiting(self) -> int:
        """The requests that have no row yet."""
        return sum(not request.done for request in list(self._scheduler.waiting))

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def idle(self) -> bool:
        return not (self._scheduler.waiting or self._scheduler.running or self._news)

    def _submit(self, prompt: Any, given: dict[str, Any], *, is_reported: bool) -> Request:
        inputs, settings = self._split(self._as_row(prompt), given)
        if settings.num_return_sequences > 1:
            raise ConfigError("A request has one result. Submit the prompt once for each that you want.")
        (request,) = make_requests(
            self._model, settings, self._prompts(inputs, settings), self.tokenizer, self.batch_size
        )
        request.is_reported = is_reported
        self._enqueue([request], settings)
        return request

    def _advance(self) -> list[Request]:
        """`generate` and `stream` run the device too, and keep the news of other requests for `step`."""
        with self._lock:
            self._require_open()
            news = self._scheduler.step()
            self._news.update(dict.fromkeys(request for request in news if request.is_reported))
            return news

    def _as_row(self, prompt: Any) -> Any:
        is_chat = isinstance(prompt, (list, tuple)) and any(isinstance(item, Mapping) for item in prompt)
        if not is_chat and not isinstance(prompt, str):
            return [prompt] if input_names(self._model)[0] == "input_ids" else np.asarray(prompt)[None]
        if self.tokenizer is None:
            raise ConfigError(
                "The generator has no tokenizer. Pass `tokenizer` to build_generator, or token ids here."
            )
        return [self.tokenizer.encode_chat(prompt) if is_chat else self.tokenizer.encode(prompt)]

    def _split(self, main: Any, arguments: dict[str, Any]) -> tuple[dict[str, Any], Settings]:
        names = input_names(self._model)
        given = {name: arguments.pop(name) for name in names if name in arguments}
        if main is not None and given.get(names[0]) is not None:
            raise ConfigError(f"{names[0]} is given twice: first by position, and then by name.")
        given = {
            name: value
            for name, value in {**given, names[0]: given.get(names[0], main)}.items()
            if value is not None
        }
        if np.any(np.asarray(arguments.pop("token_type_ids", 0))):
            raise ConfigError("A generator takes no token_type_ids other than 0.")
        return given, read_settings(self.generation_config, arguments)

    def _prompts(self, given: Mapping[str, Any], settings: Settings) -> Prompts:
        prompts = read_prompts(self._model, settings, given)
        if not self._model.facts.transcribes:
            if settings.language or settings.task:
                raise ConfigError("`language` and `task` are for speech models.")
            return prompts
        if "decoder_input_ids" in given:
            return prompts

        def first_tokens(own: Settings) -> list[int]:
            requests = make_requests(self._model, own, prompts, None, self.batch_size)
            self._finish(requests, own)
            return [each.tokens[0] for request in requests for each in request.search.results]

        return prompts.starting_with(speech_prompts(settings, prompts.ids, self.vocab_size, first_tokens))

    def _enqueue(self, requests: Sequence[Request], settings: Settings) -> None:
        self._require_open()
        if not is_enough(self._scheduler.device.sizes.candidates, settings, self.vocab_size):
            with self._lock:
                if self._scheduler.device.sizes.candidates is not None:
                    self._scheduler.replace_device(self._with_all_logits())
        self._scheduler.waiting.extend(requests)

    def _finish(
        self, requests: Sequence[Request], settings: Settings, streaming: _Streaming | None = None
    ) -> None:
        self._enqueue(requests, settings)
        pending = list(requests)
        try:
            while pending:
                for request in self._advance():
                    if request.error and request in pending:
                        raise request.error
                if streaming:
                    streaming.send()
                while pending and pending[-1].done:
                    _raise_error(pending.pop())
        finally:
            for request in pending:
                request.cancel()
            if streaming:
                streaming.end()

    def _sequences(self, ids: Tensor, results: Sequence[Continuation], settings: Settings) -> Tensor:
        rows, padding = [each.tokens for each in results], settings.padding
        if settings.num_beams > 1 and not padding:  # transformers' beam search takes 0 for no padding token.
            padding = next(iter(settings.eos_token_id), 0)
        if self._model.facts.transcribes and not settings.return_dict_in_generate:
            ids, rows = ids[:, :0], [row[:-1] if row[-1] in settings.eos_token_id else row for row in rows]
        width = max(map(len, rows))
        new = torch.tensor([[*row, *[padding] * (width - len(row))] for row in rows], dtype=torch.long)
        return torch.cat([ids, new], 1)

    def _with_all_logits(self) -> Rows:
        old = self._scheduler.device
        warn(
            f"These settings need more than each row's {old.sizes.candidates} best logits, so the model is compiled "
            "again to return them all. Build with candidates='all' to do that from the start."
        )
        sizes, weights = replace(old.sizes, candidates=None), old.session.state_dict()
        old.session.detach()
        session = self._open_session(sizes)
        session.load_state_dict(weights)
        old.session.close()
        return Rows(session, self._model, sizes)

    def _require_open(self) -> None:
        if self._closed:
            raise DeviceError("The generator is closed.")


def is_enough(candidates: int | None, settings: Settings, vocab_size: int) -> bool:
    return candidates is None or min(candidates_needed(settings) or vocab_size, vocab_size) <= candidates


def _returned(settings: Settings) -> int | None:
    return settings.num_return_sequences if settings.num_beams > 1 else None


def _raise_error(request: Request) -> None:
    if request.error is not None:
        raise request.error
    if request.is_cancelled:
        raise DeviceError("The generator was closed before the text was complete.")


def _scores(requests: Sequence[Request]) -> tuple[Tensor, ...]:
    """Rows that have ended have minus infinity."""
    each = [request.search.scores for request in requests]
    steps = range(max(map(len, each)))
    return tuple(
        torch.cat([own[step] if step < len(own) else own[0] - torch.inf for own in each]) for step in steps
    )


class _Streaming:
    """Feeds a transformers streamer: the prompts, then one token of every row at a time."""

    def __init__(self, streamer: Any, ids: Tensor, requests: Sequence[Request], padding: int) -> None:
        self._streamer, self._requests, self._padding, self._rows, self._sent = (
            streamer,
            requests,
            padding,
            len(ids),
            0,
        )
        streamer.put(ids)

    def send(self) -> None:
        rows = [each for request in self._requests for each in request.search.results]
        if len(rows) < self._rows:
            return
        known = min(
            (len(row.tokens) for row in rows if not row.reason), default=max(len(row.tokens) for row in rows)
        )
        for step in range(self._sent, known):
            self._streamer.put(torch.tensor([(row.tokens[step:] or [self._padding])[0] for row in rows]))
        self._sent = known

    def end(self) -> None:
        self._streamer.end()
