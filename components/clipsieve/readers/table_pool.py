"""Pairs from a table, whose cells name the images or hold them."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from clipsieve.errors import UserError, redact
from clipsieve.io.files import Digest, File, is_url
from clipsieve.io.images import without_header
from clipsieve.io.tables import ParquetTable, Row, Table, as_text, image_bytes, image_path, open_table
from clipsieve.readers.entries import Entry, entry_of
from clipsieve.readers.fields import column_for, known_names
from clipsieve.readers.labels import as_label, caption_for, with_class_list, with_class_names
from clipsieve.readers.listed import cut_into_shards
from clipsieve.readers.lookup import AmbiguousName, image_finder, is_link
from clipsieve.readers.pairs import NO_IMAGE, NOT_FOUND, Pair, Shard, Skipped, make_pair
from clipsieve.readers.splits import UNKNOWN, split_filter, split_in_cell, split_of, splits_in
from clipsieve.settings.source import Source

CELLS_SAMPLED = 1000
LONGEST_NAME = 255  # a longer cell that names no file may be a file itself, with its header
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


def table_shards(table: Table, columns: Columns, source: Source, role: str, left_out: Counter[str]) -> list[Shard]:
    """Counts the rows of other splits in `left_out`."""
    if columns.label:
        source = with_class_list(with_class_names(source, _class_labels(table, columns.label)), table.file)
    if isinstance(table, ParquetTable) and _holds_images(table, columns.image):
        return _embedded_shards(table, columns, source, role, left_out)

    def split(row: Row) -> str | None:
        if columns.split:
            return split_in_cell(columns.text("split", row))
        cell = image_path(row[columns.image])[:4096].removeprefix(table.file.address.rpartition("/")[0] + "/")
        by_path = split_of(re.split(r"[/\\]", cell)[-3:-1])
        return by_path if source.split or by_path in ("test", UNKNOWN) else None  # a listed row is most likely wanted

    def entries() -> Iterator[Entry]:
        for number, row in enumerate(table.rows(columns.used), 1):
            if splits.keeps(split(row)):
                yield entry(number, row)

    def entry(number: int, row: Row) -> Entry:
        cell = image_path(row[columns.image])
        values: dict[str, Any] = {field: columns.text(field, row) for field in ("uid", "caption")}
        values["label"] = columns.text("label", row) if columns.label else None
        if inline := _BASE64.fullmatch(cell):
            return Entry(columns.text("name", row) or f"row {number}", {}, base64=inline[1] or inline[2], **values)
        try:
            image = find(cell) if find else None
        except AmbiguousName as error:
            raise UserError(f"{table.place(number, columns.image)} {error}") from None
        if image is None:
            values["problem"] = "image is a link, not a file" if is_link(cell) else NOT_FOUND if cell else NO_IMAGE
            cell = cell if len(cell) <= LONGEST_NAME or is_url(cell) else ""
        name = redact(cell[:1024]) if is_url(cell) else cell[:1024]
        return entry_of(name or columns.text("name", row) or f"row {number}", {"image": image}, **values)

    sample = [image_path(row[columns.image]) for row in islice(table.rows([columns.image]), CELLS_SAMPLED)]
    names_files = any(cell and not _BASE64.fullmatch(cell) for cell in sample)
    find = image_finder(table.file, sample, source.images) if names_files else None
    splits = split_filter(source, role, map(split, table.rows(columns.used)), left_out)
    return cut_into_shards(entries(), table.file.name, source)


@dataclass(frozen=True)
class ParquetShard:
    """Row groups of a Parquet file whose cells hold the images, as Hugging Face writes them."""

    file: File
    groups: range
    size: int
    columns: Columns
    splits: tuple[str, ...]
    source: Source
    has_unknown_split: bool
    embedded = False

    @property
    def name(self) -> str:
        return self.file.name + (f" (from row group {self.groups[0]})" if self.groups[0] else "")

    def identity(self, digest: Digest) -> str:
        splits = f"{self.splits}{' only' * self.has_unknown_split}" if self.columns.split else ""
        return f"{self.file.identity(digest)} {self.groups} {splits}{self.source.reading()}"

    def count(self) -> int:
        return self.size

    def read(self) -> Iterator[Pair | Skipped]:
        table, text = ParquetTable(self.file), self.columns.text
        for group in self.groups:
            for place, row in enumerate(table.rows(self.columns.used, [group])):
                if split_in_cell(text("split", row)) in (None, *self.splits):
                    cell, locator = row[self.columns.image], f"{group}:{place}"
                    image = image_bytes(cell)
                    caption = (
                        text("caption", row)
                        if self.columns.caption
                        else caption_for(text("label", row), image, self.source)
                    )
                    name = text("name", row) or image_path(cell) or f"{self.file.address.rpartition('/')[2]}:{locator}"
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
                    images[f"{group}:{place}"] = image_bytes(batch.column(0)[place - start].as_py())
                if not places:
                    break
                start += len(batch)
        return [without_header(images[locator]) for locator in locators]


def _embedded_shards(
    table: ParquetTable, columns: Columns, source: Source, role: str, left_out: Counter[str]
) -> list[Shard]:
    splits = split_filter(source, role, splits_in(table), left_out)
    shards: list[Shard] = []
    first, size, last, unknown = 0, 0, table.metadata.num_row_groups - 1, left_out[UNKNOWN]
    for group in range(last + 1):
        size += table.metadata.row_group(group).num_rows
        size -= sum(not splits.keeps(split) for split in splits_in(table, [group]))
        if size >= ROWS_PER_SHARD or (size and group == last):
            groups, has_unknown = range(first, group + 1), left_out[UNKNOWN] > unknown
            shards.append(ParquetShard(table.file, groups, size, columns, splits.wanted, source, has_unknown))
            first, size, unknown = group + 1, 0, left_out[UNKNOWN]
    return shards


def _holds_images(table: ParquetTable, column: str) -> bool:
    """Hugging Face's cells have `bytes` and `path`, and one of the two may be empty throughout."""
    if "binary" not in str(table.schema.field(column).type):
        return False
    return any(image_bytes(row[column]) for row in table.rows([column]))


def _class_labels(table: Table, column: str) -> list[str]:
    """The class names that Hugging Face keeps in a Parquet file's metadata."""
    metadata = (table.schema.metadata or {}) if isinstance(table, ParquetTable) else {}
    feature = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {}).get(column, {})
    return list(feature.get("feature", feature).get("names", [])) if isinstance(feature, dict) else []
