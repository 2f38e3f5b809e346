"""Cell parsing: a table's cells as numbers and labels, with an error that names the line where one is neither."""

from __future__ import annotations

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from ipu_kit.errors import near_matches
from ipu_kit.graph.losses import IGNORED_LABEL
from ipu_kit.job.data.tables import Row, Table, folded, is_blank
from ipu_kit.job.schema import Data

LABEL_NAMES = ("labels", "label", "targets", "target", "y")

_log = logging.getLogger(__name__)
_NUMBERS = {
    mark: re.compile(rf"[-+]?(\d+([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?\Z", re.ASCII) for mark in ".,"
}
_FORMATTED_NUMBER = re.compile(r"[-+]?\d[\d.,' \u00a0\u202f]*[.,]\d+([eE][-+]?\d+)?\Z")
_MISSING = ("na", "n/a", "#n/a", "nan", "null")
_ROWS_IN_A_BLOCK = 512
_MOST_CLASSES = 100_000
_ROWS_OF_A_COMMON_CLASS = 10


def is_list(cell: Any) -> bool:
    return isinstance(cell, (list, tuple)) or getattr(cell, "ndim", 0) > 0


def as_number(cell: Any, decimal: str) -> float | None:
    if not isinstance(cell, str):
        return float(cell) if hasattr(cell, "__float__") else None
    text = cell.strip().replace("\u2212", "-")
    return float(text.replace(",", ".")) if _NUMBERS[decimal].match(text) else None


def number(table: Table, row: int, column: str, cell: Any, decimal: str) -> float:
    """NaN for a missing value."""
    value = as_number(cell, decimal)
    if value is not None:
        return value
    word = folded(cell)
    if is_blank(cell) or word in _MISSING:
        return math.nan
    if word in ("true", "false"):
        return float(word == "true")
    fix = "Correct it, or name the columns to use in data.features. For text, set data.text."
    if _FORMATTED_NUMBER.match(word):
        fix = (
            "Write it without thousands separators; data.decimal says whether '.' or ',' is the decimal mark."
        )
    raise table.error(row, f"the column {column!r} holds {str(cell)[:40]!r}, which is no number. {fix}")


def label_column(table: Table, section: Data, *, needed: bool) -> str | None:
    if section.label is not None:
        return table.require(section.label, "data.label") if needed else table.find(section.label)
    found = (table.find(name) for name in LABEL_NAMES if folded(name) not in map(folded, section.inputs))
    return next(filter(None, found), None)


@dataclass
class LabelSurvey:
    """What a label column holds: words, integers below `classes`, or other numbers, `width` to a row."""

    words: list[str] = field(default_factory=list)
    classes: int = 0
    width: int = 0


def survey_labels(table: Table, column: str, decimal: str) -> LabelSurvey:
    names = table.class_names(column)
    if names:
        return LabelSurvey(words=list(names))
    spellings: Counter[str] = Counter()
    first: dict[bool, tuple[int, Any]] = {}  # of a word, and of a number
    largest, all_whole = 0.0, True
    for row, (cell,) in table.rows([column]):
        if is_list(cell):
            return LabelSurvey(width=len(cell))
        if is_blank(cell):
            continue
        value = None if isinstance(cell, (bool, np.bool_)) else as_number(cell, decimal)
        if value is not None:
            largest, all_whole = max(largest, value), all_whole and value.is_integer()
        elif _FORMATTED_NUMBER.match(str(cell).strip()):
            number(table, row, column, cell, decimal)
        else:
            spellings[str(cell).strip()] += 1
        if folded(cell) not in _MISSING:
            first.setdefault(value is None, (row, cell))
        if len(spellings) > _MOST_CLASSES:
            raise table.error(None, f"has over {_MOST_CLASSES:,} labels in {column!r}. Is data.label right?")
    if len(first) == 2:
        (row, cell), (_, other) = sorted(first.values(), key=lambda found: found[0], reverse=True)
        raise table.error(
            row,
            f"the label {cell!r} follows {other!r}: the column {column!r} mixes numbers and words. Correct it, "
            "or list the classes in data.labels.",
        )
    if True in first:
        usual = {folded(word): word for word, _ in reversed(spellings.most_common())}
        _warn_of_slips(table, spellings, usual)
        return LabelSurvey(words=[usual[word] for word in sorted(usual)])
    return (
        LabelSurvey(classes=int(largest) + 1)
        if all_whole and largest < _MOST_CLASSES
        else LabelSurvey(width=1)
    )


def _warn_of_slips(table: Table, spellings: Counter[str], usual: Mapping[str, str]) -> None:
    merged = [word for word in spellings if word != usual[folded(word)]]
    if merged:
        _log.warning(
            "%s: the label %r counts as %r. If they are two classes, list all classes in data.labels",
            *(table.key, merged[0], usual[folded(merged[0])]),
        )
    rare = [word for word in usual.values() if spellings[word] == 1]
    if rare and max(spellings.values()) >= _ROWS_OF_A_COMMON_CLASS:
        _log.warning("%s: only one row has the label %r. If that is a slip, correct it", table.key, rare[0])


class LabelReader:
    """Turns a label cell into a class's number, or into a float."""

    def __init__(self, table: Table, column: str, section: Data, *, floats: bool) -> None:
        self._table, self._decimal, self._names = table, section.decimal, section.class_names
        self.column, self.floats = column, floats
        self._numbers = {self._key(name): position for position, name in enumerate(self._names)}
        self._exact = {name: position for position, name in enumerate(self._names)}
        self._own_names = table.class_names(column) if self._names else None

    def _key(self, cell: Any) -> str | float:
        value = None if isinstance(cell, (bool, np.bool_)) else as_number(cell, self._decimal)
        return folded(cell) if value is None else value

    def read(self, row: int, cell: Any) -> Any:
        """None if the row has no label."""
        if is_list(cell) or is_blank(cell):
            return cell if is_list(cell) else None
        if self._names:
            return self._class_of(row, cell)
        if as_number(cell, self._decimal) is None and folded(cell) not in _MISSING:
            message = (
                f"the label {cell!r} is a word, and the job's are numbers. List the classes in data.labels."
            )
            raise self._table.error(row, message)
        value = number(self._table, row, self.column, cell, self._decimal)
        if not (math.isnan(value) or self.floats or value.is_integer()):
            raise self._table.error(
                row, f"the label {cell!r} is no class's number. For regression set `loss: mse`."
            )
        return None if math.isnan(value) else value if self.floats else int(value)

    def _class_of(self, row: int, cell: Any) -> int | None:
        if isinstance(cell, str) and cell in self._exact:
            return self._exact[cell]
        key = self._key(cell)
        if self._own_names and isinstance(key, float):
            if not 0 <= key < len(self._own_names):  # `datasets` marks an unlabelled row with -1.
                return None
            key = self._key(self._own_names[int(key)])
        if key in self._numbers:
            return self._numbers[key]
        has_numbers = any(isinstance(name, float) for name in self._numbers)
        if isinstance(key, float) and not has_numbers and key in range(len(self._names)):
            return int(key)
        raise self._table.error(
            row,
            f"the label {cell!r} is not one of {', '.join(self._names[:20])}.{near_matches(cell, self._names)} "
            "Correct it, or list all classes in data.labels.",
        )


class RowReader:
    """Reads rows as their inputs and then their label, and counts those that lack something.

    Training leaves such rows out. Elsewhere every row stays, so that results line up with the file.
    """

    def __init__(self, table: Table, labels: LabelReader | None, *, training: bool) -> None:
        self.table, self.labels, self._training = table, labels, training
        self.left_out: list[int] = []
        self.unlabelled: list[int] = []

    def blocks(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """`rows` have None for a missing input. Their last cell is the label, if there is a label column."""
        kept = filter(None, map(self._checked, rows))
        return iter(lambda: list(islice(kept, _ROWS_IN_A_BLOCK)), [])

    def columns(self, inputs: Sequence[str]) -> list[str]:
        return [*inputs, self.labels.column] if self.labels else list(inputs)

    def _checked(self, row: Row) -> Row | None:
        line, cells = row
        if self.labels:
            cells[-1] = self.labels.read(line, cells[-1])
        if self._training and any(cell is None for cell in cells):
            self.left_out.append(line)
            return None
        if self.labels and cells[-1] is None:
            self.unlabelled.append(line)
            cells[-1] = IGNORED_LABEL
        return row

    def has_labels(self, rows: int) -> bool:
        if self.labels and self.labels.floats and 0 < len(self.unlabelled) < rows:
            raise self.table.error(self.unlabelled[0], "the row has no label. Fill it in, or delete the row.")
        return self.labels is not None and len(self.unlabelled) < rows

    def warnings(self, rows: int) -> Iterator[str]:
        if self.left_out:
            yield self._about(self.left_out, "left out for an empty cell")
        if 0 < len(self.unlabelled) < rows:
            yield self._about(self.unlabelled, "left out of the metrics for an empty label")

    def _about(self, lines: Sequence[int], what: str) -> str:
        more = f"and {len(lines) - 1:,} more are" if len(lines) > 1 else "is"
        return f"{self.table.place(lines[0])} {more} {what}"
