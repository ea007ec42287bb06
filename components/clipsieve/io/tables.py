"""Tables as people save them: CSV with any usual separator, a title or empty rows; JSON Lines; JSON; Parquet."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from clipsieve.errors import UserError
from clipsieve.io.files import File, locate, parsing
from clipsieve.io.limits import MAX_RECORD_BYTES

Row = dict[str, Any]

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
SEPARATORS = ",\t;|"
LINES_SEARCHED = 100  # for the header, or for the fields of JSON Lines


class MissingColumn(UserError):
    pass


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """`File Name`, `file_name` and `filename` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


def as_text(value: object) -> str:
    """A cell as text; empty if it has no value. Of a list, such as an image's captions, the first that has one."""
    if isinstance(value, list):
        return next(filter(None, map(as_text, value)), "")
    if value is None or value != value:
        return ""
    # Fixed-width exports pad with NUL.
    return value.hex() if isinstance(value, bytes) else str(value).rstrip("\0").strip()


def as_texts(value: object) -> list[str]:
    """All the texts of a cell that holds one or a list of them."""
    return list(filter(None, map(as_text, value if isinstance(value, list) else [value])))


def image_path(cell: object) -> str:
    """What an image cell names. Of a list of images, here and in `image_bytes`, the first."""
    path = _image_field(cell, "path")
    return "" if isinstance(path, bytes | dict | list) else as_text(path)


def image_bytes(cell: object) -> bytes:
    """What an image cell holds, alone or as Hugging Face's `{bytes, path}`."""
    content = _image_field(cell, "bytes")
    return content if isinstance(content, bytes) else b""


def _image_field(cell: object, field: str) -> object:
    cell = next(filter(None, cell), None) if isinstance(cell, list) else cell
    return cell.get(field) if isinstance(cell, dict) else cell


class Table(ABC):
    file: File
    columns: list[str]
    has_header = True  # False if `columns` may be a row of data, which no message may quote

    @abstractmethod
    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        """These columns of every row, streamed."""

    def column(self, *names: str) -> str | None:
        """The first of `names` that the table has, as the table spells it."""
        for name in names:
            exact = [column for column in self.columns if column == name]
            matches = exact or [column for column in self.columns if plain(column) == plain(name)]
            if len(matches) > 1:
                raise UserError(f"{self.file.name} has {len(matches)} columns called {name}; rename all but one")
            if matches:
                return matches[0]
        return None

    def require(self, purpose: str, *names: str, setting: str | None = None) -> str:
        if column := self.column(*names):
            return column
        found = ", ".join(repr(name[:40]) for name in self.columns[:20] if name) or "none"
        found = found if self.has_header else "no header with a usual name"
        advice = f"name one `{names[0]}`" + (f", or set {setting} to its name" if setting else "")
        raise MissingColumn(f"{self.file.name} has no {purpose} column (it has {found}); {advice}")


def open_table(file: File, expect: Iterable[str], encoding: str = "utf-8-sig") -> Table:
    """`expect` has the column names that the caller knows; they tell the header from a title above it."""
    if file.suffix == ".parquet":
        return ParquetTable(file)
    if file.suffix in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{file.name} is a workbook; save the sheet as CSV UTF-8")
    expected, is_json = {plain(name) for name in expect}, file.suffix in (".jsonl", ".ndjson", ".json")
    table = _JsonTable(file, encoding) if is_json else _SeparatedTable(file, encoding, expected)
    are_words = all(re.fullmatch(r"[^\W\d]*", name) for name in table.columns)
    table.has_header = are_words or not expected.isdisjoint(map(plain, table.columns))
    return table


def read_rows(path: Path) -> list[Row]:
    """All of a small table."""
    table = open_table(locate(path), expect=())
    return list(table.rows(table.columns))


class ParquetTable(Table):
    def __init__(self, file: File) -> None:
        self.file = file
        reader = self._reader()
        self.schema, self.metadata = reader.schema_arrow, reader.metadata
        self.columns = self.schema.names

    def rows(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Iterator[Row]:
        for batch in self.batches(columns, groups):
            with parsing(self.file):
                rows = batch.to_pylist()
            yield from rows

    def batches(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Iterator[Any]:
        with parsing(self.file):
            # Few rows at a time, as a cell can be an image. Arrow's threads must not call back into Python.
            yield from self._reader().iter_batches(64, groups, list(dict.fromkeys(columns)), use_threads=False)

    def _reader(self) -> Any:
        import pyarrow.parquet as pq

        with parsing(self.file):
            return pq.ParquetFile(self.file.open(), buffer_size=2**20, pre_buffer=False)


class _JsonTable(Table):
    def __init__(self, file: File, encoding: str) -> None:
        self.file, self._encoding = file, encoding
        keys = (key for record in islice(self._records(), LINES_SEARCHED) for key in record)
        self.columns = list({plain(key): key for key in keys}.values())

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for record in self._records():
            fields = {plain(key): value for key, value in record.items()}
            yield {column: record.get(column, fields.get(plain(column))) for column in columns}

    def _records(self) -> Iterator[Row]:
        lines = text_lines(self.file, self._encoding)
        for number, text in enumerate(["".join(lines)] if self.file.suffix == ".json" else lines, 1):
            try:
                value = json.loads(text.lstrip("\ufeff").strip() or "[]")
            except (ValueError, RecursionError) as error:
                where = f"line {number + getattr(error, 'lineno', 1) - 1} of {self.file.name}"
                raise UserError(f"{where} is not JSON ({getattr(error, 'msg', error)}); mend or remove it") from None
            for record in value if isinstance(value, list) else [value]:
                if not isinstance(record, dict):
                    raise UserError(f"line {number} of {self.file.name} holds no object; give each row as {{...}}")
                yield record


class _SeparatedTable(Table):
    def __init__(self, file: File, encoding: str, expected: set[str]) -> None:
        self.file, self._encoding = file, encoding
        csv.field_size_limit(MAX_RECORD_BYTES)
        self._header_line, self._separator, self.columns = 0, ",", []
        best = (-1, False)  # the header is the first line with most expected names, and with several cells
        for number, line in enumerate(islice(text_lines(file, encoding), LINES_SEARCHED)):
            for separator in SEPARATORS:
                cells = next(csv.reader([line[: 2**16]], delimiter=separator, skipinitialspace=True))
                cells = [cell.strip() for cell in cells]
                likeness = len(expected.intersection(map(plain, cells))), sum(map(bool, cells)) > 1
                if likeness > best:
                    best, self._header_line, self._separator, self.columns = likeness, number, separator, cells
        self._quoting: Any = csv.QUOTE_MINIMAL
        if self._separator == "\t":  # most tools write TSV without quoting, so a caption may start with a quote
            try:
                deque(self._reader(), maxlen=0)
            except csv.Error:
                self._quoting = csv.QUOTE_NONE

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        places, reader = {column: self.columns.index(column) for column in columns}, self._reader()
        width, line = len(self.columns), self._header_line + 2
        try:
            for cells in reader:
                cells = [as_text(cell) for cell in cells] + [""] * (width - len(cells))
                if any(cells[width:]):
                    raise UserError(
                        f"line {line} of {self.file.name} has {len(cells)} cells under {width} headings; "
                        f"put text that holds {self._separator!r} in double quotes"
                    )
                if any(cells) and cells != self.columns:  # joined files repeat the header
                    yield {column: cells[place] for column, place in places.items()}
                line = self._header_line + reader.line_num + 2
        except csv.Error as error:
            raise UserError(
                f"line {line} of {self.file.name} has a stray quote ({error}); "
                'put the whole cell in double quotes, and write "" for a quote within it'
            ) from None

    def _reader(self) -> Any:
        lines = islice(text_lines(self.file, self._encoding), self._header_line + 1, None)
        return csv.reader(lines, delimiter=self._separator, quoting=self._quoting, skipinitialspace=True, strict=True)


def text_lines(file: File, encoding: str) -> Iterator[str]:
    text = io.TextIOWrapper(file.open(), encoding)
    with parsing(file):
        try:
            while line := text.readline(MAX_RECORD_BYTES):
                if len(line) == MAX_RECORD_BYTES and file.suffix != ".json":
                    raise UserError(f"{file.name} has a line of over {MAX_RECORD_BYTES:,} characters; remove it")
                yield line
        except UnicodeError:
            raise UserError(
                f"{file.name} is not {encoding.removesuffix('-sig').upper()} text; save it as UTF-8, "
                "or give its `encoding` in the settings (Excel writes cp1252, or utf-16 for Unicode Text)"
            ) from None
