"""Where the pairs went: every pair that was read is counted once, as kept or under its reason."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from clipsieve.settings.source import Role

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

REASONS = {
    "budget": "Beyond the budget",
    "out_of_reach": "Out of the target's reach",
    "gate": "Below the gate",
    "duplicate": "Near-duplicate",
    "caption_mismatch": "Caption does not fit",
    "test_copy": "Copy of a test image",
    "held_out": "Held out",
}
# Picks that only fill a given `select.fraction`, under their names in the select stage's summary.
FILLERS = {"out_of_reach": "Selected, but out of the target's reach", "refilled": "Selected, but rejected by hygiene"}


@dataclass(frozen=True)
class Fate:
    label: str
    pairs: int
    series: str


def pool_fates(job: "Job") -> list[Fate]:
    select = job.artifact("select").summary
    fillers = [Fate(label, select[name], "filler") for name, label in FILLERS.items() if select[name]]
    selected = Fate("Selected", select["pairs"] - sum(fate.pairs for fate in fillers), "subset")
    return [selected, *fillers, *_left_out(select["left_out"]), *_skipped(job, "pool")]


def target_fates(job: "Job") -> list[Fate]:
    if "target" not in job.roles:
        return []
    counts = {"kept": job.artifact("embed").summary["target"]["pairs"]}
    if "hygiene" in job.needs("report"):
        counts |= job.artifact("hygiene").summary["target"]
    return [Fate("Used", counts.pop("kept"), "target"), *_left_out(counts), *_skipped(job, "target")]


def _left_out(counts: dict[str, int]) -> list[Fate]:
    return [Fate(label, counts[reason], reason) for reason, label in REASONS.items() if counts.get(reason)]


def _skipped(job: "Job", role: Role) -> list[Fate]:
    reasons = job.artifact("embed").summary[role]["reasons"]
    return [Fate(f"Skipped: {reason}", count, "skipped") for reason, count in sorted(reasons.items())]
