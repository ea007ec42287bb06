"""Chosen rows of a `.npy` file.

They are read, not mapped. A map costs a page fault for each scattered row, and on a cold disk a whole read-ahead
window, so its cost per row grows with the pool.
"""

import os
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

ROWS_PER_READ = 65536  # Linux cuts a read short at 2 GB


class RowFile:
    """A file in C order that never changes."""

    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / f"{name}.npy"
        with self.path.open("rb") as stream:
            np.lib.format.read_magic(stream)
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            self.start, self.row, self.name = stream.tell(), np.dtype((dtype, shape[1:])), bytes(self.path)

    def read(self, places: np.ndarray) -> np.ndarray:
        return read_rows([self], np.array([len(places)]), places)


def read_rows(files: Sequence[RowFile], counts: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The next of `places` from each file, as many as its count. Neighbouring places come in one read.

    A random batch takes only a few rows from each of thousands of files, so the loop does nothing but read.
    """
    ends, row = counts.cumsum(), files[0].row
    if any(file.row != row for file in files):
        return np.concatenate([file.read(its) for file, its in zip(files, np.split(places, ends[:-1]), strict=True)])
    rows, places, size = np.empty(len(places), row), places.astype(np.int64), row.itemsize
    if not len(places):
        return rows
    begins_read = (np.diff(places, prepend=-2) != 1) | (places % ROWS_PER_READ == 0)
    begins_read[ends[:-1]] = True
    firsts = np.flatnonzero(begins_read)
    edges, buffer, filled = (np.append(firsts, len(places)) * size).tolist(), rows.data.cast("B"), 0
    reads = zip(edges, edges[1:], (places[firsts] * size).tolist(), strict=False)
    for file, count, end in zip(
        files, np.diff(firsts.searchsorted(ends), prepend=0).tolist(), ends.tolist(), strict=True
    ):
        descriptor, start = os.open(file.name, os.O_RDONLY), file.start
        try:
            for begin, stop, offset in islice(reads, count):
                filled += os.preadv(descriptor, [buffer[begin:stop]], start + offset)
        finally:
            os.close(descriptor)
        if filled != end * size:
            raise OSError(f"{file.path} is cut short")
    return rows


row_file = lru_cache(maxsize=2**18)(RowFile)  # parsing a header costs as much as reading a hundred rows
