"""People's decisions, by row, and what they make of hygiene's verdicts."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch

from clipsieve.features.fates import NO_TWIN, TEST_DATA, Fate
from clipsieve.features.stored import Features
from clipsieve.features.subsets import find_rows
from clipsieve.features.uids import ABSENT
from clipsieve.readers.decisions import Decision, Decisions

LIFTED_BY_A_CAPTION = Fate.CAPTION_MISMATCH, Fate.DUPLICATE  # verdicts on the caption that was replaced
SAME_IMAGE = 0.99  # a cosine, which is asked only of two pairs that share their uid


@dataclass(frozen=True)
class Decided:
    """Of a whole pool or target."""

    by_row: dict[int, Decision] = field(default_factory=dict)
    captions: dict[int, str] = field(default_factory=dict)  # those that differ from the stored ones

    @staticmethod
    def of(features: Features, by_row: dict[int, Decision]) -> "Decided":
        given = {row: decision.caption for row, decision in sorted(by_row.items()) if decision.caption}
        stored = dict(zip(given, features.column("caption", np.array(list(given), int)), strict=True))
        return Decided(by_row, {row: caption for row, caption in given.items() if caption != stored[row].strip()})

    def rows(self, action: str) -> np.ndarray:
        return np.array(sorted(row for row, decision in self.by_row.items() if decision.action == action), int)

    def overrule(self, verdicts: np.ndarray, twins: np.ndarray, *, has_grown: bool) -> np.ndarray:
        """Each row's fate. `twins` has the row that each one repeats: a repeat must not stand in for a dropped pair.

        In a pool that has grown, the dropped pair may itself count as the repeat of a newcomer, which then goes too.
        """
        fates, corrected, dropped = verdicts.copy(), np.array(list(self.captions), int), self.rows("drop")
        originals = np.where(twins == NO_TWIN, np.arange(len(twins)), twins)
        fates[np.isin(originals, originals[dropped] if has_grown else dropped)] = Fate.DROPPED_BY_DECISION
        fates[corrected[np.isin(fates[corrected], LIFTED_BY_A_CAPTION)]] = Fate.KEPT
        fates[dropped], fates[self.rows("keep")] = Fate.DROPPED_BY_DECISION, Fate.KEPT
        fates = np.where(np.isin(verdicts, TEST_DATA), verdicts, fates)
        fates[dropped[fates[dropped] == Fate.HELD_OUT]] = Fate.DROPPED_BY_DECISION  # or `compare` would judge by it
        return fates


def place_decisions(
    decisions: Decisions, pool: Features, target: Features | None
) -> tuple[dict[str, Decided], list[str]]:
    """The decisions of each role, and the uids that name no readable pair.

    A uid is the pool's if both have it. Both are trained on, so a decision holds for the same pair in the other.
    """
    in_pool, left = _by_row(decisions, pool)
    if target is None:
        return {"pool": Decided.of(pool, in_pool)}, sorted(left)
    in_target, left = _by_row(left, target)
    from_pool = _same_pairs(in_pool, pool, target) | _same_dropped_images(in_pool, pool, target)
    return {
        "pool": Decided.of(pool, _same_pairs(in_target, target, pool) | in_pool),
        "target": Decided.of(target, from_pool | in_target),
    }, sorted(left)


def _same_pairs(by_row: dict[int, Decision], source: Features, other: Features) -> dict[int, Decision]:
    """Decisions on rows of `source`, for the rows of `other` that have the very same image and caption."""
    by_content = dict(zip(source.column("content", np.array(list(by_row), int)), by_row.values(), strict=True))
    wanted = np.array(list(by_content), np.uint64)
    same: dict[int, Decision] = {}
    for key, rows, places in other.by_shard(np.arange(len(other) if by_row else 0)):
        contents = other.shard_table(key, ["content"])["content"].to_numpy()[places]
        found = np.isin(contents, wanted)
        same |= dict(zip(rows[found].tolist(), map(by_content.__getitem__, contents[found].tolist()), strict=True))
    return same


def _same_dropped_images(by_row: dict[int, Decision], pool: Features, target: Features) -> dict[int, Decision]:
    """A target that was drawn from the pool keeps uids and images, but may have labels for captions, or other files."""
    dropped = np.array([row for row, decision in by_row.items() if decision.action == "drop"], int)
    rows = find_rows(target, pool.uids_of(dropped))
    dropped, rows = dropped[rows != ABSENT], rows[rows != ABSENT]
    # A uid alone proves nothing: both tables may just number their rows.
    same = (torch.cosine_similarity(pool.take(dropped)[0], target.take(rows)[0]) >= SAME_IMAGE).numpy()
    return {int(row): by_row[int(its)] for row, its in zip(rows[same], dropped[same], strict=True)}


def _by_row(decisions: Decisions, features: Features) -> tuple[dict[int, Decision], Decisions]:
    """Those that name a pair of `features`, and the others."""
    rows = dict(zip(decisions, find_rows(features, pa.array(list(decisions), pa.string())).tolist(), strict=True))
    found = {rows[uid]: decision for uid, decision in decisions.items() if rows[uid] != ABSENT}
    return found, {uid: decision for uid, decision in decisions.items() if rows[uid] == ABSENT}
