"""`Request`: a prompt on its way through a generator."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ipu_kit.errors import ConfigError
from ipu_kit.generation.search import Continuation, Sampling, Search
from ipu_kit.generation.text import Tokenizer, settled


class Request:
    """Made by `Generator.submit`. Only `cancel` may be used while another thread is in `step`."""

    def __init__(
        self,
        search: Search,
        prompts: list[list[int]],
        sources: Sequence[dict[str, np.ndarray]],
        stop_strings: Sequence[str],
        tokenizer: Tokenizer | None,
    ) -> None:
        """There is one prompt, without padding, and one source, if any, for each row of `search`."""
        self.search, self.prompts, self.sources = search, prompts, sources
        self.error: Exception | None = None
        self.is_cancelled = False
        self.is_reported = False  # by `Generator.step`
        self._stop_strings, self._tokenizer, self._sent = stop_strings, tokenizer, 0

    def cancel(self) -> None:
        """Its rows are free from the next step on. A request that has ended stays as it is."""
        self.is_cancelled = self.is_cancelled or not self.done

    @property
    def done(self) -> bool:
        return self.search.done or self.is_cancelled or self.error is not None

    @property
    def finish_reason(self) -> str | None:
        """ "stop", "length", "cancelled" or "error"; None until it is done."""
        if self.search.done:
            return self._best.reason
        return "error" if self.error else "cancelled" if self.is_cancelled else None

    @property
    def prompt_length(self) -> int:
        """In tokens. For an encoder-decoder it is the source's."""
        source = self.sources[0] if self.sources else {}
        return int(source["attention_mask"].sum()) if "input_ids" in source else len(self.prompts[0])

    @property
    def tokens(self) -> list[int]:
        """The new tokens so far. Beam search has none before it is done."""
        return list(self._best.tokens)

    @property
    def text(self) -> str:
        """`tokens` as text that only ever grows, and ends before a stop string."""
        if self._tokenizer is None:
            raise ConfigError("The generator has no tokenizer. Pass `tokenizer` to build_generator.")
        text = self._tokenizer.continuation(self.prompts[0], self._best.tokens)
        return settled(text, self._stop_strings, is_final=self.done)

    def new_text(self) -> str:
        """What `text` has gained since the last call."""
        text, sent = self.text, self._sent
        self._sent = max(sent, len(text))
        return text[sent:]

    @property
    def _best(self) -> Continuation:
        is_known = self.search.results and (self.search.done or isinstance(self.search, Sampling))
        return self.search.results[0] if is_known else Continuation([])
