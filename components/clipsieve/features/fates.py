"""The pairs that later stages may use, and hygiene's record of the others."""

from enum import IntEnum
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.features.stored import Features

RECORDS = {"pool": "dropped.parquet", "target": "target_dropped.parquet"}


class Fate(IntEnum):
    """What became of a pair. Records give the name, in lower case, as the `reason`."""

    KEPT = 0
    DUPLICATE = 1
    CAPTION_MISMATCH = 2
    TEST_COPY = 3
    HELD_OUT = 4
    GATE = 5
    BUDGET = 6
    OUT_OF_REACH = 7
    DROPPED_BY_DECISION = 8
    TEST_GROUP = 9  # of a patient or case that is tested on


TEST_DATA = Fate.TEST_COPY, Fate.TEST_GROUP, Fate.HELD_OUT  # no decision, earlier subset or fraction lets these in
NEVER_USED = *TEST_DATA, Fate.DROPPED_BY_DECISION
NO_TWIN = -1
REASONS = pa.array([fate.name.lower() for fate in Fate], pa.large_string())  # 128M of them can pass 2 GB


def read_fates(features: Features, hygiene: Path | None) -> np.ndarray:
    """Hygiene's verdict on each row of a whole pool or target. `hygiene` is that stage's folder, if it ran."""
    fates = np.full(len(features), Fate.KEPT, np.int8)
    if hygiene:
        record = pq.read_table(hygiene / RECORDS[features.role], columns=["row", "reason"])
        fates[record["row"].to_numpy()] = pc.index_in(record["reason"], REASONS).to_numpy()
    return fates


def read_details(features: Features, hygiene: Path | None) -> tuple[np.ndarray, pa.ChunkedArray]:
    """For each row of a whole pool or target: the row that it repeats or NO_TWIN, and any other detail."""
    twins, places = np.full(len(features), NO_TWIN), np.full(len(features), -1)
    details = pa.chunked_array([], pa.large_string())
    if hygiene:
        record = pq.read_table(hygiene / RECORDS[features.role], filters=pc.field("detail").is_valid())
        # A repeat of a pair whose caption does not fit has that reason, and still names its twin.
        repeats = pc.is_in(record["reason"], REASONS.take([Fate.DUPLICATE, Fate.CAPTION_MISMATCH]))
        twins[record["row"].filter(repeats).to_numpy()] = features.rows_of(record["detail"].filter(repeats))
        others = record.filter(pc.invert(repeats))
        places[others["row"].to_numpy()], details = np.arange(len(others)), others["detail"]
    return twins, details.take(pa.array(places, mask=places < 0))


def write_fates(file: Path, features: Features, fates: np.ndarray, **columns: pa.Array) -> dict[str, int]:
    """Record every pair that is not kept, and count them by reason. `columns` have a value for each of those."""
    rows = np.flatnonzero(fates != Fate.KEPT)
    pq.write_table(pa.table({"uid": features.uids.take(rows), "reason": REASONS.take(fates[rows])} | columns), file)
    counts = np.bincount(fates[rows], minlength=len(Fate))
    return {fate.name.lower(): int(counts[fate]) for fate in Fate if counts[fate]}
