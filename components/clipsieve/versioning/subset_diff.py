"""How two versions of a subset differ, pair by pair, and why. No table of pairs is ever held whole."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clipsieve.features.uids import TEXT, uids_at_once
from clipsieve.io.large_tables import Engine, Tables, in_runs, spilling, take_rows
from clipsieve.versioning.private import LEFT_OUT_FILE, PAIRS_FILE, private_tables, read_private
from clipsieve.versioning.subset_contents import DECISIONS_FILE, member_tables, read_shared_decisions

CHANGES = ("kept", "added", "removed", "edited", "reweighted")

_CHANGES = """
    SELECT uid, after.reason AS why, CASE
        WHEN before.content IS NULL THEN 'added'
        WHEN after.content IS NULL THEN 'removed'
        WHEN before.content != after.content THEN 'edited'
        WHEN before.weight != after.weight THEN 'reweighted'
        ELSE 'kept' END AS change
    FROM before FULL JOIN after USING (uid)
"""
_EXPLAINED = """
    SELECT uid, change, list_position({changes}, change) AS turn, CASE
        WHEN change = 'added' THEN why
        WHEN change = 'removed' THEN coalesce(
            left_out.reason,
            CASE WHEN action = 'drop' THEN 'dropped_by_decision' WHEN {knows_left_out} THEN 'left_the_pool' END)
        WHEN change = 'edited' AND shared_after.corrected THEN 'caption_corrected'
        WHEN change = 'edited' AND shared_before.corrected THEN 'correction_undone'
        WHEN change = 'edited' THEN 'changed_in_the_pool' END AS reason,
        reviewer, note, private_before.place AS place_before, private_after.place AS place_after
    FROM (FROM changes WHERE change != 'kept')
    LEFT JOIN left_out USING (uid) LEFT JOIN decisions USING (uid)
    LEFT JOIN shared_before USING (uid) LEFT JOIN shared_after USING (uid)
    LEFT JOIN private_before USING (uid) LEFT JOIN private_after USING (uid)
"""


@dataclass(frozen=True)
class Side:
    files: Path  # of the version
    private: Path  # what the workdir keeps beside it, which may be missing


class Diff:
    """Finish with one of its iterators before asking for the next."""

    def __init__(self, engine: Engine, first: Side, second: Side) -> None:
        self._engine, self._sides = engine, {"before": first, "after": second}
        for name, side in self._sides.items():
            engine.load(name, _with(member_tables(side.files), content=pa.uint64(), weight=pa.float64(), reason=TEXT))
            engine.load(f"shared_{name}", _with([read_shared_decisions(side.files)], corrected=pa.bool_()))
            engine.load(f"private_{name}", _with(_placed(side.private), place=pa.int64()))
        decisions = read_private(second.private, DECISIONS_FILE) or read_shared_decisions(second.files)
        engine.load("decisions", _with([decisions], action=TEXT, reviewer=TEXT, note=TEXT))
        left_out = private_tables(second.private, LEFT_OUT_FILE)
        engine.load("left_out", _with(left_out or [], reason=TEXT))
        engine.keep("changes", _CHANGES)
        engine.keep("explained", _EXPLAINED.format(changes=list(CHANGES), knows_left_out=left_out is not None))
        counted = {
            it["change"]: it["pairs"] for it in self._rows("SELECT change, count(*) pairs FROM changes GROUP BY ALL")
        }
        self.counts: dict[str, int] = {change: counted.get(change, 0) for change in CHANGES}

    def uids(self, change: str) -> Iterator[str]:
        query = f"SELECT uid FROM explained WHERE turn = {CHANGES.index(change) + 1} ORDER BY uid"
        return (uid for table in self._engine.tables(query) for uid in table["uid"].to_pylist())

    def pairs(self) -> Iterator[dict]:
        """Those that differ, with their reasons, origins, captions and decisions. What is not known is None."""
        tables = self._engine.tables("FROM explained ORDER BY turn, uid")
        for run in in_runs(tables, uids_at_once(sum(self.counts.values()))):
            for batch in self._described(pa.concat_tables(run)).to_batches(4096):
                yield from batch.to_pylist()

    def by_reason(self, most: int) -> list[tuple[int, list[dict]]]:
        """For each change and reason: how many pairs have them, and the first few of those."""
        query = f"""
            WITH reasons AS (SELECT turn, min(uid) first, count(*) pairs, unnest(min(uid, {most})) uid
                             FROM explained GROUP BY turn, reason)
            FROM reasons JOIN explained USING (turn, uid) ORDER BY turn, first, uid
        """
        shown = pa.concat_tables(self._engine.tables(query))
        groups: dict[str, tuple[int, list[dict]]] = {}
        for row, pair in zip(shown.to_pylist(), self._described(shown).to_pylist(), strict=True):
            groups.setdefault(row["first"], (row["pairs"], []))[1].append(pair)
        return list(groups.values())

    def lacks_captions(self) -> bool:
        return bool(self._rows("FROM explained WHERE coalesce(place_before, place_after) IS NULL LIMIT 1"))

    def _rows(self, query: str) -> list[dict]:
        return pa.concat_tables(self._engine.tables(query)).to_pylist()

    def _described(self, pairs: pa.Table) -> pa.Table:
        texts = pa.schema({"origin": TEXT, "caption": TEXT})
        before, after = (
            take_rows(side.private / PAIRS_FILE, texts, pairs[f"place_{name}"]) for name, side in self._sides.items()
        )
        columns = {name: pairs[name] for name in ("uid", "change", "reason")}
        columns |= {name: pc.coalesce(after[name], before[name]) for name in texts.names}
        columns["caption_before"] = pc.if_else(pc.equal(pairs["change"], "edited"), before["caption"], None)
        return pa.table(columns | {name: pairs[name] for name in ("reviewer", "note")})


@contextmanager
def compared(first: Side, second: Side) -> Iterator[Diff]:
    """What does not fit in memory goes to the workdir, unless that knows neither version or may only be read."""
    homes = (side.private.parent for side in (first, second) if side.private.is_dir())
    with spilling(next((home for home in homes if os.access(home, os.W_OK)), None)) as engine:
        yield Diff(engine, first, second)


def _placed(private: Path) -> Iterator[pa.Table]:
    start = 0
    for table in private_tables(private, PAIRS_FILE, ["uid"]) or ():
        yield table.append_column("place", pa.array(np.arange(start, start := start + len(table))))


def _with(tables: Tables | Sequence[pa.Table | None], **columns: pa.DataType) -> Iterator[pa.Table]:
    """`uid` and these columns, which are null where a table lacks them. There need be no table."""
    schema = pa.schema({"uid": TEXT} | columns)
    yield schema.empty_table()
    for table in filter(None, tables):
        found = (table[name] if name in table.column_names else pa.nulls(len(table)) for name in schema.names)
        yield pa.table(list(found), schema.names).cast(schema)
