"""The host's side of the step graph: what each row has yet to read, turned into the streams of one step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ipu_kit.generation.logits import Logits
from ipu_kit.generation.step_graph import StepSizes, piece_sizes
from ipu_kit.generation.token_model import SOURCE, TokenModel
from ipu_kit.session.session import Session

# A chunk costs about a step, so a few tokens are read as soon one by one.
_LEAST_CHUNK = 2


@dataclass
class Row:
    tokens: list[int] = field(default_factory=list)
    read: int = 0  # how many of them are in the cache
    parent: int | None = None  # the row whose cache it takes over in the next step
    source: dict[str, np.ndarray] | None = None
    lacks_source: bool = False

    @property
    def unread(self) -> int:
        return 0 if self.lacks_source else len(self.tokens) - self.read


class Rows:
    def __init__(self, session: Session, model: TokenModel, sizes: StepSizes) -> None:
        self.session, self.sizes, self._facts, self._pieces = session, sizes, model.facts, piece_sizes(model)
        self._no_piece = {
            "piece": np.array([-1], np.int32),
            "receivers": np.zeros(sizes.rows, np.int32),
            **{
                SOURCE + name: np.zeros(size, model.sources[name].dtype)
                for name, (_, size) in self._pieces.items()
            },
        }
        self._sending: dict[str, np.ndarray] | None = None
        self._sent = 0

    def forget(self, rows: Sequence[Row]) -> None:
        """Have the rows read everything again."""
        self._sending = None
        for row in rows:
            row.read, row.parent, row.lacks_source = 0, None, row.source is not None

    def step(self, rows: Sequence[Row], order: list[int]) -> tuple[list[int], Logits]:
        """The rows that have now read all their tokens, and the logits. `order` has those in use, oldest first."""
        idle = self._facts.max_length - 1
        streams = self._next_piece(rows, order) if self._pieces else {}
        if self.sizes.chunk:
            streams.update(self._next_chunk(rows, order))
        tokens, positions, parents = [0] * len(rows), [idle] * len(rows), list(range(len(rows)))
        ready = []
        for index in order:
            row = rows[index]
            if row.parent is not None:
                parents[index], row.parent = row.parent, None
            if row.unread:
                tokens[index], positions[index] = row.tokens[row.read], row.read
                row.read += 1
                ready += [] if row.unread else [index]
        streams.update(tokens=np.array(tokens, np.int32), positions=np.array(positions, np.int32))
        if len(rows) > 1:
            streams["parents"] = np.array(parents, np.int32)
        return ready, Logits(self._facts.vocab_size, **self.session.run(**streams))

    def _next_chunk(self, rows: Sequence[Row], order: list[int]) -> dict[str, np.ndarray]:
        """The row's last token is left for its own lane, which alone computes logits."""
        size = self.sizes.chunk
        tokens, positions = np.zeros(size, np.int32), np.full(size, self._facts.max_length - 1, np.int32)
        index = next((index for index in order if rows[index].unread > _LEAST_CHUNK), None)
        if index is not None:
            row = rows[index]
            count = min(size, row.unread - 1)
            tokens[:count], positions[:count] = (
                row.tokens[row.read :][:count],
                range(row.read, row.read + count),
            )
            row.read += count
        chosen = {"chunk_row": np.array([index or 0], np.int32)} if len(rows) > 1 else {}
        return {"chunk_tokens": tokens, "chunk_positions": positions, **chosen}

    def _next_piece(self, rows: Sequence[Row], order: list[int]) -> dict[str, np.ndarray]:
        """With a source's last piece the encoder runs, for all the rows that share the source."""
        waiting = [index for index in order if rows[index].lacks_source]
        if not waiting:
            return dict(self._no_piece)
        if not any(rows[index].source is self._sending for index in waiting):
            self._sending, self._sent = rows[waiting[0]].source, 0
        source, streams = self._sending or {}, {**self._no_piece, "piece": np.array([self._sent], np.int32)}
        is_last = True
        for name, (_, size) in self._pieces.items():
            rest = source[name].ravel()[self._sent * size :]
            streams[SOURCE + name] = np.pad(rest[:size], (0, max(size - len(rest), 0)))
            is_last &= len(rest) <= size
        self._sent += 1
        if is_last:
            receivers = [index for index in waiting if rows[index].source is source]
            streams["receivers"] = np.isin(range(len(rows)), receivers).astype(np.int32)
            self._sending = None
            for index in receivers:
                rows[index].lacks_source = False
        return streams
