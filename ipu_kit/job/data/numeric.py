"""Tabular data: a table's columns of numbers as one array of features, kept in temporary files."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ipu_kit.job.data.array_files import Spool
from ipu_kit.job.data.cells import RowReader, is_list, number
from ipu_kit.job.data.splits import ArraySplit, Batch, Rows
from ipu_kit.job.data.tables import Row, Table

_log = logging.getLogger(__name__)


class ColumnSpool(Spool):
    """A column of numbers or of lists of them. Only its end shows whether they are all integers."""

    def __init__(self, table: Table, column: str, *, floats: bool = False) -> None:
        super().__init__(table.key, np.float64)
        self._table, self._column = table, column
        self.dtype: Any = np.float32 if floats else np.int64

    def add(self, block: Sequence[Row], position: int) -> None:
        arrays = []
        for row, cells in block:
            try:
                array = np.asarray(cells[position])
            except ValueError:
                array = np.asarray(None)
            if self.row_shape is None:
                self.row_shape = array.shape
            if array.dtype.kind not in "biuf" or array.shape != self.row_shape:
                raise self._table.error(
                    row,
                    f"the column {self._column!r} must hold numbers of the shape {list(self.row_shape)} in every "
                    "row. An IPU program has fixed shapes: pad or crop its lists.",
                )
            if array.dtype.kind == "f":
                self.dtype = np.float32
            arrays.append(array)
        self.append(np.stack(arrays))


class NumericSplit(ArraySplit):
    """Columns of numbers together make the array `joined`. A column of lists is an array of its own."""

    def __init__(self, reader: RowReader, columns: Sequence[str], decimal: str, joined: str) -> None:
        table, labels = reader.table, reader.labels
        first = next(table.rows(columns), (0, []))[1]
        lists = [position for position, cell in enumerate(first) if is_list(cell)]
        scalars = [position for position in range(len(columns)) if position not in lists]

        def parsed() -> Iterator[Row]:
            for row, cells in table.rows(reader.columns(columns)):
                for position in scalars:
                    value = number(table, row, columns[position], cells[position], decimal)
                    cells[position] = None if math.isnan(value) else value
                yield row, cells

        features = Spool(table.key, np.float32)
        others = {position: ColumnSpool(table, columns[position]) for position in lists}
        names = {position: columns[position] for position in lists}
        if labels:
            others[-1], names[-1] = ColumnSpool(table, labels.column, floats=labels.floats), "labels"
        for block in reader.blocks(parsed()):
            for row, cells in block:
                if empty := [column for column, cell in zip(columns, cells) if cell is None]:
                    raise table.error(
                        row, f"the column {empty[0]!r} is empty. Fill it in, or delete the row."
                    )
            features.append(np.array([[cells[position] for position in scalars] for _, cells in block]))
            for position, spool in others.items():
                spool.add(block, position)
        if not features.rows:
            raise table.error(None, "has no rows with all their cells filled in.")
        if not reader.has_labels(features.rows):
            others.pop(-1, None)
        self._dtypes = {names[position]: spool.dtype for position, spool in others.items()}
        arrays = {names[position]: spool.array() for position, spool in others.items()}
        super().__init__(table.key, {joined: features.array(), **arrays} if scalars else arrays)
        self.summary = {"rows": self.rows, "left_out": len(reader.left_out)}
        for warning in reader.warnings(self.rows):
            _log.warning("%s", warning)

    def take(self, rows: Rows) -> Batch:
        batch = super().take(rows)
        return {name: array.astype(self._dtypes.get(name, array.dtype)) for name, array in batch.items()}
