"""Where the pairs went: every pair that was read is counted once, as kept or under its reason."""

from dataclasses import dataclass

from clipsieve.report.sample import ReportedRun

REASON_LABELS = {
    "budget": "Beyond the budget",
    "out_of_reach": "Out of the target's reach",
    "gate": "Below the gate",
    "duplicate": "Near-duplicate",
    "caption_mismatch": "Caption does not fit",
    "test_copy": "Copy of a test image",
    "test_group": "Of a test patient",
    "held_out": "Held out",
    "dropped_by_decision": "Dropped by a decision",
}
# Picks that only fill a given `select.fraction`, under their names in the select stage's summary.
FILLERS = {"out_of_reach": "Selected, but out of the target's reach", "refilled": "Selected, but rejected by hygiene"}


@dataclass(frozen=True)
class FateCount:
    label: str
    pairs: int
    series: str


def pool_fates(run: ReportedRun) -> list[FateCount]:
    select = run.select.summary
    fillers = [FateCount(label, select[name], "filler") for name, label in FILLERS.items() if select[name]]
    selected = FateCount("Selected", select["pairs"] - sum(filler.pairs for filler in fillers), "subset")
    return [selected, *fillers, *_left_out(select["left_out"], run.embed.summary["pool"]["reasons"])]


def target_fates(run: ReportedRun) -> list[FateCount]:
    if not run.clean_target:
        return []
    dropped = run.hygiene.summary["target"] if run.hygiene else {}
    used = FateCount("Used", len(run.clean_target), "target")
    return [used, *_left_out(dropped, run.embed.summary["target"]["reasons"])]


def _left_out(dropped: dict[str, int], skipped: dict[str, int]) -> list[FateCount]:
    """Both count pairs by reason. Skipped pairs could not be read."""
    fates = [FateCount(label, dropped[name], name) for name, label in REASON_LABELS.items() if dropped.get(name)]
    return fates + [FateCount(f"Skipped: {reason}", pairs, "skipped") for reason, pairs in sorted(skipped.items())]
