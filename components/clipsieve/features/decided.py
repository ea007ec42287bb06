"""People's decisions, by row, and what they make of hygiene's verdicts."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from clipsieve.features.fates import TEST_DATA, Fate
from clipsieve.features.stored import Features
from clipsieve.features.subsets import ABSENT, find_rows
from clipsieve.readers.decisions import Decision, Decisions

LIFTED_BY_A_CAPTION = Fate.CAPTION_MISMATCH, Fate.DUPLICATE  # verdicts on the caption that was replaced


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

    def overrule(self, verdicts: np.ndarray, twins: np.ndarray) -> np.ndarray:
        """Each row's fate. `twins` has the row that each one repeats: a repeat must not stand in for a dropped pair."""
        fates, corrected, dropped = verdicts.copy(), np.array(list(self.captions), int), self.rows("drop")
        fates[np.isin(twins, dropped)] = Fate.DROPPED_BY_DECISION
        fates[corrected[np.isin(fates[corrected], LIFTED_BY_A_CAPTION)]] = Fate.KEPT
        fates[dropped], fates[self.rows("keep")] = Fate.DROPPED_BY_DECISION, Fate.KEPT
        fates = np.where(np.isin(verdicts, TEST_DATA), verdicts, fates)
        fates[dropped[fates[dropped] == Fate.HELD_OUT]] = Fate.DROPPED_BY_DECISION  # or `compare` would judge by it
        return fates


def place_decisions(
    decisions: Decisions, pool: Features, target: Features | None
) -> tuple[dict[str, Decided], list[str]]:
    """The decisions of each role, and the uids that name no readable pair.

    A uid is the pool's if both have it. The target is trained on too, so a decision holds for the very same pair there.
    """
    in_pool, left = _by_row(decisions, pool)
    placed = {"pool": Decided.of(pool, in_pool)}
    if target is not None:
        in_target, left = _by_row(left, target)
        by_content = dict(zip(pool.column("content", np.array(list(in_pool), int)), in_pool.values(), strict=True))
        contents = enumerate(target.column("content", np.arange(len(target))))
        same = {row: by_content[content] for row, content in contents if content in by_content}
        placed["target"] = Decided.of(target, same | in_target)
    return placed, sorted(left)


def _by_row(decisions: Decisions, features: Features) -> tuple[dict[int, Decision], Decisions]:
    """Those that name a pair of `features`, and the others."""
    rows = dict(zip(decisions, find_rows(features, pa.array(list(decisions), pa.string())).tolist(), strict=True))
    found = {rows[uid]: decision for uid, decision in decisions.items() if rows[uid] != ABSENT}
    return found, {uid: decision for uid, decision in decisions.items() if rows[uid] == ABSENT}
