"""A subset on disk: `subset.parquet`, and `subset.npy` for DataComp's resharder."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.features.uids import ABSENT
from clipsieve.io.large_tables import row_slices, write_tables

if TYPE_CHECKING:
    from clipsieve.features.stored import Features

SUBSET_FORMAT = 1


def write_subset(out: Path, pool: "Features", rows: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> str:
    """Write pairs given best first. Returns the subset's identity, which depends on its members alone."""
    members, parts = np.empty(len(rows), "u8,u8"), row_slices(len(rows))

    def tables() -> Iterator[pa.Table]:
        for part, uids in zip(parts, pool.uids_in_turn(rows[part] for part in parts), strict=True):
            members[part], ranks = datacomp_uids(uids.to_pylist()), part.start + np.arange(len(uids))
            columns = {"uid": uids.cast(pa.string()), "rank": ranks, "score": scores[part], "weight": weights[part]}
            yield pa.table(columns, metadata={"clipsieve.format": str(SUBSET_FORMAT)})

    write_tables(out / "subset.parquet", tables())
    members = members[np.lexsort((members["f1"], members["f0"]))]
    np.save(out / "subset.npy", members)
    return hashlib.sha256(members.view(np.uint8).data).hexdigest()[:24]


def read_subset(folder: Path) -> pa.Table:
    return pq.read_table(folder / "subset.parquet")


def find_rows(features: "Features", uids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """The row of each uid, or ABSENT. A version gives a file's name as its SHA-256, and that finds the pair too."""
    rows = features.find(uids)
    hashed = np.flatnonzero((rows == ABSENT) & np.asarray(pc.match_substring_regex(uids, "^[0-9a-f]{32}$")))
    if len(hashed):
        starts = pa.array([int(uid[:16], 16) for uid in uids.take(hashed).to_pylist()], pa.uint64())
        # A table of the few that are asked for is much smaller than one of the whole pool.
        named = np.flatnonzero(pc.is_in(hashes := features.hashes, starts))
        rows[hashed] = np.append(named, ABSENT)[pc.index_in(starts, pa.array(hashes[named])).fill_null(len(named))]
    return rows


def datacomp_uids(uids: Iterable[str]) -> np.ndarray:
    """Pairs of 64-bit halves. A uid that is not 32 hex digits stands as the first half of its SHA-256."""
    packed = b"".join(
        bytes.fromhex(uid) if re.fullmatch("[0-9a-fA-F]{32}", uid) else hashlib.sha256(uid.encode()).digest()[:16]
        for uid in uids
    )
    return np.frombuffer(packed, ">u8,>u8").astype("u8,u8")
