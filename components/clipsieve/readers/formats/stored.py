"""Stored embeddings in DataComp's layout: `N.parquet` with uids and captions, beside `N.npz` with the vectors."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clipsieve.errors import UserError
from clipsieve.io.arrays import array_headers, read_arrays
from clipsieve.io.files import Digest, File
from clipsieve.io.tables import ParquetTable, Row, as_text
from clipsieve.readers.columns import common_columns, describe_columns
from clipsieve.readers.fields import Columns, names_for
from clipsieve.readers.formats.parquet import splits_in
from clipsieve.readers.groups import group_in
from clipsieve.readers.listing import Found, Listing
from clipsieve.readers.pairs import Pair, Shard, content_uid, hash64
from clipsieve.readers.records import Record
from clipsieve.readers.splits import SplitFilter, report_left_out
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import Summary, key_of

HEADERS_FORMAT = 1
# A shard costs as much to store and to check as a thousand pairs do, so among many files the small ones are joined.
MANY_FILES = 64
PAIRS_PER_SHARD, FILES_PER_SHARD = 4096, 128  # of joined files, on average; whichever is reached first
FILES_JUDGED, ROWS_JUDGED = 64, 100_000  # of those with the same columns: a look at thousands would take a minute


@dataclass(frozen=True)
class StoredFile:
    """A table, with the arrays beside it."""

    table: File
    arrays: File
    rows: int
    size: int  # how many of them are wanted
    columns: Columns
    vectors: Sequence[str]  # their widths and types
    splits: tuple[str, ...] = ()  # the wanted ones, if the table has rows of others too

    def wanted(self) -> list[bool]:
        return [split in (None, *self.splits) for split in splits_in(ParquetTable(self.table), self.columns.split)]


@dataclass(frozen=True)
class StoredShard(Shard):
    files: tuple[StoredFile, ...]  # which have the same columns and the same kind of vectors
    source: Source
    embedded = True

    def __hash__(self) -> int:
        return hash(self.files[0].table)

    @property
    def name(self) -> str:
        first, *others = self.files
        return f"{first.table.name} to {others[-1].table.name}" if others else first.table.name

    def identity(self, digest: Digest) -> str:
        files = list(chain.from_iterable((it.table, it.arrays) for it in self.files))
        if len(self.files) > 1 and not files[0].is_remote:
            content = digest(*(Path(file.path) for file in files))  # one remembered hash for them all
        else:
            content = " ".join(file.identity(digest) for file in files)
        splits = "".join(str(it.splits) for it in self.files if it.splits)
        return f"{content} {self.source.embeddings}{self.source.reading()}{splits}"

    def grouping(self) -> str:
        return self.source.grouping() + " ".join(self.files[0].columns.groups)

    @property
    def may_have_groups(self) -> bool:
        return bool(self.files[0].columns.groups)

    def count(self) -> int:
        return sum(file.size for file in self.files)

    def records(self) -> Iterator[Record]:
        """One for each row of `vectors`, in the same order. They have no image."""
        return chain.from_iterable(map(self._records, self.files))

    def read(self) -> Iterator[Pair]:
        return (Pair(it.uid, it.captions[0], b"", "", it.name, it.group) for it in self.records())

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        images, texts = zip(*map(self._vectors, self.files), strict=True)
        return (np.concatenate(images), np.concatenate(texts)) if len(self.files) > 1 else (images[0], texts[0])

    @staticmethod
    def usable(image: np.ndarray, text: np.ndarray) -> np.ndarray:
        return np.isfinite(image).all(1) & np.isfinite(text).all(1) & image.any(1) & text.any(1)

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        raise UserError(f"{self.name} holds embeddings, not images; use a pool of images for this")

    def _records(self, file: StoredFile) -> Iterator[Record]:
        images, columns = cache(lambda: read_arrays(file.arrays, _array_names(self.source)[:1])[0]), file.columns
        rows = enumerate(ParquetTable(file.table).rows(columns.used))
        for place, row in compress(rows, file.wanted()) if file.splits else rows:
            caption, uid = as_text(row[columns.caption or ""]), as_text(row[columns.uid]) if columns.uid else ""
            group = group_in(map(row.get, columns.groups), self.source) if columns.groups else ""
            yield Record(uid, [caption], uid=uid or content_uid(images()[place].tobytes(), caption), group=group)

    def _vectors(self, file: StoredFile) -> list[np.ndarray]:
        wanted = file.wanted() if file.splits else slice(None)
        return [array[wanted] for array in read_arrays(file.arrays, _array_names(self.source))]


class _Header(NamedTuple):
    columns: Sequence[str]
    rows: int
    vectors: Sequence[str]


class _Spread(ParquetTable):
    """Tables from the first to the last, read as one. Alone, the first may hold just one split, or patients 0 and 1."""

    def __init__(self, sizes: Mapping[File, int]) -> None:
        files = [file for file, rows in sizes.items() if rows] or list(sizes)
        count = np.clip(ROWS_JUDGED // max(1, *sizes.values()), 2, FILES_JUDGED)
        self._files = [files[place] for place in np.unique(np.linspace(0, len(files) - 1, count, dtype=int))]
        super().__init__(files[0])

    def rows(self, columns: Sequence[str], groups: Sequence[int] | None = None) -> Iterator[Row]:
        return chain.from_iterable(ParquetTable(file).rows(columns, groups) for file in self._files)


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
    by_address, left_out, files = {file.address: file for file in listing.files}, Counter[str](), []
    pairs = [(file, _arrays_beside(file, by_address, role)) for file in tables]
    headers, alike = _headers(pairs, listing), defaultdict[tuple[str, ...], dict[File, int]](dict)
    for file, header in zip(tables, headers, strict=True):
        alike[tuple(header.columns)][file] = header.rows
    judged = {names: _Spread(sizes) for names, sizes in alike.items()}
    layouts = {names: _columns(table, listing) for names, table in judged.items()}
    for (file, arrays), header in zip(pairs, headers, strict=True):
        columns, rows = layouts[tuple(header.columns)], header.rows
        found = list(splits_in(ParquetTable(file), columns.split)) if columns.split else []
        splits = SplitFilter(source, role, found, left_out)
        if (size := rows - sum(not splits.keeps(split) for split in found)) or not rows:
            wanted = splits.wanted if size < rows else ()
            files.append(StoredFile(file, arrays, rows, size, columns, header.vectors, wanted))
    report_left_out(left_out, role, source.path or "", "rows", kept=bool(files))
    runs = _in_runs(files) if len(files) > MANY_FILES else ([file] for file in files)
    described = [describe_columns(table, layouts[names]) for names, table in judged.items()]
    return Found("stored embeddings", [StoredShard(tuple(run), source) for run in runs], columns=described)


def _columns(table: ParquetTable, listing: Listing) -> Columns:
    """The vectors stand for the captions, so these are taken as they are named and as they are written."""
    source, role = listing.source, listing.role
    caption = table.require("caption", *names_for("caption", source), setting=f"{role}.caption_column")
    return replace(common_columns(table, source, role), caption=caption, name=None)


def _arrays_beside(table: File, by_address: dict[str, File], role: str) -> File:
    if arrays := by_address.get(address := table.beside(".npz")) or table.neighbour(address):
        return arrays
    raise UserError(f"{table.name} has no .npz file beside it; add {address}, or unset {role}.embeddings")


def _headers(pairs: list[tuple[File, File]], listing: Listing) -> list[_Header]:
    """Of each table with its arrays. Those of many are remembered, so that a cached run opens none."""

    def read(_out: Path | None = None) -> Summary:
        return {"headers": [_header(table, arrays, listing.source) for table, arrays in pairs]}

    shows_changes = not any(file.bytes_to_hash for file in chain.from_iterable(pairs))
    if listing.store and len(pairs) > MANY_FILES and shows_changes:
        found = listing.store.make("headers", key_of(HEADERS_FORMAT, pairs, listing.source.embeddings), read).summary
    else:
        found = read()
    return [_Header(*header) for header in found["headers"]]


def _header(file: File, arrays: File, source: Source) -> _Header:
    table, names, vectors = ParquetTable(file), _array_names(source), []
    for name, (shape, dtype) in zip(names, array_headers(arrays, names), strict=True):
        if len(shape) != 2 or shape[0] != table.metadata.num_rows:
            raise UserError(
                f"{name} in {arrays.name} has the shape {shape}, but its table has {table.metadata.num_rows} rows; "
                "give one vector a row"
            )
        vectors.append(f"{shape[1]} {dtype.str}")
    return _Header(table.columns, table.metadata.num_rows, vectors)


def _in_runs(files: Sequence[StoredFile]) -> Iterator[list[StoredFile]]:
    """A file's own name and size say whether a run ends with it, so a new file changes only its own run."""
    run: list[StoredFile] = []
    for file in files:
        is_alike = not run or (run[0].columns, run[0].vectors) == (file.columns, file.vectors)
        if run and (file.size >= PAIRS_PER_SHARD or not is_alike):
            yield run
            run = []
        run.append(file)
        mark = hash64(ascii(file.table.address.rpartition("/")[2]).encode()) % PAIRS_PER_SHARD
        if mark < max(file.size, PAIRS_PER_SHARD // FILES_PER_SHARD) or len(run) == 4 * FILES_PER_SHARD:
            yield run
            run = []
    if run:
        yield run


def _array_names(source: Source) -> list[str]:
    return [f"{source.embeddings}_{side}" for side in ("img", "txt")]
