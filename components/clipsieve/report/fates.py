"""Where the pairs went: every pair that was read is counted once, as kept or under its reason."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow.compute as pc

from clipsieve.report.sample import ReportedRun
from clipsieve.report.terms import REASONS, USED, Reason, reason_named

# Fillers of each kind, under their names in the select stage's summary.
FILLERS = {"out_of_reach": "Selected, but out of the target's reach", "refilled": "Selected, but rejected by hygiene"}


@dataclass(frozen=True)
class FateCount:
    reason: Reason
    pairs: int


def pool_fates(run: ReportedRun) -> list[FateCount]:
    select = run.select.summary
    selected = _counted({name: pairs for name, pairs in select["reasons"].items() if name != "filler"})
    fillers = [FateCount(replace(REASONS["filler"], label=label), select[name]) for name, label in FILLERS.items()]
    others = _counted(select["left_out"] | run.embed.summary["pool"]["reasons"])
    return [fate for fate in (*selected, *fillers, *others) if fate.pairs]


def target_fates(run: ReportedRun) -> list[FateCount]:
    if not run.target:
        return []
    counts = {count["values"]: count["counts"] for count in pc.value_counts(run.reasons["target"]).to_pylist()}
    return [FateCount(USED, counts.pop("kept")), *_counted(counts | run.embed.summary["target"]["reasons"])]


def _counted(counts: Mapping[str, int]) -> list[FateCount]:
    """In the order of the table of reasons, and then the skipped."""
    names = dict.fromkeys([*REASONS, *sorted(counts)])
    return [FateCount(reason_named(name), counts[name]) for name in names if name in counts]
