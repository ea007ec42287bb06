"""Tables as people save them: CSV with any usual separator, a title or empty rows; JSON; Parquet; Excel."""

import ast
import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from clipsieve.errors import UserError
from clipsieve.io.files import File, locate, parsing
from clipsieve.io.json_layouts import has_image_extension, rows_of_document
from clipsieve.io.limits import MAX_RECORD_BYTES

Row = dict[str, Any]

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
SEPARATORS = ",\t;|"
LINES_SEARCHED = 100  # for the header
ROWS_SAMPLED = 200
TEXT_KEYS = ("raw", "caption", "text")  # of an object that stands for one caption

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED}|None|nan)(?:,\s*|\s+|(?=\])))*\]")


class MissingColumn(UserError):
    pass


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """`File Name`, `file_name` and `filename` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


def as_text(value: object) -> str:
    """A cell as text; empty if it has no value. Of a list, such as an image's captions, the first that has one."""
    if isinstance(value, str):
        return value.rstrip("\0").strip()  # fixed-width exports pad with NUL
    if isinstance(value, list):
        return next(filter(None, map(as_text, value)), "")
    if value is None or value != value:
        return ""
    return value.hex() if isinstance(value, bytes) else str(value)


def as_texts(value: object) -> list[str]:
    """All the texts of a cell that holds one or a list of them."""
    if isinstance(value, str) and "[" not in value:  # most cells, and a table can have millions
        return [text] if (text := as_text(value)) else []
    items = as_list(value)
    if isinstance(value, str) and not all(isinstance(item, str | dict | None) for item in items):
        items = [value]  # such as `[1]`
    texts = (next(filter(None, map(it.get, TEXT_KEYS)), "") if isinstance(it, dict) else it for it in items)
    return list(filter(None, map(as_text, texts)))


def as_list(value: object) -> list:
    """The items of a list, also of one that JSON, Python or NumPy wrote as text. Any other cell is its only item."""
    if isinstance(value, str) and (text := value.strip()).startswith("[") and text.endswith("]"):
        with suppress(ValueError, RecursionError):
            return list(json.loads(text))
        if _PRINTED_LIST.fullmatch(text):  # item by item, as NumPy writes no commas and Python would join them
            with suppress(ValueError, SyntaxError):
                return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
        if text.startswith("[{'"):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return list(ast.literal_eval(text))
    return value if isinstance(value, list) else [value]


def image_path(cell: object) -> str:
    """What an image cell names. Of a list of images, here and in `image_bytes`, the first."""
    path = _image_field(cell, "path")
    return "" if isinstance(path, bytes | dict | list) else as_text(path)


def image_bytes(cell: object) -> bytes:
    """What an image cell holds, alone or as Hugging Face's `{bytes, path}`."""
    content = _image_field(cell, "bytes")
    return content if isinstance(content, bytes) else b""


def _image_field(cell: object, field: str) -> object:
    if isinstance(cell, str) and "[" not in cell:  # most cells
        return cell
    cell = next(filter(None, as_list(cell)), cell if cell == 0 else None)
    return cell.get(field) if isinstance(cell, dict) else cell


class Table(ABC):
    file: File
    columns: list[str]
    has_header = True  # False if `columns` may be a row of data, which no message may quote

    @abstractmethod
    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        """These columns of every row, streamed."""

    @cached_property
    def sample(self) -> dict[str, list[Any]]:
        """The first cells of each column that holds no files."""
        columns = [column for column in dict.fromkeys(self.columns) if column and not self.holds_bytes(column)]
        rows = list(islice(self.rows(columns), ROWS_SAMPLED))
        return {column: [row[column] for row in rows] for column in columns}

    def holds_bytes(self, column: str) -> bool:
        return False

    def few_values(self, columns: Sequence[str], most: int) -> dict[str, set[str]]:
        """The distinct texts in all the rows, of those of `columns` that have at most `most`."""
        values: dict[str, set[str]] = {column: set() for column in columns}
        for row in self.rows(columns) if columns else ():
            for column in list(values):
                values[column].add(as_text(row[column]))
                if len(values[column]) > most:
                    del values[column]
            if not values:
                break
        return values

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
        raise self.missing(purpose, names[0], setting)

    def missing(self, purpose: str, name: str, setting: str | None) -> MissingColumn:
        found = ", ".join(repr(column[:40]) for column in self.columns[:20] if column) or "none"
        found = found if self.has_header else "no header with a usual name"
        advice = f"name one `{name}`" + (f", or set {setting} to its name" if setting else "")
        return MissingColumn(f"{self.file.name} has no {purpose} column (it has {found}); {advice}")


def open_table(file: File, expect: Iterable[str], encoding: str = "utf-8-sig") -> Table:
    """`expect` has the column names that the caller knows; they tell the header from a title above it."""
    if file.suffix == ".parquet":
        return ParquetTable(file)
    if file.suffix in (".xls", ".ods"):
        raise UserError(f"{file.name} is a workbook that is not .xlsx; save the sheet as CSV UTF-8, or as .xlsx")
    expected = {plain(name) for name in expect}
    if file.suffix == ".xlsx":
        from clipsieve.io.workbooks import Workbook  # openpyxl is slow to import

        table: Table = Workbook(file, expected)
    elif file.suffix in (".jsonl", ".ndjson", ".json"):
        table = _JsonTable(file, encoding)
    else:
        table = _SeparatedTable(file, encoding, expected)
    are_words = all(re.fullmatch(r"[^\W\d]*", name) for name in table.columns)
    table.has_header = are_words or not expected.isdisjoint(map(plain, table.columns))
    return table


def header_likeness(cells: Sequence[str], expected: set[str]) -> tuple[int, bool]:
    """The header is the first line with most expected names, and with several cells."""
    return len(expected.intersection(map(plain, cells))), sum(map(bool, cells)) > 1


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

    def holds_bytes(self, column: str) -> bool:
        return any("binary" in str(field.type) for field in self.schema if field.name == column)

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
        self._document = list(self._parsed()) if file.suffix == ".json" else None
        # Of every line, for a `split` or a `patient_id` may be given only where it applies.
        keys = dict.fromkeys(key for record in self._document or self._parsed() for key in record)
        self.columns = list({plain(key): key for key in keys}.values())

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for record in self._document or self._parsed():
            fields = {plain(key): value for key, value in record.items()}
            yield {column: record.get(column, fields.get(plain(column))) for column in columns}

    def _parsed(self) -> Iterator[Row]:
        lines = text_lines(self.file, self._encoding)
        for number, text in enumerate(["".join(lines)] if self.file.suffix == ".json" else lines, 1):
            try:
                value = json.loads(text.lstrip("\ufeff").strip() or "[]")
            except (ValueError, RecursionError) as error:
                where = f"line {number + getattr(error, 'lineno', 1) - 1} of {self.file.name}"
                raise UserError(f"{where} is not JSON ({getattr(error, 'msg', error)}); mend or remove it") from None
            is_document = self.file.suffix == ".json" or isinstance(value, list)
            for record in rows_of_document(value) if is_document else [value]:
                if not isinstance(record, dict):
                    raise UserError(f"line {number} of {self.file.name} holds no object; give each row as {{...}}")
                yield record


class _SeparatedTable(Table):
    def __init__(self, file: File, encoding: str, expected: set[str]) -> None:
        self.file, self._encoding = file, encoding
        csv.field_size_limit(MAX_RECORD_BYTES)
        self._header_line, self._separator, self.columns = 0, ",", []
        best = (-1, False)
        for number, line in enumerate(islice(text_lines(file, encoding), LINES_SEARCHED)):
            for separator in SEPARATORS:
                cells = next(csv.reader([line[: 2**16]], delimiter=separator, skipinitialspace=True))
                cells = [cell.strip() for cell in cells]
                if (likeness := header_likeness(cells, expected)) > best:
                    best, self._header_line, self._separator, self.columns = likeness, number, separator, cells
        self._quoting: Any = csv.QUOTE_MINIMAL
        if self._separator == "\t":  # most tools write TSV without quoting, so a caption may start with a quote
            try:
                for cells in self._reader():
                    self._require_one_row(cells)
            except csv.Error:
                self._quoting = csv.QUOTE_NONE

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        places, reader = {column: self.columns.index(column) for column in columns}, self._reader()
        width, line = len(self.columns), self._header_line + 2
        try:
            for cells in reader:
                if reader.line_num + self._header_line + 1 > line:
                    self._require_one_row(cells)
                cells = [cell.rstrip("\0").strip() for cell in cells] + [""] * (width - len(cells))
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

    def _require_one_row(self, cells: list[str]) -> None:
        """Two stray quotes make one cell of all between them. Its lines then look like rows, each with its name."""
        lines = [line.split(self._separator) for line in self._separator.join(cells).split("\n") if line]
        if len(lines) > 1 and all(len(line) == len(self.columns) for line in lines):
            for column in zip(*lines, strict=True):
                shapes = {re.sub(r"\d+", "0", cell) for cell in column}
                if all(map(has_image_extension, column)) or (len(shapes) == 1 and "0" in shapes.pop()):
                    raise csv.Error(f"it joins {len(lines)} rows")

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
