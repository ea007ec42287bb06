"""Where a person finds each record of a pool, and what else the pool says of it. No image is read."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.io.files import File, parsing
from clipsieve.io.table_files import as_json
from clipsieve.io.tables import ParquetTable, Row, open_table, plain
from clipsieve.readers.benchmarks.benchmark import BenchmarkShard
from clipsieve.readers.columns import known_names
from clipsieve.readers.fields import group_names, names_for
from clipsieve.readers.formats.listed import ListedShard
from clipsieve.readers.formats.medmnist import ArrayShard
from clipsieve.readers.formats.parquet import ParquetShard
from clipsieve.readers.formats.parts import read_parts
from clipsieve.readers.formats.stored import StoredShard
from clipsieve.readers.formats.webdataset import TarShard
from clipsieve.readers.pairs import Shard, storable
from clipsieve.readers.records import Record
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import Store, key_of

ORIGINS_FORMAT = 2
POOL_PREFIX = "pool_"  # of the pool's own columns
TEXT = pa.large_string()
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")  # `007` is an id, and stays text


class Origins:
    """Gives a shard's records in their order, as `locator`, `origin`, `filepath` and the pool's columns."""

    def __init__(self, store: Store, *, with_columns: bool = True) -> None:
        self._store, self._with_columns = store, with_columns
        self._columns_of = cache(_other_columns)  # one table is cut into many shards

    def of(self, shard: Shard) -> pa.Table:
        match shard:
            case StoredShard():
                return self._stored(shard)
            case ParquetShard():
                return self._parquet(shard)
            case TarShard():
                return self._tar(shard)
            case ListedShard():
                return self._listed(shard)
            case ArrayShard():
                return _described(shard.split.records(shard.rows), shard.source)
            case BenchmarkShard():
                records = shard.benchmark.splits[shard.split].records()
                return _described((replace(it, origin=f"{it.name} in {shard.name}") for it in records), shard.source)
        return _described((replace(record, image=b"") for record in shard.records()), shard.source)

    def _stored(self, shard: StoredShard) -> pa.Table:
        """These have no locators."""
        tables = []
        for file in shard.files:
            if self._with_columns:
                table = self._rows(file.table, None, file.columns.not_passed_on)
            else:
                table = pa.table({"origin": _numbered(file.table, 1, file.rows)})
            tables.append(table.filter(file.wanted()) if file.splits else table)
        return concatenated(tables)

    def _parquet(self, shard: ParquetShard) -> pa.Table:
        metadata, columns = ParquetTable(shard.file).metadata, shard.columns
        table = self._rows(shard.file, shard.groups, columns.not_passed_on)
        places = [f"{group}:{place}" for group in shard.groups for place in range(metadata.row_group(group).num_rows)]
        return table.append_column("locator", pa.array(places, TEXT))

    def _rows(self, file: File, groups: Sequence[int] | None, left_out: Collection[str | None]) -> pa.Table:
        with parsing(file):
            reader = pq.ParquetFile(file.open())
            groups = range(reader.num_row_groups) if groups is None else groups
            names = _passed_on(_without_files(reader.schema_arrow), left_out) if self._with_columns else []
            table = reader.read_row_groups(groups, names, use_threads=False)
        first = 1 + sum(reader.metadata.row_group(group).num_rows for group in range(min(groups, default=0)))
        origins = _numbered(file, first, table.num_rows)
        columns = {name: table[name] for name in names}
        for name in filter(lambda name: _has_id_within(table[name].type), names):
            columns[name] = _as_texts(table[name].to_pylist())
        return pa.table({"origin": origins} | {POOL_PREFIX + name: column for name, column in columns.items()})

    def _tar(self, shard: TarShard) -> pa.Table:
        """It takes a pass over the shard's headers, so it is stored."""

        def write(out: Path) -> None:
            pq.write_table(_described(shard.records(with_images=False), shard.source), out / "origins.parquet")

        key = key_of(ORIGINS_FORMAT, shard.identity(self._store.digest), shard.name, shard.source.group_column)
        return pq.read_table(self._store.make("origins", key, write).path / "origins.parquet")

    def _listed(self, shard: ListedShard) -> pa.Table:
        records, files = shard.listed(), []
        for place, record in enumerate(records):
            image = record.parts.get("image")
            record.locator, record.origin = str(place), image.name if image else f"{record.name} in {shard.place}"
            files.append(storable(image.name) if image and not (image.inner or image.file.is_remote) else None)
            record.parts = {kind: part for kind, part in record.parts.items() if kind == "json" and self._with_columns}
        table = _described(read_parts(records, shard.source), shard.source)
        table = table.append_column("filepath", pa.array(files, TEXT))
        if shard.table and self._with_columns:
            for name, column in self._columns_of(shard.table, shard.table_columns, shard.source.encoding).items():
                table = table.append_column(POOL_PREFIX + name, column.take(list(shard.table_rows)))
        return table


def concatenated(tables: Sequence[pa.Table]) -> pa.Table:
    """A column that some tables lack is null there, and one whose types disagree becomes text."""
    types: dict[str, set[pa.DataType]] = {}
    for column in (column for table in tables for column in table.schema):
        types.setdefault(column.name, set()).add(column.type)
    mixed = set()
    for name, found in types.items():
        try:
            pa.unify_schemas([pa.schema({name: kind}) for kind in found], promote_options="permissive")
        except pa.ArrowException:
            mixed.add(name)
    agreeing = [
        pa.table(
            {name: _as_texts(table[name].to_pylist()) if name in mixed else table[name] for name in table.schema.names}
        )
        for table in tables
    ]
    return pa.concat_tables(agreeing, promote_options="permissive")


def _numbered(file: File, first: int, count: int) -> pa.Array:
    row, of, space = (pa.scalar(storable(text), TEXT) for text in ("row", f"of {file.name}", " "))
    return pc.binary_join_element_wise(row, pa.array(np.arange(first, first + count)).cast(TEXT), of, space)


def _described(records: Iterable[Record], source: Source) -> pa.Table:
    records = list(records)
    shown = {plain(name) for field in ("uid", "caption") for name in names_for(field, source)[:1]}
    shown |= set(map(plain, names_for("group", source)))
    rows = [dict(record.columns) or ({"label": "|".join(record.labels)} if record.labels else {}) for record in records]
    names = _passed_on([name for name in dict.fromkeys(chain(*rows)) if plain(name) not in shown])
    places = {
        "locator": pa.array([record.locator for record in records], TEXT),
        "origin": pa.array([storable(record.origin) for record in records], TEXT),
    }
    return pa.table(places | {POOL_PREFIX + storable(name): cells for name, cells in _columns(rows, names).items()})


def _other_columns(file: File, left_out: tuple[str | None, ...], encoding: str) -> dict[str, pa.Array]:
    table = open_table(file, [*known_names(Source()), *filter(None, left_out)], encoding)
    names = _without_files(table.schema) if isinstance(table, ParquetTable) else list(dict.fromkeys(table.columns))
    names = _passed_on(list(filter(None, names)), left_out)
    rows = list(table.rows(names)) if names else []
    if file.suffix in (".csv", ".tsv", ".txt"):
        for name in names:
            cells = [row[name] for row in rows if row[name]]
            are_numbers = all(map(_NUMBER.fullmatch, cells))
            read = str if not are_numbers else float if any("." in cell for cell in cells) else int
            for row in rows:
                row[name] = read(row[name]) if row[name] else None
    return _columns(rows, names)


def _passed_on(names: Collection[str], left_out: Collection[str | None] = ()) -> list[str]:
    """A patient's id is stored nowhere, even if the settings take the groups from another column, or from none."""
    ids = group_names(names)
    return [name for name in names if name not in left_out and name not in ids]


def _without_ids(value: object) -> object:
    if isinstance(value, dict):
        return {name: _without_ids(value[name]) for name in _passed_on(value)}
    return list(map(_without_ids, value)) if isinstance(value, list) else value


def _has_id_within(kind: pa.DataType) -> bool:
    fields = [kind.field(number) for number in range(kind.num_fields)]
    return bool(group_names(it.name for it in fields)) or any(_has_id_within(it.type) for it in fields)


def _without_files(schema: pa.Schema) -> list[str]:
    return list(dict.fromkeys(column.name for column in schema if "binary" not in str(column.type)))


def _columns(rows: Sequence[Row], names: Iterable[str]) -> dict[str, pa.Array]:
    """Objects, and values of several types, stand as JSON."""
    columns = {}
    for name in names:
        cells = [row.get(name) for row in rows]
        try:
            column = pa.array(cells)
        except (pa.ArrowException, OverflowError, UnicodeError):
            column = _as_texts(cells)
        if "binary" not in str(column.type):
            columns[name] = _as_texts(cells) if "struct" in str(column.type) else column
    return columns


def _as_texts(cells: Iterable[Any]) -> pa.Array:
    texts = (it if it is None or isinstance(it, str) else as_json(_without_ids(it)) for it in cells)
    return pa.array([text and storable(text) for text in texts], TEXT)
