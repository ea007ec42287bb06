"""The rows of a table as records. Its cells name the images or hold them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from clipsieve.io.tables import Row, as_text, as_texts, image_bytes, image_path
from clipsieve.readers.labels import as_labels
from clipsieve.readers.records import Record
from clipsieve.readers.splits import split_in_cell


@dataclass(frozen=True)
class Columns:
    """Which column holds each field of a record, as the table spells it."""

    image: str
    caption: str | None = None
    label: str | None = None
    uid: str | None = None
    name: str | None = None
    split: str | None = None

    @property
    def used(self) -> list[str]:
        return [column for column in vars(self).values() if column]

    def given_name(self, record: Record) -> str:
        return as_text(record.columns[self.name]) if self.name else ""


def row_records(rows: Iterable[Row], columns: Columns, table: str, first: int = 1) -> Iterator[Record]:
    """A record's name is the path in its image cell, if that has one. The rows are numbered from `first`."""
    for number, row in enumerate(rows, first):
        cell = row.get(columns.image)
        yield Record(
            name=image_path(cell),
            captions=as_texts(row[columns.caption]) if columns.caption else (),
            labels=as_labels(row[columns.label]) if columns.label else None,
            uid=as_text(row[columns.uid]) if columns.uid else "",
            split=split_in_cell(as_text(row[columns.split])) if columns.split else None,
            origin=f"row {number:,} of {table}",
            columns=row,
            image=image_bytes(cell),
        )
