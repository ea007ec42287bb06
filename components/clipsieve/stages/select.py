"""select: choose the subset, and say of every other pair why it was left out."""

from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.features.fates import write_fates
from clipsieve.features.subsets import write_subset
from clipsieve.selection.choose import choose
from clipsieve.settings.select import NO_TARGET
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Summary

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def check(job: "Job") -> None:
    if job.settings.select.method == "coverage" and "target" not in job.roles:
        raise UserError(f"select.method=coverage {NO_TARGET}")
    if job.settings.select.prompt and "prompt" not in job.settings.score.needed(job.settings):
        raise UserError(
            f"select.prompt is set, but select.method={job.settings.select.method} does not read it; "
            "set select.method to prompt or iwl, or select.gate=prompt"
        )


def key(job: "Job") -> object:
    return job.settings.select.fingerprint(), job.settings.seed


def run(job: "Job", out: Path) -> Summary:
    settings, chosen = job.settings.select, choose(job)
    pool, pairs = chosen.pool, len(chosen.rows)
    lines = [f"{pairs:,} of {len(pool):,} pairs, by {settings.method}"]
    for count, which in ((chosen.out_of_reach, "out of the target's reach"), (chosen.refilled, "rejected by hygiene")):
        if count:
            lines.append(f"{count:,} of them {which}; unset select.fraction to keep such pairs out")
    if (short := settings.budget(len(pool)) - pairs) and settings.fraction:
        lines.append(f"{short:,} short of the budget, because all the rest copy test images")
    elif short:
        lines.append(
            f"under {settings.share:.0%}, because the rest are out of the target's reach or rejected by hygiene"
        )
    return {
        "pairs": pairs,
        "subset": write_subset(out, pool.uids.take(chosen.rows), chosen.scores, chosen.weights),
        "left_out": write_fates(out / "left_out.parquet", pool, chosen.fates),
        "out_of_reach": chosen.out_of_reach,
        "refilled": chosen.refilled,
        "headline": "\n".join(lines),
    }


DEFINITION = Definition(revision=2, check=check, key=key, run=run)
