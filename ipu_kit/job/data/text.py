"""Text data: a table's texts, tokenised once into temporary files, and padded or packed as rows are taken."""

from __future__ import annotations

import logging
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np

from ipu_kit.graph.losses import IGNORED_LABEL
from ipu_kit.job.data.array_files import Spool
from ipu_kit.job.data.cells import RowReader, is_list
from ipu_kit.job.data.numeric import ColumnSpool
from ipu_kit.job.data.splits import Batch, Rows, Split
from ipu_kit.job.data.tables import Row, is_blank
from ipu_kit.job.user_code import blamed_on

_log = logging.getLogger(__name__)
_LENGTH_STEP = 8
_DEFAULT_PACK = 512


@dataclass(frozen=True)
class TextFormat:
    """How a model wants its texts."""

    tokenizer: Any
    # What the labels are: a table's, the text's own tokens as they are or one step ahead, or another text's.
    task: Literal["classes", "language", "next_token", "seq2seq"]
    longest: int
    length: int | None  # None is whatever a split needs, up to `longest`
    ids_name: str
    takes_mask: bool
    takes_types: bool

    @property
    def labels_are_tokens(self) -> bool:
        return self.task in ("language", "next_token")

    def example(self, rows: int, length: int) -> Batch:
        """Made-up rows of unequal length, so that no shortcut for batches without padding is compiled in."""
        ids = np.full((rows, length), self.tokenizer.pad_token_id, np.int64)
        mask = np.zeros_like(ids)
        for row in range(rows):
            own = self.tokenizer(" ".join("a" * (1 + row % 2)))["input_ids"][:length]
            ids[row, : len(own)], mask[row, : max(len(own), 1)] = own, 1
        return {
            self.ids_name: ids,
            **({"token_type_ids": np.zeros_like(ids)} if self.takes_types else {}),
            **({"attention_mask": mask} if self.takes_mask else {}),
        }


class _Sequences:
    """Lists of token ids, end to end in a file."""

    def __init__(self, key: str) -> None:
        self._spool, self._lengths = Spool(key, np.int32), array("i")

    def extend(self, sequences: Sequence[Sequence[int]]) -> None:
        self._lengths.extend(map(len, sequences))
        self._spool.append(np.fromiter(chain.from_iterable(sequences), np.int32))

    def finish(self) -> None:
        self.lengths, self._tokens = np.frombuffer(self._lengths, np.intc), self._spool.array()
        self._ends = np.cumsum(self.lengths, dtype=np.int64)

    def at(self, texts: np.ndarray, positions: np.ndarray, present: np.ndarray, padding: int) -> np.ndarray:
        """The token at each of `positions` in each of `texts`, which broadcast to the shape of `present`."""
        tokens = np.full(present.shape, padding, np.int64)
        tokens[present] = self._tokens[(self._ends[texts] - self.lengths[texts] + positions)[present]]
        return tokens


class Texts:
    """The tokens and labels of a table. `columns` are one text or a pair, and then a seq2seq model's target."""

    def __init__(self, reader: RowReader, columns: Sequence[str], form: TextFormat) -> None:
        table, self._reader, self.form, self.key = reader.table, reader, form, reader.table.key
        has_target = form.task == "seq2seq" and len(columns) == 2
        self.ids, self.cut = _Sequences(self.key), 0
        self.types = (
            _Sequences(self.key) if form.takes_types and len(columns) == 2 and not has_target else None
        )
        self.targets = _Sequences(self.key) if has_target else None
        labels = reader.labels and ColumnSpool(table, reader.labels.column, floats=reader.labels.floats)
        self.count = 0
        for block in reader.blocks(self._rows(columns)):
            texts = [[cells[position] or "" for _, cells in block] for position in range(len(columns))]
            cut: set[int] = set()
            if self.targets:
                encoded, cut = self._encode({"text_target": texts.pop()})
                self.targets.extend(encoded["input_ids"])
            encoded, also_cut = self._encode(dict(zip(("text", "text_pair"), texts)))
            self.ids.extend(encoded["input_ids"])
            if self.types:
                self.types.extend(encoded["token_type_ids"])
            if labels:
                labels.add(block, -1)
            self.count, self.cut = self.count + len(block), self.cut + len(cut | also_cut)
        if not self.count:
            raise table.error(None, "has no rows with all their cells filled in.")
        for sequences in filter(None, (self.ids, self.types, self.targets)):
            sequences.finish()
        self._labels = (labels.array(), labels.dtype) if labels and reader.has_labels(self.count) else None

    def _rows(self, columns: Sequence[str]) -> Iterator[Row]:
        table = self._reader.table
        for row, cells in table.rows(self._reader.columns(columns)):
            for position, column in enumerate(columns):
                if is_list(cells[position]) or isinstance(cells[position], (dict, bytes)):
                    raise table.error(
                        row, f"the column {column!r} holds a {type(cells[position]).__name__}, not text."
                    )
                cells[position] = None if is_blank(cells[position]) else str(cells[position])
            yield row, cells

    def _encode(self, texts: dict[str, list[str]]) -> tuple[dict[str, list[list[int]]], set[int]]:
        """The tokens, and which rows were cut."""
        form, tokenizer = self.form, self.form.tokenizer
        limit = form.length or form.longest
        options = {
            "verbose": False,
            "return_attention_mask": False,
            "return_token_type_ids": bool(self.types),
        }
        with blamed_on(f"{self.key}: the tokenizer"):
            encoded = dict(tokenizer(**texts, **options))
            cut = [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) > limit]
            if cut:  # The tokenizer knows which text of a pair to shorten, and which special tokens to keep.
                long = {name: [values[row] for row in cut] for name, values in texts.items()}
                for name, values in tokenizer(**long, **options, truncation=True, max_length=limit).items():
                    for row, value in zip(cut, values):
                        encoded[name][row] = value
        end = tokenizer.eos_token_id if form.labels_are_tokens else None
        for ids in encoded["input_ids"]:
            if end is not None and len(ids) < limit and ids[-1:] != [end]:
                ids.append(end)  # So that the model learns where a text ends.
            elif not ids:
                ids.append(tokenizer.pad_token_id)
        return encoded, set(cut)

    def labels(self, texts: np.ndarray) -> np.ndarray | None:
        return self._labels and self._labels[0][texts].astype(self._labels[1])

    def width(self, sequences: _Sequences) -> int:
        rounded = -(-int(sequences.lengths.max()) // _LENGTH_STEP) * _LENGTH_STEP
        return self.form.length or min(rounded, self.form.longest)

    def inputs(self, texts: np.ndarray, positions: np.ndarray, present: np.ndarray) -> Batch:
        """The tokens at `positions` of `texts`, with the labels of a language model."""
        form = self.form
        batch = {form.ids_name: self.ids.at(texts, positions, present, form.tokenizer.pad_token_id)}
        if self.types:
            batch["token_type_ids"] = self.types.at(texts, positions, present, 0)
        if form.task == "language":  # The model shifts them, and must not predict a text from the one before.
            batch["labels"] = np.where(present & (positions > 0), batch[form.ids_name], IGNORED_LABEL)
        elif form.task == "next_token":
            has_next = present & (positions + 1 < self.ids.lengths[texts])
            batch["labels"] = self.ids.at(texts, positions + 1, has_next, IGNORED_LABEL)
        return batch

    def report(self, rows: int, width: int) -> dict[str, Any]:
        padding = 1 - int(self.ids.lengths.sum(dtype=np.int64)) / (rows * width)
        _log.info(
            "%s: %s texts in %s rows of %d tokens, %.1f%% of them padding",
            *(self.key, f"{self.count:,}", f"{rows:,}", width, 100 * padding),
        )
        if self.cut:
            limit = self.form.length or self.form.longest
            _log.warning(
                "%s: %s of %s texts are cut to %d tokens", self.key, f"{self.cut:,}", f"{self.count:,}", limit
            )
        for warning in self._reader.warnings(self.count):
            _log.warning("%s", warning)
        counts = {"texts": self.count, "cut": self.cut, "left_out": len(self._reader.left_out)}
        return {"rows": rows, **counts, "length": width, "padding": round(padding, 4)}


class _TokenSplit(Split):
    is_cheap_to_read = True

    def __init__(self, texts: Texts, rows: int, width: int) -> None:
        super().__init__(texts.key, rows)
        self.texts, self._width = texts, width
        # Taking rows needs index arrays of several times their size.
        self.row_bytes = 8 * sum(values.nbytes for values in self.example(1).values())
        self.summary = texts.report(rows, width)


class PaddedSplit(_TokenSplit):
    """One text to a row."""

    def __init__(self, texts: Texts) -> None:
        self._target_width = texts.width(texts.targets) if texts.targets else 0
        super().__init__(texts, texts.count, texts.width(texts.ids))

    def take(self, rows: Rows) -> Batch:
        texts, chosen, positions = self.texts, rows.indices[:, None], np.arange(self._width)
        present = positions < texts.ids.lengths[chosen]
        batch = texts.inputs(chosen, positions, present)
        labels = batch.pop("labels", texts.labels(rows.indices))
        if texts.form.takes_mask:
            batch["attention_mask"] = present.astype(np.int64)
        if texts.targets:
            positions = np.arange(self._target_width)
            labels = texts.targets.at(
                chosen, positions, positions < texts.targets.lengths[chosen], IGNORED_LABEL
            )
        return batch if labels is None else {**batch, "labels": labels}


class PackedSplit(_TokenSplit):
    """Several whole texts to a row. `segment_ids` numbers them from 1, and a classifier has a label for each."""

    def __init__(self, texts: Texts, seed: int) -> None:
        form = texts.form
        width = form.length or max(min(_DEFAULT_PACK, form.longest), texts.width(texts.ids))
        self.members, self._starts = pack(texts.ids.lengths, width, seed)
        self.slots = int(np.diff(self._starts).max())
        super().__init__(texts, len(self._starts) - 1, width)

    def take(self, rows: Rows) -> Batch:
        shape = (len(rows.indices), self._width)
        chosen, positions, segments = (np.zeros(shape, np.int64) for _ in range(3))
        slots = np.full((shape[0], self.slots), -1)
        for row, index in enumerate(rows.indices):
            members = self.members[self._starts[index] : self._starts[index + 1]]
            lengths = self.texts.ids.lengths[members]
            segment = np.repeat(np.arange(len(members)), lengths)
            used = len(segment)
            chosen[row, :used], segments[row, :used] = members[segment], segment + 1
            positions[row, :used] = np.arange(used) - (np.cumsum(lengths) - lengths)[segment]
            slots[row, : len(members)] = members
        batch = {"segment_ids": segments, "position_ids": positions}
        batch.update(self.texts.inputs(chosen, positions, segments > 0))
        labels = self.texts.labels(np.maximum(slots, 0))
        if labels is not None:
            labels[slots < 0] = IGNORED_LABEL
            batch["labels"] = labels
        return batch


def pack(lengths: np.ndarray, width: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The texts' numbers row by row, and where each row starts in them."""
    # Shuffled first, so that a file sorted by label does not give rows of one label.
    shuffled = np.random.RandomState(np.random.SeedSequence(seed).generate_state(4)).permutation(len(lengths))
    by_length = shuffled[np.argsort(lengths[shuffled], kind="stable")]
    left = np.bincount(lengths).tolist()
    firsts = (np.cumsum(left) - left).tolist()
    members, starts = array("q"), array("q", [0])
    sizes = [size for size, count in enumerate(left) if count][::-1]
    while sizes := [size for size in sizes if left[size]]:
        row = _fullest_row(sizes, left, width)
        for _ in range(min(left[size] // count for size, count in Counter(row).items())):
            for size in row:
                left[size] -= 1
                members.append(by_length[firsts[size] + left[size]])
            starts.append(len(members))
    return np.frombuffer(members, np.int64), np.frombuffer(starts, np.int64)


def _fullest_row(sizes: Sequence[int], left: Sequence[int], width: int) -> list[int]:
    """The longest of `sizes`, which descend, and those that best fill the rest: a subset sum, with sums as bits."""
    room = width - sizes[0]
    offers = (size for size in sizes for _ in range(min(left[size] - (size == sizes[0]), room // size)))
    sums, steps = 1, []
    for size in offers:
        steps.append((size, sums))
        sums |= (sums << size) & ((2 << room) - 1)
        if sums >> room:
            break
    row, total = [sizes[0]], sums.bit_length() - 1
    for size, before in reversed(steps):
        if not before >> total & 1:
            row.append(size)
            total -= size
    return row
