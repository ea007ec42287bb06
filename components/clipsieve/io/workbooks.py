"""Excel workbooks as tables."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence

import openpyxl

from clipsieve.errors import UserError
from clipsieve.io.files import File
from clipsieve.io.limits import MAX_WORKBOOK_BYTES
from clipsieve.io.tables import LINES_SEARCHED, Row, Table, as_text, header_likeness

SHEET_COLUMN = "sheet name"

warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which we do not read


class Workbook(Table):
    """The sheet whose header has most of the expected names, and the sheets with the same header.

    Their names are one more column, since sheets are often called after splits or classes.
    """

    def __init__(self, file: File, expected: set[str]) -> None:
        self.file, sheets = file, {}
        for title, rows in _read_sheets(file).items():
            start = max(range(len(rows[:LINES_SEARCHED])), key=lambda line: header_likeness(rows[line], expected))
            sheets[title] = rows[start], rows[start + 1 :]
        header = max((cells for cells, _ in sheets.values()), key=lambda it: header_likeness(it, expected), default=[])
        self._sheets = {title: sheet for title, sheet in sheets.items() if _named(sheet[0]) == _named(header)}
        for title in sheets.keys() - self._sheets.keys():
            if header_likeness(sheets[title][0], expected) == header_likeness(header, expected) >= (2, True):
                raise UserError(
                    f"the sheets {next(iter(self._sheets))!r} and {title!r} of {file.name} have unlike columns; "
                    "save the one to read as a file of its own"
                )
        self.columns = [*header, SHEET_COLUMN] if len(self._sheets) > 1 else header

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for title, (header, rows) in self._sheets.items():
            for cells in rows:
                row = {SHEET_COLUMN: title} | dict(zip(header, cells, strict=False))
                yield {column: row.get(column, "") for column in columns}


def _named(header: list[str]) -> set[str]:
    return set(filter(None, header))


def _read_sheets(file: File) -> dict[str, list[list[str]]]:
    """The visible sheets that are not empty, without their empty rows."""
    sheets = {}
    try:
        if sum(entry.file_size for entry in zipfile.ZipFile(file.open()).infolist()) > MAX_WORKBOOK_BYTES:
            raise UserError(f"{file.name} unpacks to over {MAX_WORKBOOK_BYTES:,} bytes; save the sheet as CSV UTF-8")
        for sheet in openpyxl.load_workbook(file.open(), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs write wrong ones
            rows = [list(map(as_text, cells)) for cells in sheet.values if any(map(as_text, cells))]
            if rows and sheet.sheet_state == "visible":
                sheets[sheet.title] = rows
    except (zipfile.BadZipFile, OSError, KeyError, ValueError, TypeError, SyntaxError):
        raise UserError(f"{file.name} is damaged, locked or no workbook; save the sheet as CSV UTF-8") from None
    return sheets
