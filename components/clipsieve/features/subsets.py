"""A subset on disk: `subset.parquet`, and `subset.npy` for DataComp's resharder."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SUBSET_FORMAT = 1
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


def datacomp_uids(uids: Iterable[str]) -> np.ndarray:
    """Sorted pairs of 64-bit halves. A uid that is not 32 hex digits stands as the first half of its SHA-256."""
    packed = b"".join(
        bytes.fromhex(uid) if re.fullmatch("[0-9a-fA-F]{32}", uid) else hashlib.sha256(uid.encode()).digest()[:16]
        for uid in uids
    )
    halves = np.frombuffer(packed, ">u8,>u8").astype("u8,u8")
    return halves[np.lexsort((halves["f1"], halves["f0"]))]
