"""Tables: CSV, TSV, JSON Lines, Parquet and records in memory, read a row at a time so that any size fits."""

from __future__ import annotations

import csv
import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, Generator, List, Tuple

from ipu_kit.errors import ConfigError, near_matches
from ipu_kit.job.user_code import blamed_on, optional_module

Row = Tuple[int, List[Any]]  # its line or number, and its cells

_DELIMITERS = ",;\t|"
_ROWS_LOOKED_AT = 100  # for the header, or for the keys of records
_LONGEST_CELL = 1 << 26


def folded(name: object) -> str:
    """A column's or a label's name, as it is compared."""
    text = " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").casefold().split())
    return text.rstrip(".") or text


def is_blank(cell: Any) -> bool:
    return (
        cell is None
        or (isinstance(cell, str) and not cell.strip())
        or (isinstance(cell, float) and cell != cell)
    )


class Table:
    columns: list[str]
    unit = "row"

    def __init__(self, key: str, name: str) -> None:
        self.key, self._label = key, f"{key}: {name}" if name else key

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        """The cells under `columns`, which are spelt as in `self.columns`. Empty rows are passed over."""
        raise NotImplementedError

    def class_names(self, column: str) -> list[str] | None:
        """What the integers in a column stand for, if the table says so."""
        return None

    def find(self, name: str) -> str | None:
        found = [column for column in self.columns if column == name] or [
            column for column in self.columns if folded(column) == folded(name)
        ]
        if len(found) > 1:
            raise self.error(None, f"has {len(found)} columns called {name!r}. Rename all but one.")
        return found[0] if found else None

    def require(self, name: str, job_key: str) -> str:
        found = self.find(name)
        if found is None:
            known = ", ".join(repr(column[:40]) for column in self.columns[:20] if column) or "none"
            hint = near_matches(name, self.columns)
            raise self.error(None, f"has no column {name!r} for {job_key}. Its columns are {known}.{hint}")
        return found

    def error(self, row: int | None, message: str) -> ConfigError:
        return ConfigError(f"{self._label} {message}" if row is None else f"{self.place(row)}: {message}")

    def place(self, row: int) -> str:
        return f"{self._label}, {self.unit} {row}"


class _TextFile(Table):
    unit = "line"

    def __init__(self, key: str, path: Path, encoding: str) -> None:
        super().__init__(key, str(path))
        self._path, self._encoding = path, encoding

    @contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        try:
            with self._path.open(encoding=self._encoding, errors="surrogateescape") as file:
                yield self._decoded(file)
        except OSError as error:
            raise self.error(None, f"cannot be read: {error.strerror or error}.") from None
        except UnicodeError as error:
            raise self.error(None, f"is not in the encoding {self._encoding}: {error}.") from None

    def _decoded(self, file: IO[str]) -> Iterator[str]:
        for number, line in enumerate(file, 1):
            if "\0" in line or not _is_whole_text(line):
                raise self.error(
                    number,
                    f"the encoding is not {self._encoding}. Save the file as UTF-8, or set data.encoding, "
                    "say to utf-16 or cp1252.",
                )
            yield line.lstrip("\ufeff")


def _is_whole_text(line: str) -> bool:
    with suppress(UnicodeEncodeError):
        line.encode()
        return True
    return False


class _Delimited(_TextFile):
    """The header is the first line that has the `wanted` columns, under whichever delimiter gives them."""

    def __init__(self, key: str, path: Path, encoding: str, wanted: Sequence[str]) -> None:
        super().__init__(key, path, encoding)
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        own = "\t" if path.suffix.lower() == ".tsv" else ","
        headers = [self._header(delimiter, wanted) for delimiter in dict.fromkeys(own + _DELIMITERS)]
        _, self._delimiter, self._header_line, self.columns = max(headers, key=lambda header: header[0])
        if not self.columns:
            raise self.error(None, "is empty.")
        if not wanted and all(_is_number(cell) for cell in self.columns if cell):
            raise self.error(self._header_line, "there is no header. Add a line that names the columns.")
        self._quoted = self._delimiter != "\t" or self._has_sound_quotes()

    def _parsed(
        self, delimiter: str, *, quoted: bool = True, strict: bool = False
    ) -> Generator[Row, None, None]:
        with self._lines() as lines:
            reader = csv.reader(
                # Strict reading would take a space after a closing quote for a fault.
                (line.rstrip(" \n") + "\n" if line.rstrip(" \n").endswith('"') else line for line in lines),
                delimiter=delimiter,
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                skipinitialspace=True,
                strict=strict,
            )
            start = 1
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells):
                        yield start, [cell.strip() for cell in cells]
                    start = reader.line_num + 1
            except csv.Error as error:
                raise self.error(
                    start,
                    f"the quotes do not pair up ({error}). Put the whole cell in quotes, and double those inside it.",
                ) from None

    def _header(self, delimiter: str, wanted: Sequence[str]) -> tuple[tuple[int, ...], str, int, list[str]]:
        """How well the delimiter fits, the delimiter, and the header's line and cells."""
        with closing(self._parsed(delimiter)) as parsed:
            rows = list(islice(parsed, _ROWS_LOOKED_AT))
        names = set(map(folded, wanted))
        hits = [len(names.intersection(map(folded, cells))) for _, cells in rows]
        # A title has fewer cells than the rows have.
        filled = [sum(map(bool, cells)) for _, cells in rows]
        usual = max(Counter(filled).items(), key=lambda item: item[::-1], default=(0, 0))[0]
        fits = [(hit, count >= min(usual, max(2, usual - 1))) for hit, count in zip(hits, filled)]
        if not rows:
            return (0, 0), delimiter, 0, []
        position = fits.index(max(fits))
        return (hits[position], filled[position]), delimiter, *rows[position]

    def _has_sound_quotes(self) -> bool:
        """Spreadsheets quote the cells of a TSV file. Most other programs do not, and a quote is then text."""
        with suppress(ConfigError):
            rows = self._parsed("\t", strict=True)
            return not any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells)
        return False

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        positions = [self.columns.index(column) for column in columns]
        width = max(position for position, name in enumerate(self.columns) if name) + 1
        for line, cells in self._parsed(self._delimiter, quoted=self._quoted, strict=True):
            if line <= self._header_line or cells == self.columns:  # Joined files repeat their header.
                continue
            if len(cells) < width or any(cells[len(self.columns) :]):
                raise self.error(
                    line,
                    f"the row has {len(cells)} cells, and the header in line {self._header_line} has {width}. "
                    f"Put quotes around a cell that holds {self._delimiter!r}, and delete lines that are no rows.",
                )
            yield line, [cells[position] for position in positions]


def _is_number(text: str) -> bool:
    with suppress(ValueError):
        float(text)
        return True
    return False


class _Records(Table):
    """Rows that are mappings. Each may lack a key, or spell it in another letter case."""

    def _records(self) -> Iterator[tuple[int, Any]]:
        raise NotImplementedError

    def _mappings(self) -> Iterator[tuple[int, Mapping[Any, Any]]]:
        for number, record in self._records():
            if not isinstance(record, Mapping):
                raise self.error(
                    number, f"a row must map columns to values, and this is a {type(record).__name__}."
                )
            if not all(map(is_blank, record.values())):
                yield number, record

    def _find_columns(self) -> None:
        spellings: dict[str, list[str]] = {}
        for _, record in islice(self._mappings(), _ROWS_LOOKED_AT):
            for name in record:
                spellings.setdefault(folded(name), [key for key in record if folded(key) == folded(name)])
        self.columns = [str(name) for names in spellings.values() for name in names]
        if not self.columns:
            raise self.error(None, "is empty.")

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for number, record in self._mappings():
            if all(column in record for column in columns):
                yield number, [record[column] for column in columns]
            else:
                cells = {folded(name): cell for name, cell in record.items()}
                yield number, [cells.get(folded(column)) for column in columns]


class _JsonLines(_Records, _TextFile):
    """One object on each line, or else one array of them, which is read whole."""

    def __init__(self, key: str, path: Path, encoding: str) -> None:
        super().__init__(key, path, encoding)
        self._find_columns()

    def _records(self) -> Iterator[tuple[int, Any]]:
        with self._lines() as lines:
            is_first = True
            for number, line in enumerate(lines, 1):
                if is_first and line.lstrip().startswith("["):
                    records = self._parse(line + "".join(lines), number)
                    self.unit = "row"
                    yield from enumerate(records, 1)
                elif line.strip():
                    is_first = False
                    yield number, self._parse(line.rstrip(), number)

    def _parse(self, text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.error(
                line + getattr(error, "lineno", 1) - 1,
                f"not valid JSON: {getattr(error, 'msg', error)}. Write one whole object on each line.",
            ) from None


class _PlainText(_TextFile):
    columns = ["text"]

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        with self._lines() as lines:
            yield from ((number, [line.rstrip("\n")]) for number, line in enumerate(lines, 1) if line.strip())


class _Parquet(Table):
    def __init__(self, key: str, path: Path) -> None:
        super().__init__(key, str(path))
        self._path = path
        with self._opened() as file:
            self._schema = file.schema_arrow
        indices = (self._schema.pandas_metadata or {}).get("index_columns", ())
        self.columns = [
            name for name in self._schema.names if not (name in indices and name.startswith("__"))
        ]

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        arrow, parquet = (
            optional_module(name, self._label, "data") for name in ("pyarrow", "pyarrow.parquet")
        )
        try:
            with self._path.open("rb") as file:
                yield parquet.ParquetFile(file, buffer_size=1 << 20)
        except (OSError, arrow.ArrowException) as error:
            raise self.error(None, f"cannot be read as Parquet: {error}") from None

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        with self._opened() as file:
            batches = file.iter_batches(1024, columns=list(dict.fromkeys(columns)), use_threads=False)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield number, [record[column] for column in columns]

    def class_names(self, column: str) -> list[str] | None:
        """As the `datasets` library writes them."""
        with suppress(KeyError, TypeError, ValueError):
            return json.loads(self._schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return None


class FactoryTable(_Records):
    """What a factory returns: a Hugging Face Dataset, a DataFrame, a dict of columns, or any iterable of dicts."""

    def __init__(self, key: str, content: Any, remake: Callable[[], Any]) -> None:
        super().__init__(key, "")
        self._content, self._remake = content, remake
        self._find_columns()

    def _records(self) -> Iterator[tuple[int, Any]]:
        content = self._remake() if isinstance(self._content, Iterator) else self._content
        with blamed_on(f"{self.key}: reading the rows"):
            records: Iterable[Any] = content
            if hasattr(content, "keys"):
                names = list(content.keys())
                if len({len(content[name]) for name in names}) > 1:
                    raise self.error(None, "has columns of different lengths.")
                records = (dict(zip(names, cells)) for cells in zip(*(content[name] for name in names)))
            yield from enumerate(records, 1)

    def class_names(self, column: str) -> list[str] | None:
        features = getattr(self._content, "features", None)
        return getattr(features.get(column), "names", None) if isinstance(features, Mapping) else None


def open_table(key: str, path: Path, wanted: Sequence[str], encoding: str) -> Table | None:
    """None if the file's name is not a table's. `wanted` are the columns that the job names."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _Delimited(key, path, encoding, wanted)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _JsonLines(key, path, encoding)
    if suffix == ".txt":
        return _PlainText(key, path, encoding)
    if suffix == ".parquet":
        return _Parquet(key, path)
    if suffix in (".xls", ".xlsx", ".ods", ".numbers"):
        raise ConfigError(f"{key}: {path} is a spreadsheet. Save it as CSV, in UTF-8.")
    return None
