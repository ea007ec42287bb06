"""select: choose the subset, and say of every other pair why it was left out."""

from pathlib import Path

from clipsieve.features.fates import write_fates
from clipsieve.features.subsets import write_subset
from clipsieve.selection.choose import choose
from clipsieve.stages.job import Job
from clipsieve.store.artifacts import Summary


def run(job: Job, out: Path) -> Summary:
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
