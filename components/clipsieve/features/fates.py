"""The pairs that later stages may use, and hygiene's record of the others."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.features.stored import Features
from clipsieve.features.uids import TEXT, uids_at_once
from clipsieve.io.large_tables import in_runs, read_tables, row_slices, write_tables
from clipsieve.methods.blockwise import row_type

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
REASONS = pa.array([fate.name.lower() for fate in Fate], TEXT)
# A repeat of a pair whose caption does not fit has that reason, and still names its twin.
_NAMES_TWIN = pc.field("reason").isin(REASONS.take([Fate.DUPLICATE, Fate.CAPTION_MISMATCH]))

More = Callable[[list[np.ndarray]], Iterable[dict[str, pa.Array]]]  # more columns, for each array of rows in turn


def read_fates(features: Features, hygiene: Path | None) -> np.ndarray:
    """Hygiene's verdict on each row of a whole pool or target. `hygiene` is that stage's folder, if it ran."""
    fates = np.full(len(features), Fate.KEPT, np.int8)
    for record in _records(features, hygiene, "reason"):
        fates[record["row"].to_numpy()] = pc.index_in(record["reason"], REASONS).to_numpy()
    return fates


def read_twins(features: Features, hygiene: Path | None) -> np.ndarray:
    """For each row of a whole pool or target: the row that it repeats, or NO_TWIN."""
    twins = np.full(len(features), NO_TWIN, row_type(len(features)))
    records = _records(features, hygiene, "reason", "detail")
    repeats = (record.filter(_NAMES_TWIN & pc.field("detail").is_valid()).drop_columns("reason") for record in records)
    for run in map(pa.concat_tables, in_runs(repeats, uids_at_once(len(features)))):
        twins[run["row"].to_numpy()] = features.rows_of(run["detail"])
    return twins


def read_details(features: Features, hygiene: Path | None, rows: np.ndarray) -> pa.ChunkedArray:
    """What hygiene says of these rows of a whole pool or target, apart from their twins."""
    found = pa.schema({"row": pa.int64(), "detail": TEXT}).empty_table()
    if hygiene:
        wanted = ~_NAMES_TWIN & pc.field("row").isin(rows)
        found = pq.read_table(hygiene / RECORDS[features.role], columns=found.column_names, filters=wanted)
    return found["detail"].take(pc.index_in(rows, found["row"].combine_chunks()))


def write_fates(file: Path, features: Features, fates: np.ndarray, more: More | None = None) -> dict[str, int]:
    """Record every pair that is not kept, and count them by reason."""
    rows = np.flatnonzero(fates != Fate.KEPT)
    row_lists = [rows[part] for part in row_slices(len(rows))]
    others = more(row_lists) if more else [{}] * len(row_lists)
    tables = (
        pa.table({"uid": features.uids_of(its), "reason": REASONS.take(fates[its])} | columns)
        for its, columns in zip(row_lists, others, strict=True)
    )
    write_tables(file, tables)
    counts = {fate.name.lower(): int(np.count_nonzero(fates == fate)) for fate in Fate if fate != Fate.KEPT}
    return {reason: count for reason, count in counts.items() if count}


def _records(features: Features, hygiene: Path | None, *columns: str) -> Iterable[pa.Table]:
    return read_tables(hygiene / RECORDS[features.role], ["row", *columns]) if hygiene else ()
