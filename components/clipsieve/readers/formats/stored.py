"""Stored embeddings in DataComp's layout: `N.parquet` with uids and captions, beside `N.npz` with the vectors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress

import numpy as np

from clipsieve.errors import UserError
from clipsieve.io.arrays import array_shape, read_array
from clipsieve.io.files import Digest, File
from clipsieve.io.tables import ParquetTable, as_text
from clipsieve.readers.columns import common_columns, describe_columns
from clipsieve.readers.fields import Columns, names_for
from clipsieve.readers.formats.parquet import splits_in
from clipsieve.readers.groups import group_in
from clipsieve.readers.listing import Found, Listing
from clipsieve.readers.pairs import Pair, Shard, content_uid
from clipsieve.readers.records import Record
from clipsieve.readers.splits import SplitFilter, report_left_out
from clipsieve.settings.inputs import Source


@dataclass(frozen=True)
class StoredShard(Shard):
    table: File
    arrays: File
    size: int
    columns: Columns
    source: Source
    splits: tuple[str, ...] = ()  # the wanted ones, if the table has rows of others too
    embedded = True

    @property
    def name(self) -> str:
        return self.table.name

    def identity(self, digest: Digest) -> str:
        files = f"{self.table.identity(digest)} {self.arrays.identity(digest)}"
        return f"{files} {self.source.embeddings}{self.source.reading()}{self.splits or ''}"

    def grouping(self) -> str:
        return self.source.grouping() + " ".join(self.columns.groups)

    @property
    def may_have_groups(self) -> bool:
        return bool(self.columns.groups)

    def count(self) -> int:
        return self.size

    def records(self) -> Iterator[Record]:
        """One for each row of `vectors`, in the same order. They have no image."""
        images = cache(lambda: read_array(self.arrays, f"{self.source.embeddings}_img"))
        columns = self.columns
        rows = enumerate(ParquetTable(self.table).rows(columns.used))
        for place, row in compress(rows, self.wanted()) if self.splits else rows:
            caption, uid = as_text(row[columns.caption or ""]), as_text(row[columns.uid]) if columns.uid else ""
            group = group_in(map(row.get, columns.groups), self.source) if columns.groups else ""
            yield Record(uid, [caption], uid=uid or content_uid(images()[place].tobytes(), caption), group=group)

    def read(self) -> Iterator[Pair]:
        return (Pair(it.uid, it.captions[0], b"", "", it.name, it.group) for it in self.records())

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        image, text = (read_array(self.arrays, f"{self.source.embeddings}_{side}") for side in ("img", "txt"))
        wanted = self.wanted() if self.splits else slice(None)
        return image[wanted], text[wanted]

    @staticmethod
    def usable(image: np.ndarray, text: np.ndarray) -> np.ndarray:
        return np.isfinite(image).all(1) & np.isfinite(text).all(1) & image.any(1) & text.any(1)

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        raise UserError(f"{self.name} holds embeddings, not images; use a pool of images for this")

    def wanted(self) -> list[bool]:
        return [split in (None, *self.splits) for split in splits_in(ParquetTable(self.table), self.columns.split)]


def open_shards(listing: Listing) -> Found | None:
    """Checks all that the headers can show."""
    source, role, tables = listing.source, listing.role, listing.with_suffix(".parquet")
    if not source.embeddings:
        return None
    if not tables:
        raise UserError(
            f"{role}.path {source.path} has no .parquet files; point it at tables with .npz files "
            f"beside them, or unset {role}.embeddings"
        )
    by_address, left_out, shards = {file.address: file for file in listing.files}, Counter[str](), []
    layouts: dict[tuple[str, ...], Columns] = {}  # a look at the values of thousands of tables would take a minute
    described = []
    for file in tables:
        arrays = by_address.get(file.beside(".npz")) or file.neighbour(file.beside(".npz"))
        if arrays is None:
            raise UserError(
                f"{file.name} has no .npz file beside it; add {file.beside('.npz')}, or unset {role}.embeddings"
            )
        table = ParquetTable(file)
        rows = table.metadata.num_rows
        for name in (f"{source.embeddings}_img", f"{source.embeddings}_txt"):
            if len(shape := array_shape(arrays, name)) != 2 or shape[0] != rows:
                raise UserError(
                    f"{name} in {arrays.name} has the shape {shape}, but its table has {rows} rows; "
                    "give one vector a row"
                )
        if (header := tuple(table.columns)) not in layouts:
            # The vectors stand for the captions, so these are taken as they are named and as they are written.
            caption = table.require("caption", *names_for("caption", source), setting=f"{role}.caption_column")
            layouts[header] = replace(common_columns(table, source, role), caption=caption, name=None)
            described.append(describe_columns(table, layouts[header]))
        columns = layouts[header]
        splits = SplitFilter(source, role, splits_in(table, columns.split), left_out)
        size = rows - sum(not splits.keeps(split) for split in splits_in(table, columns.split))
        if size or not rows:
            shards.append(StoredShard(file, arrays, size, columns, source, splits.wanted if size < rows else ()))
    report_left_out(left_out, role, source.path or "", "rows", kept=bool(shards))
    return Found("stored embeddings", shards, columns=described)
