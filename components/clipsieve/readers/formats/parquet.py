"""Parquet files whose cells hold the images, as Hugging Face writes them."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, islice

from clipsieve.io.files import Digest, File
from clipsieve.io.tables import ParquetTable, Table, image_bytes
from clipsieve.readers.fields import Columns, SplitColumn, row_records
from clipsieve.readers.pairs import Pair, Shard, Skipped, as_pair
from clipsieve.readers.records import Record, class_numbers
from clipsieve.readers.splits import UNKNOWN, SplitFilter, spread
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import key_of

ROWS_PER_SHARD = 2048  # at least; a shard is a run of row groups
ROW_GROUPS_SAMPLED = 4


@dataclass(frozen=True)
class ParquetShard(Shard):
    """A locator is a row group and a place in it."""

    file: File
    groups: range
    size: int
    columns: Columns
    source: Source
    has_unknown_split: bool

    @property
    def name(self) -> str:
        return self.file.name + (f" (from row group {self.groups[0]})" if self.groups[0] else "")

    def identity(self, digest: Digest) -> str:
        splits = f"{self.source.splits}{' only' * self.has_unknown_split}" if self.columns.split else ""
        return f"{self.file.identity(digest)} {self.groups} {splits}{self.source.reading()}{self.columns.inferred}"

    def grouping(self) -> str:
        return self.source.grouping() + " ".join(self.columns.groups)

    def count(self) -> int:
        return self.size

    def records(self) -> Iterator[Record]:
        return self._records_in(self.groups)

    def sample(self, count: int) -> Iterator[Pair | Skipped]:
        groups = spread(list(self.groups), ROW_GROUPS_SAMPLED)
        step = math.ceil(self.size * len(groups) / len(self.groups) / count)
        records = islice(self._records_in(groups), 0, count * step, step)
        return (as_pair(record, self.source) for record in records)

    def _records_in(self, groups: Sequence[int]) -> Iterator[Record]:
        table, file_name = ParquetTable(self.file), self.file.address.rpartition("/")[2]
        starts = _first_rows(table)
        for group in groups:
            rows = table.rows(self.columns.used, [group])
            records = row_records(rows, self.columns, self.source, self.file.name, starts[group] + 1)
            for place, record in enumerate(records):
                if self.source.asks_for(record.split):
                    record.locator = f"{group}:{place}"
                    record.name = self.columns.given_name(record) or record.name or f"{file_name}:{record.locator}"
                    yield record

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        table = ParquetTable(self.file)
        starts, places = _first_rows(table), (map(int, locator.split(":")) for locator in locators)
        return _images_in(table, self.columns.image or "", [starts[group] + place for group, place in places])


@dataclass(frozen=True)
class ParquetSplit:
    """A locator is a row."""

    table: ParquetTable
    column: str
    listed: Sequence[Record]
    chosen: str = ""  # its columns, if they are not the usual ones

    def identity(self, digest: Digest) -> str:
        answers = [(record.locator, class_numbers(record)) for record in self.listed]
        return key_of(self.table.file.identity(digest) + self.chosen, answers)

    def records(self) -> Iterator[Record]:
        return iter(self.listed)

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return _images_in(self.table, self.column, [int(locator) for locator in locators])


def holding_images(table: Table, column: str) -> ParquetTable | None:
    """The table, if its cells hold the images. Hugging Face's have `bytes` and `path`, and either may be empty."""
    if not isinstance(table, ParquetTable) or not table.holds_bytes(column):
        return None
    return table if any(image_bytes(row[column]) for row in table.rows([column])) else None


def splits_in(
    table: ParquetTable, column: SplitColumn | None, groups: Sequence[int] | None = None
) -> Iterator[str | None]:
    """The split of each row. Nothing, if the table has no such column."""
    return map(column.split, table.rows([column.name], groups)) if column else iter(())


def parquet_shards(
    table: ParquetTable, columns: Columns, source: Source, role: str, left_out: Counter[str]
) -> list[Shard]:
    splits = SplitFilter(source, role, splits_in(table, columns.split), left_out)
    source = source.with_splits(splits.wanted)
    shards: list[Shard] = []
    first, size, last, unknown = 0, 0, table.metadata.num_row_groups - 1, left_out[UNKNOWN]
    for group in range(last + 1):
        size += table.metadata.row_group(group).num_rows
        size -= sum(not splits.keeps(split) for split in splits_in(table, columns.split, [group]))
        if size >= ROWS_PER_SHARD or (size and group == last):
            has_unknown = left_out[UNKNOWN] > unknown
            shards.append(ParquetShard(table.file, range(first, group + 1), size, columns, source, has_unknown))
            first, size, unknown = group + 1, 0, left_out[UNKNOWN]
    return shards


def _first_rows(table: ParquetTable) -> list[int]:
    """Of each row group."""
    return [0, *accumulate(table.metadata.row_group(group).num_rows for group in range(table.metadata.num_row_groups))]


def _images_in(table: ParquetTable, column: str, rows: Sequence[int]) -> Iterator[bytes]:
    """In one pass. An image is held from when it is met until it is last asked for."""
    last_turn = {row: turn for turn, row in enumerate(rows)}
    met, held = _scan(table, column, sorted(last_turn)), dict[int, bytes]()
    for turn, row in enumerate(rows):
        while row not in held:
            held.update([next(met)])
        yield held.pop(row) if last_turn[row] == turn else held[row]


def _scan(table: ParquetTable, column: str, rising_rows: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    """Reads only the row groups that hold these rows, and each only as far as the last of them."""
    starts = _first_rows(table)
    for group, rows in groupby(rising_rows, lambda row: bisect_right(starts, row) - 1):
        batches, end = table.batches([column], [group]), starts[group]
        for row in rows:
            while row >= end:
                cells = next(batches).column(0)
                start, end = end, end + len(cells)
            yield row, image_bytes(cells[row - start].as_py())
