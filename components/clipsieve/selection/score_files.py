"""Reads the score stage's files. Laid end to end, they hold the pool in the run's random order."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from clipsieve.features.stored import Features
from clipsieve.methods.blockwise import join_blocks


def scores_by_row(
    pool: Features, folder: Path, columns: Sequence[str] | None = None, rows: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """These columns or all, for these rows of the whole pool or all."""
    files, order = sorted(folder.glob("*.parquet")), pool.shuffled(pool.seed)

    def read(column: str) -> np.ndarray:
        blocks = (pq.ParquetFile(file).read([column], use_threads=False)[column].to_numpy() for file in files)
        values = join_blocks(blocks, len(pool), order)
        return values if rows is None else values[rows]

    return {column: read(column) for column in columns or pq.read_schema(files[0]).names[1:]}
