"""Pairs from a table, whose cells name the images or hold them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from clipsieve.data.entries import Entry, entry_of
from clipsieve.data.fields import column_for, known_names
from clipsieve.data.files import File, is_url
from clipsieve.data.images import without_header
from clipsieve.data.labels import as_label, caption_for, with_class_list, with_class_names
from clipsieve.data.listed import cut_into_shards
from clipsieve.data.lookup import image_finder, is_link
from clipsieve.data.pairs import NO_IMAGE, NOT_FOUND, Digest, Pair, Shard, Skipped, make_pair
from clipsieve.data.splits import split_filter, split_named, split_of
from clipsieve.data.tables import ParquetTable, Row, Table, as_text, open_table
from clipsieve.errors import redact
from clipsieve.pipeline.config.source import Source

CELLS_SAMPLED = 1000
ROWS_PER_SHARD = 2048  # at least, of a Parquet file that holds images; a shard is a run of row groups

_BASE64 = re.compile(r"data:image/[\w.+-]+;base64,(.*)|((?:/9j/|iVBORw0KGgo)[\w+/=]{60,})", re.DOTALL)


@dataclass(frozen=True)
class Columns:
    image: str
    caption: str | None
    label: str | None
    uid: str | None
    name: str | None
    split: str | None

    @property
    def used(self) -> list[str]:
        return [it for it in vars(self).values() if it]

    def text(self, field: str, row: Row) -> str:
        column = getattr(self, field)
        return "" if column is None else (as_label if field == "label" else as_text)(row[column])


def table_columns(file: File, source: Source, role: str) -> tuple[Table, Columns]:
    """Raises MissingColumn unless the table holds pairs."""
    table = open_table(file, known_names(source), source.encoding)
    image = str(column_for("image", table, source, role, required=True))
    needs_class = any("{c}" in it for it in source.templates)
    label = column_for("label", table, source, role, required=needs_class)
    caption = None
    if not source.templates and (source.caption_column or not source.label_column):
        caption = column_for("caption", table, source, role, required=label is None)
    others = (column_for(field, table, source, role) for field in ("uid", "name", "split"))
    return table, Columns(image, caption, None if caption else label, *others)


def table_shards(table: Table, columns: Columns, source: Source, role: str) -> list[Shard]:
    if columns.label:
        source = with_class_list(with_class_names(source, _class_labels(table, columns.label)), table.file)
    if isinstance(table, ParquetTable) and _holds_images(table, columns.image):
        return _embedded_shards(table, columns, source, role)

    def split(row: Row) -> str | None:
        if columns.split:
            return split_named(columns.text("split", row))
        cell = _cell(row[columns.image])[:4096].removeprefix(table.file.name.rpartition("/")[0] + "/")
        by_path = split_of(re.split(r"[/\\]", cell)[-3:-1])
        return by_path if source.split or by_path == "test" else None  # whoever listed a row most likely wants it

    def entries() -> Iterator[Entry]:
        for number, row in enumerate(table.rows(columns.used), 1):
            if splits.keeps(split(row)):
                yield entry(number, row)

    def entry(number: int, row: Row) -> Entry:
        cell = _cell(row[columns.image])
        values: dict[str, Any] = {field: columns.text(field, row) for field in ("uid", "caption")}
        values["label"] = columns.text("label", row) if columns.label else None
        if inline := _BASE64.fullmatch(cell):
            return Entry(columns.text("name", row) or f"row {number}", {}, base64=inline[1] or inline[2], **values)
        image = find(cell) if find else None
        if image is None:
            values["problem"] = "image is a link, not a file" if is_link(cell) else NOT_FOUND if cell else NO_IMAGE
        name = redact(cell[:1024]) if is_url(cell) else cell[:1024]
        return entry_of(name or columns.text("name", row) or f"row {number}", {"image": image}, **values)

    sample = [_cell(row[columns.image]) for row in islice(table.rows([columns.image]), CELLS_SAMPLED)]
    names_files = any(cell and not _BASE64.fullmatch(cell) for cell in sample)
    find = image_finder(table.file, sample, source.images) if names_files else None
    splits = split_filter(source, role, map(split, table.rows(columns.used)))
    shards = cut_into_shards(entries(), table.file.name, source)
    splits.report(table.file.name, "rows", kept=bool(shards))
    return shards


@dataclass(frozen=True)
class ParquetShard:
    """Row groups of a Parquet file whose cells hold the images, as Hugging Face writes them."""

    file: File
    groups: range
    size: int
    columns: Columns
    splits: tuple[str, ...]
    source: Source
    embedded = False

    @property
    def name(self) -> str:
        return self.file.name + (f" (from row group {self.groups[0]})" if self.groups[0] else "")

    def identity(self, digest: Digest) -> str:
        splits = self.splits if self.columns.split else ""
        return f"{self.file.identity(digest)} {self.groups} {splits}{self.source.reading()}"

    def count(self) -> int:
        return self.size

    def read(self) -> Iterator[Pair | Skipped]:
        table, text = ParquetTable(self.file), self.columns.text
        for group in self.groups:
            for place, row in enumerate(table.rows(self.columns.used, [group])):
                if split_named(text("split", row)) in (None, *self.splits):
                    cell, locator = row[self.columns.image], f"{group}:{place}"
                    image = _bytes(cell)
                    caption = (
                        text("caption", row)
                        if self.columns.caption
                        else caption_for(text("label", row), image, self.source)
                    )
                    name = text("name", row) or _cell(cell) or f"{self.file.name.rpartition('/')[2]}:{locator}"
                    yield make_pair(name, text("uid", row), caption, image, locator)

    def fetch(self, locators: Sequence[str]) -> list[bytes]:
        table, images = ParquetTable(self.file), {}
        wanted: dict[int, list[int]] = {}
        for group, place in sorted({tuple(map(int, it.split(":"))) for it in locators}, reverse=True):
            wanted.setdefault(group, []).append(place)
        for group, places in wanted.items():
            start = 0
            for batch in table.batches([self.columns.image], [group]):
                while places and places[-1] < start + len(batch):
                    place = places.pop()
                    images[f"{group}:{place}"] = _bytes(batch.column(0)[place - start].as_py())
                if not places:
                    break
                start += len(batch)
        return [without_header(images[locator]) for locator in locators]


def _embedded_shards(table: ParquetTable, columns: Columns, source: Source, role: str) -> list[Shard]:
    def splits_in(groups: Sequence[int] | None) -> Iterator[str | None]:
        if columns.split:
            yield from (split_named(as_text(row[columns.split])) for row in table.rows([columns.split], groups))

    splits = split_filter(source, role, splits_in(None))
    shards: list[Shard] = []
    first, size, last = 0, 0, table.metadata.num_row_groups - 1
    for group in range(last + 1):
        size += (
            sum(map(splits.keeps, splits_in([group]))) if columns.split else table.metadata.row_group(group).num_rows
        )
        if size >= ROWS_PER_SHARD or (size and group == last):
            shards.append(ParquetShard(table.file, range(first, group + 1), size, columns, splits.wanted, source))
            first, size = group + 1, 0
    splits.report(table.file.name, "rows", kept=bool(shards))
    return shards


def _holds_images(table: ParquetTable, column: str) -> bool:
    """Hugging Face's cells have `bytes` and `path`, and one of the two may be empty throughout."""
    if "binary" not in str(table.schema.field(column).type):
        return False
    return any(_bytes(row[column]) for row in table.rows([column]))


def _class_labels(table: Table, column: str) -> list[str]:
    """The class names that Hugging Face keeps in a Parquet file's metadata."""
    metadata = (table.schema.metadata or {}) if isinstance(table, ParquetTable) else {}
    feature = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {}).get(column, {})
    return list(feature.get("feature", feature).get("names", [])) if isinstance(feature, dict) else []


def _cell(value: object) -> str:
    return "" if isinstance(value, bytes) else as_text(value.get("path") if isinstance(value, dict) else value)


def _bytes(value: object) -> bytes:
    value = value.get("bytes") if isinstance(value, dict) else value
    return value if isinstance(value, bytes) else b""
