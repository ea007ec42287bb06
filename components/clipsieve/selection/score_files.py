"""Scores on disk: a Parquet file for each block of the pool, with `uid` and a column for each score."""

import os
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.errors import UserError

QUANTILES = {"min": 0, "p05": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}


def gather_scores(files: list[Path], out: Path) -> dict[str, dict[str, float]]:
    """Link the blocks' files into `out`, and give the quantiles of each column."""
    for number, file in enumerate(files):
        os.link(file, out / f"{number:05}.parquet")
    quantiles = {}
    for column in pq.read_schema(files[0]).names[1:]:
        values = pq.read_table(files, columns=[column])[column].to_numpy()
        quantiles[column] = dict(zip(QUANTILES, np.quantile(values, list(QUANTILES.values())).tolist(), strict=True))
    return quantiles


def read_scores(files: list[Path], column: str) -> np.ndarray:
    """A value for each row of the pool."""
    table = pq.read_table(files, columns=["uid", column])
    # Not `sort_by`, which joins the uids into one array: 32-bit offsets end at 67 million of them.
    scores = table[column].take(pc.sort_indices(table["uid"])).to_numpy()
    if np.ptp(scores) <= 1e-6 * np.abs(scores).max():
        raise UserError(f"the {column} scores are constant, so they rank nothing; check the pool")
    return np.asarray(scores)
