"""Tables that need not fit in memory. They come and go as streams of small tables, and DuckDB sorts and joins them."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.errors import ServiceError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

ROWS_PER_TABLE = 65536
ENGINE: dict[str, Any] = {
    "memory_limit": "768MB",
    "threads": 2,  # each needs its share of that memory
    "arrow_large_buffer_size": True,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}

Piece = TypeVar("Piece", bound=Sized)
Tables = Iterable[pa.Table]  # at least one, which may be empty, so that the columns are known


def read_tables(file: Path, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
    """All but the last have ROWS_PER_TABLE rows, whatever the file's row groups are."""
    with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as reader:
        if not reader.metadata.num_rows:
            yield reader.read(columns)
        yield from map(pa.table, reader.iter_batches(ROWS_PER_TABLE, columns=columns, use_threads=False))


def take_rows(file: Path, schema: pa.Schema, rows: pa.ChunkedArray) -> pa.Table:
    """These columns of these rows, in one pass. A null gives a row of nulls, and if all are null, no file is read."""
    wanted, found, start = np.unique(rows.drop_null()), [schema.empty_table()], 0
    for table in read_tables(file, schema.names) if len(wanted) else ():
        here = slice(*wanted.searchsorted([start, start + len(table)]))
        found.append(table.take(wanted[here] - start).cast(schema))
        start += len(table)
    places = wanted.searchsorted(rows.fill_null(0).to_numpy())
    return pa.concat_tables(found).take(pa.array(places, mask=np.asarray(rows.is_null())))


def write_tables(file: Path, tables: Tables) -> None:
    """Each becomes a row group."""
    first = next(tables := iter(tables))
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in filter(len, chain([first], tables)):
            writer.write(table)


def in_runs(pieces: Iterable[Piece], rows: int) -> Iterator[list[Piece]]:
    """Neighbouring pieces, as many at a time as make up this many rows."""
    run, count = [], 0
    for piece in pieces:
        run.append(piece)
        if (count := count + len(piece)) >= rows:
            yield run
            run, count = [], 0
    if run:
        yield run


def row_slices(count: int, size: int | None = None) -> list[slice]:
    """One for each small table of a large one."""
    size = size or ROWS_PER_TABLE
    return [slice(start, start + size) for start in range(0, max(1, count), size)]


class Engine:
    """For narrow rows, such as a uid and some numbers: it holds blocks of rows whole, so captions should stay out.

    It sees no path, since DuckDB would read `[`, `*` and `=` in a folder's name as instructions.
    """

    def __init__(self, connection: "DuckDBPyConnection") -> None:
        self._connection = connection

    def load(self, name: str, tables: Tables) -> None:
        for number, run in enumerate(in_runs(tables, ROWS_PER_TABLE)):
            relation = self._connection.from_arrow(pa.concat_tables(run).combine_chunks())
            relation.insert_into(name) if number else relation.create(name)

    def keep(self, name: str, query: str) -> None:
        self._connection.sql(query).create(name)

    def tables(self, query: str) -> Iterator[pa.Table]:
        """Texts come as large strings. The next query ends this one."""
        reader = self._connection.sql(query).to_arrow_reader(ROWS_PER_TABLE)
        tables = map(pa.table, reader)
        return chain([next(tables, reader.schema.empty_table())], tables)


@contextmanager
def spilling(near: Path | None) -> Iterator[Engine]:
    """What does not fit in memory goes to a temporary folder in `near`."""
    import duckdb

    with (
        TemporaryDirectory(prefix=".clipsieve-", dir=near) as folder,
        duckdb.connect(config=ENGINE | {"temp_directory": folder}) as connection,
    ):
        connection.execute("SET enable_progress_bar = false")
        try:
            yield Engine(connection)
        except (duckdb.Error, OSError) as error:
            if "max_temp_directory_size" not in str(error):  # its name for the disk's free space
                raise
            advice = "free some, as with `clipsieve gc`"
            raise ServiceError(f"there is no space left to sort in {Path(folder).parent}; {advice}") from None


def sorted_tables(tables: Tables, by: str, near: Path) -> Iterator[pa.Table]:
    """Texts are in the order of their bytes, as in Arrow."""
    with spilling(near) as engine:
        engine.load("unsorted", tables)
        yield from engine.tables(f"FROM unsorted ORDER BY {by}")
