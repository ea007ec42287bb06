"""How two versions of a subset differ, pair by pair, and why."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from clipsieve.versioning.private import LEFT_OUT_FILE, PAIRS_FILE, read_private
from clipsieve.versioning.subset_contents import DECISIONS_FILE, read_members, read_shared_decisions

CHANGES = ("kept", "added", "removed", "edited", "reweighted")
TEXT = pa.large_string()


@dataclass(frozen=True)
class Side:
    files: Path  # of the version
    private: Path  # what the workdir keeps beside it, which may be missing


def compare(first: Path, second: Path) -> pa.Table:
    """`uid` and `change` for each pair of either: added, removed, edited, reweighted or kept."""
    before, after = (read_members(side).select(["uid", "content", "weight"]) for side in (first, second))
    both = before.join(after, "uid", join_type="full outer", right_suffix="_after")
    changes = {
        "added": pc.is_null(both["content"]),
        "removed": pc.is_null(both["content_after"]),
        "edited": pc.not_equal(both["content"], both["content_after"]),
        "reweighted": pc.not_equal(both["weight"], both["weight_after"]),
    }
    change = pc.case_when(pc.make_struct(*changes.values(), field_names=list(changes)), *changes, "kept")
    return pa.table({"uid": both["uid"], "change": change}).sort_by("uid")


def explained(changes: pa.Table, first: Side, second: Side) -> pa.Table:
    """The pairs that differ, with their reasons, origins, captions and decisions. What is not known is null."""
    changes = changes.filter(pc.field("change") != "kept")
    changes = changes.take(pc.sort_indices(pc.index_in(changes["change"], pa.array(CHANGES))))
    uids = changes["uid"]

    def of(table: pa.Table | None, column: str) -> pa.ChunkedArray:
        if table is None or column not in table.column_names:
            return pa.chunked_array([pa.nulls(len(uids), TEXT)])
        return table[column].take(pc.index_in(uids, table["uid"].cast(TEXT).combine_chunks())).cast(TEXT)

    def where(condition: pa.ChunkedArray, text: str | pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.if_else(condition, pa.scalar(text, TEXT) if isinstance(text, str) else text, pa.scalar(None, TEXT))

    before, after = (read_private(side.private, PAIRS_FILE) for side in (first, second))
    left_out = read_private(second.private, LEFT_OUT_FILE)
    decisions = read_private(second.private, DECISIONS_FILE) or read_shared_decisions(second.files)
    corrected, was_corrected = (
        pc.equal(of(read_shared_decisions(side.files), "corrected"), "true").fill_null(False)
        for side in (second, first)
    )
    is_added, is_removed, is_edited = (pc.equal(changes["change"], name) for name in ("added", "removed", "edited"))
    dropped = where(pc.equal(of(decisions, "action"), "drop"), "dropped_by_decision")
    gone = where(pc.and_(is_removed, left_out is not None), "left_the_pool")
    reasons = (
        where(is_added, of(read_members(second.files), "reason")),
        where(is_removed, pc.coalesce(of(left_out, "reason"), dropped, gone)),
        where(pc.and_(is_edited, corrected), "caption_corrected"),
        where(pc.and_(is_edited, was_corrected), "correction_undone"),
        where(is_edited, "changed_in_the_pool"),
    )
    columns = {name: pc.coalesce(of(after, name), of(before, name)) for name in ("origin", "caption")}
    columns["caption_before"] = where(is_edited, of(before, "caption"))
    columns |= {name: of(decisions, name) for name in ("reviewer", "note")}
    return pa.table({"uid": uids, "change": changes["change"], "reason": pc.coalesce(*reasons)} | columns)
