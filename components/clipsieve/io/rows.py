"""Chosen rows of a `.npy` file.

They are read, not mapped. A map costs a page fault for each scattered row, and on a cold disk a whole read-ahead
window, so its cost per row grows with the pool.
"""

import os
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

ROWS_PER_READ = 65536  # Linux cuts a read short at 2 GB


class RowFile:
    """A file in C order that never changes."""

    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / f"{name}.npy"
        mapped = np.load(self.path, mmap_mode="r")
        self.start, self.row = mapped.offset, np.dtype((mapped.dtype, mapped.shape[1:]))

    def read(self, places: np.ndarray) -> np.ndarray:
        """Neighbouring places come in one read, so ascending ones are fastest."""
        rows, size = np.empty(len(places), self.row), self.row.itemsize
        breaks = np.flatnonzero((places[1:] != places[:-1] + 1) | (places[1:] % ROWS_PER_READ == 0)) + 1
        edges, buffer, firsts = [0, *breaks.tolist(), len(places)], rows.data.cast("B"), places.tolist()
        with self.path.open("rb", buffering=0) as stream:
            descriptor, filled = stream.fileno(), 0
            for begin, end in pairwise(edges):
                filled += os.preadv(descriptor, [buffer[begin * size : end * size]], self.start + firsts[begin] * size)
        if filled != rows.nbytes:
            raise OSError(f"{self.path} is cut short")
        return rows


row_file = lru_cache(maxsize=2**18)(RowFile)  # parsing a header costs as much as reading a hundred rows
