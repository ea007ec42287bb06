"""Writes a table for people to open, in the format that its name says. In a spreadsheet, text stays text."""

import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.store.artifacts import replacing

SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl")

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet would run as a formula, or save back as another number, a date or a truth value. An apostrophe
# before such text prevents that. One that is there already gets a second, so that reading can take one off.
_NOT_TEXT = (
    r"(?is)^'*([=+\-@\t\r].*|true|false"
    r"|0[0-9]+|[0-9]{12,}|[0-9.,]+e[+-]?[0-9]+"
    r"|[0-9]*[ .,:/%$€£()-][0-9 .,:/%$€£()-]*([ap]m)?"
    rf"|[0-9]+[ ./-]*{_MONTH}[0-9 ,./-]*|{_MONTH}[ ./-]*[0-9][0-9 ,./-]*)$"
)


def require_table_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise UserError(f"{path} cannot be written as a table; name a file that ends in {', '.join(SUFFIXES)}")


def write_table(table: pa.Table, path: Path) -> None:
    """All of it, or nothing."""
    require_table_name(path)
    suffix = path.suffix.lower()
    with replacing(path) as draft, draft.open("wb") as stream:
        if path.exists():
            shutil.copymode(path, draft)
        if suffix == ".parquet":
            pq.write_table(table, stream)
        elif suffix == ".jsonl":
            for batch in table.to_batches(4096):
                stream.writelines(f"{as_json(row)}\n".encode() for row in batch.to_pylist())
            stream.write(b"" if len(table) else b"\n")  # a file of no bytes would pass for a failed write
        else:
            names = _guarded(pa.chunked_array([table.column_names], pa.string())).to_pylist()
            table = pa.table([_guarded(column) for column in table.columns], names)
            texts = (column for column in table.columns if pa.types.is_large_string(column.type))
            if not all(pc.all(pc.string_is_ascii(column), min_count=0).as_py() for column in texts):
                stream.write("\ufeff".encode())  # or Excel takes the file for cp1252
            pyarrow.csv.write_csv(table, stream, pyarrow.csv.WriteOptions(delimiter="\t" if suffix == ".tsv" else ","))


def unguarded(cell: str) -> str:
    """A cell of a CSV file, as it was before `write_table`."""
    return cell[1:] if cell.startswith("'") and re.match(_NOT_TEXT, cell) else cell


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _guarded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    if pa.types.is_nested(column.type):
        column = pa.chunked_array([[None if it is None else as_json(it) for it in column.to_pylist()]], pa.string())
    return pc.replace_substring_regex(column.cast(pa.large_string()), _NOT_TEXT, r"'\0")
