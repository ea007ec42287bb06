"""Which column or JSON key holds each field of a record, and the rows of a table as records."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from clipsieve.io.tables import Row, Table, as_text, as_texts, image_bytes, image_path
from clipsieve.readers.labels import as_labels
from clipsieve.readers.records import Record
from clipsieve.readers.splits import split_in_cell
from clipsieve.settings.inputs import Source

# In order of preference. Case and spacing do not count.
USUAL_NAMES = {
    "image": (
        *("image", "image_path", "file_path", "file_name", "image_file", "image_name", "img", "img_path", "jpg"),
        *("png", "path", "file", "image_index", "image_id", "id"),
    ),
    "caption": ("caption", "text", "captions", "txt", "description", "title"),
    "uid": ("uid",),
    "label": ("label", "labels", "class", "class_name", "category", "finding_labels", "diagnosis"),
    "name": ("id", "image_id", "key"),
    "split": ("split",),
}


def names_for(field: str, source: Source) -> tuple[str, ...]:
    chosen = getattr(source, f"{field}_column", None)
    return (chosen,) if chosen else USUAL_NAMES[field]


def known_names(source: Source) -> list[str]:
    return [name for field in USUAL_NAMES for name in names_for(field, source)]


def column_for(field: str, table: Table, source: Source, role: str, *, required: bool = False) -> str | None:
    """A column that the settings name is always required."""
    if required or getattr(source, f"{field}_column", None):
        return table.require(field, *names_for(field, source), setting=f"{role}.{field}_column")
    return table.column(*names_for(field, source))


@dataclass(frozen=True)
class Columns:
    """As the table spells them."""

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
