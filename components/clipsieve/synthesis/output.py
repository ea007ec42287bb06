"""The synthesize stage's output: `pairs.parquet` and `images/`, which together are a pool. Imports no torch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.io.large_tables import write_tables

PAIRS_FORMAT = 1
FILE = "pairs.parquet"
COLUMNS = {
    "uid": pa.string(),
    "caption": pa.string(),
    "image": pa.string(),  # absent if the pool has no images
    "synthetic": pa.bool_(),
    "caption_uid": pa.string(),
    "members": pa.large_list(pa.large_string()),
    "member_count": pa.int64(),
    "nearest_uids": pa.list_(pa.string()),
    "nearest_distances": pa.list_(pa.float32()),
    "prototype_distance": pa.float32(),
    "copy": pa.bool_(),
    "copy_of": pa.string(),
    "missed": pa.bool_(),
}


def write_images(out: Path, pngs: Iterable[bytes]) -> list[str]:
    """Returns the values of the column `image`."""
    (out / "images").mkdir()
    names = []
    for number, png in enumerate(pngs):
        names.append(f"images/{number:05}.png")
        (out / names[-1]).write_bytes(png)
    return names


def write_pairs(out: Path, columns: Mapping[str, object], members: Iterable[pa.LargeListArray]) -> None:
    """Together the prototypes have most of the pool as members, so these come for a few prototypes at a time."""
    types = {name: kind for name, kind in COLUMNS.items() if name in columns}
    pairs = pa.table(dict(columns), pa.schema(types, {"clipsieve.format": str(PAIRS_FORMAT)}))
    place = [name for name in COLUMNS if name in (*types, "members")].index("members")

    def tables(done: int = 0) -> Iterator[pa.Table]:
        for lists in members:
            yield pairs[done : (done := done + len(lists))].add_column(place, "members", lists)

    write_tables(out / FILE, tables())


def pair_tables(folder: Path) -> Iterator[pa.Table]:
    """A few prototypes at a time."""
    with pq.ParquetFile(folder / FILE) as reader:
        yield from map(reader.read_row_group, range(reader.num_row_groups))


def read_pairs(folder: Path, columns: Sequence[str] | None = None) -> pa.Table:
    return pq.read_table(folder / FILE, columns=columns)
