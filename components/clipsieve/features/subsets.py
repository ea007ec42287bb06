"""A subset on disk: `subset.parquet`, and `subset.npy` for DataComp's resharder."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

if TYPE_CHECKING:
    from clipsieve.features.stored import Features

SUBSET_FORMAT = 1
ABSENT = -1
UIDS_PER_ARRAY = 65536


def write_subset(out: Path, uids: pa.ChunkedArray, scores: np.ndarray, weights: np.ndarray) -> str:
    """Write pairs given best first. Returns the subset's identity, which depends on its members alone."""
    # A string array holds 2 GB, and a mere slice of a larger one keeps its offsets, so each part is copied.
    parts = (uids.slice(start, UIDS_PER_ARRAY) for start in range(0, len(uids), UIDS_PER_ARRAY))
    uids = pa.chunked_array([pa.concat_arrays(part.chunks).cast(pa.string()) for part in parts], pa.string())
    table = pa.table({"uid": uids, "rank": np.arange(len(uids)), "score": scores, "weight": weights})
    pq.write_table(table.replace_schema_metadata({"clipsieve.format": str(SUBSET_FORMAT)}), out / "subset.parquet")
    members = datacomp_uids(uid for chunk in uids.chunks for uid in chunk.to_pylist())
    np.save(out / "subset.npy", members)
    return hashlib.sha256(members.tobytes()).hexdigest()[:24]


def read_subset(folder: Path) -> pa.Table:
    return pq.read_table(folder / "subset.parquet")


def find_rows(features: "Features", uids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """The row of each uid, or ABSENT. A version gives a file's name as its SHA-256, and that finds the pair too."""
    # A table of the few that are asked for is made much faster than one of the whole pool.
    uids = uids.cast(features.uids.type)
    named = np.flatnonzero(pc.is_in(features.uids, uids))
    places = pc.index_in(uids, features.uids.take(named).combine_chunks()).fill_null(len(named))
    rows = np.append(named, ABSENT)[np.asarray(places)]
    hashed = np.flatnonzero((rows == ABSENT) & np.asarray(pc.match_substring_regex(uids, "^[0-9a-f]{32}$")))
    if len(hashed):
        starts = pa.array([int(uid[:16], 16) for uid in uids.take(hashed).to_pylist()], pa.uint64())
        rows[hashed] = pc.index_in(starts, pa.array(features.hashes)).fill_null(ABSENT)
    return rows


def datacomp_uids(uids: Iterable[str]) -> np.ndarray:
    """Sorted pairs of 64-bit halves. A uid that is not 32 hex digits stands as the first half of its SHA-256."""
    packed = b"".join(
        bytes.fromhex(uid) if re.fullmatch("[0-9a-fA-F]{32}", uid) else hashlib.sha256(uid.encode()).digest()[:16]
        for uid in uids
    )
    halves = np.frombuffer(packed, ">u8,>u8").astype("u8,u8")
    return halves[np.lexsort((halves["f1"], halves["f0"]))]
