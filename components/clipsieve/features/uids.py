"""The uids of an index. They would take more memory than all the rest, so they stay on disk. Imports no torch."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.io.large_tables import in_runs

ABSENT = -1
TEXT = pa.large_string()  # 128M uids pass 2 GB
# Scattered uids cost a pass over the file, so many are fetched at once. Bounding the passes keeps the time linear.
FEWEST_AT_ONCE, MOST_PASSES = 2**18, 16


def uids_at_once(pairs: int) -> int:
    return max(FEWEST_AT_ONCE, pairs // MOST_PASSES)


class UidFile:
    """The column `uid` of a Parquet file, which is sorted by it."""

    def __init__(self, file: Path) -> None:
        self._file, self._metadata = file, pq.read_metadata(file)
        sizes = [self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups)]
        self._starts = np.cumsum([0, *sizes])
        self._group = lru_cache(maxsize=1)(self._read_group)

    def take(self, rows: np.ndarray) -> pa.Array:
        order = np.argsort(rows, kind="stable")
        by_group = np.split(rows[order], rows[order].searchsorted(self._starts[1:-1]))
        found = [self._group(group).take(its - self._starts[group]) for group, its in enumerate(by_group) if len(its)]
        return pa.concat_arrays([pa.array([], TEXT), *found]).take(np.argsort(order, kind="stable"))

    def take_each(self, row_lists: Iterable[np.ndarray]) -> Iterator[pa.Array]:
        """`take` for each in turn, but faster."""
        for lists in in_runs(row_lists, uids_at_once(self._metadata.num_rows)):
            uids, start = self.take(np.concatenate(lists)), 0
            for rows in lists:
                yield pa.concat_arrays([uids.slice(start, len(rows))])  # a slice would keep offsets beyond 32 bits
                start += len(rows)

    def find(self, uids: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """The row of each, or ABSENT."""
        rows, step = np.full(len(uids), ABSENT), uids_at_once(self._metadata.num_rows)
        for start in range(0, len(uids), step):
            wanted = uids.slice(start, step).cast(TEXT)
            order = pc.sort_indices(wanted).to_numpy()
            rows[start : start + step][order] = self._find_sorted(wanted.take(order))
        return rows

    def _find_sorted(self, wanted: pa.Array | pa.ChunkedArray) -> np.ndarray:
        rows, done = np.full(len(wanted), ABSENT), 0
        for group, start in enumerate(self._starts[:-1]):
            if done < len(wanted) and len(uids := self._group(group)):
                end = bisect_right(wanted, uids[-1].as_py(), done, key=lambda uid: uid.as_py())
                if end > done:
                    places = np.asarray(pc.index_in(wanted[done:end], uids).fill_null(ABSENT))
                    rows[done:end], done = np.where(places == ABSENT, ABSENT, start + places), end
        return rows

    def _read_group(self, group: int) -> pa.Array:
        with pq.ParquetFile(self._file, metadata=self._metadata) as reader:
            return reader.read_row_group(group, ["uid"], use_threads=False)["uid"].cast(TEXT).combine_chunks()
