"""Continuous batching: requests take rows as others give them up, in the order in which they came."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ipu_kit.errors import ModelError
from ipu_kit.generation.logits import Logits, NeedsAllLogits
from ipu_kit.generation.request import Request
from ipu_kit.generation.rows import Row, Rows
from ipu_kit.generation.search import Beams


@dataclass
class _Running:
    request: Request
    rows: list[int]
    awaited: set[int] = field(default_factory=set)  # the rows whose logits it still needs
    logits: Logits | None = None  # of the whole batch, right for its own rows
    has_clean_cache: bool = False


class Scheduler:
    def __init__(self, device: Rows, with_all_logits: Callable[[], Rows]) -> None:
        self.device, self._with_all_logits = device, with_all_logits
        self.waiting: deque[Request] = deque()
        self.running: list[_Running] = []
        self._rows = [Row() for _ in range(device.sizes.rows)]
        self._is_interrupted = False

    def step(self) -> list[Request]:
        """Run the device once, if there is work. The result is the requests that have new tokens or have ended."""
        news = self._release()
        if self._is_interrupted:  # The device may or may not have taken that step.
            self._start_over()
        self._admit(news)
        if not self.running:
            return news
        self._is_interrupted = True
        ready, logits = self.device.step(self._rows, [row for each in self.running for row in each.rows])
        finite, has_nan, needs_all = logits.are_finite(), False, False
        for each in self.running:
            own = [row for row in ready if row in each.awaited]
            if not finite[own].all():
                has_nan = True
                if each.has_clean_cache:
                    each.request.error = _not_finite()
                each.has_clean_cache = True
            elif own and self._collect(each, own, logits):
                try:
                    self._advance(each)
                    news += [] if each.request.done else [each.request]
                except NeedsAllLogits:
                    needs_all = True
                except Exception as error:  # A request's own processors may raise anything.
                    each.request.error = error
        news += self._release()
        if needs_all:
            self.device = self._with_all_logits()
        elif has_nan:  # NaN survives a mask, so it may be what an earlier request left in the cache.
            self.device.session.reset_state()
        self._is_interrupted = needs_all or has_nan
        return news

    def replace_device(self, device: Rows) -> None:
        self.device, self._is_interrupted = device, True

    def _release(self) -> list[Request]:
        ended = [each for each in self.running if each.request.done]
        for each in ended:
            self.running.remove(each)
            for row in each.rows:
                self._rows[row] = Row()
        return [each.request for each in ended]

    def _start_over(self) -> None:
        self.device.forget(self._rows)
        for each in self.running:
            each.awaited, each.logits = {row for row in each.rows if self._rows[row].tokens}, None
        self._is_interrupted = False

    def _admit(self, news: list[Request]) -> None:
        taken = {row for each in self.running for row in each.rows}
        free = [row for row in range(len(self._rows)) if row not in taken]
        while self.waiting and (self.waiting[0].done or len(self.waiting[0].prompts) <= len(free)):
            request = self.waiting.popleft()
            if request.done:
                news.append(request)
                continue
            rows, free = free[: len(request.prompts)], free[len(request.prompts) :]
            # Beams start out alike, so one reads the prompt for all.
            readers = rows[:1] if isinstance(request.search, Beams) else rows
            for number, row in enumerate(rows):
                source = request.sources[number] if request.sources else None
                tokens = list(request.prompts[number]) if row in readers else []
                self._rows[row] = Row(tokens, source=source, lacks_source=source is not None)
            self.running.append(_Running(request, rows, set(readers)))

    def _collect(self, each: _Running, rows: list[int], logits: Logits) -> bool:
        """Whether the request now has the logits of all its rows."""
        if each.logits is None:
            each.logits = logits if len(rows) == len(each.awaited) else logits[range(len(self._rows))]
        else:
            each.logits.overwrite(rows, logits)
        each.awaited.difference_update(rows)
        return not each.awaited

    def _advance(self, each: _Running) -> None:
        assert each.logits is not None
        # A row without tokens has ended or not yet begun, and borrows the logits of one that has some.
        lender = next(row for row in each.rows if self._rows[row].tokens)
        stand_ins = [row if self._rows[row].tokens else lender for row in each.rows]
        moves = each.request.search.advance(each.logits[stand_ins])
        before = [self._rows[row] for row in stand_ins]
        for row, move in zip(each.rows, moves):
            if move is None:
                self._rows[row] = Row()
                continue
            parent, token = move
            tokens = before[parent].tokens
            self._rows[row] = Row([*tokens, token], len(tokens), stand_ins[parent], before[parent].source)
            each.awaited.add(row)
        each.logits = None


def _not_finite() -> ModelError:
    return ModelError(
        "The logits hold NaN or infinity. Under fp16, set `precision: fp32` on the scopes that overflow; "
        "`check(..., verify=True)` on a forward pass finds them."
    )
