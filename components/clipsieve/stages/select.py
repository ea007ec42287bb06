"""select: choose the subset, and say of every other pair why it was left out."""

from pathlib import Path

from clipsieve.data.clean import write_fates
from clipsieve.data.subsets import write_subset
from clipsieve.pipeline.job import Job
from clipsieve.pipeline.store import Summary
from clipsieve.selection.choose import choose


def run(job: Job, out: Path) -> Summary:
    settings, chosen = job.settings.select, choose(job)
    pool, pairs = chosen.pool, len(chosen.rows)
    lines = [f"{pairs:,} of {len(pool):,} pairs, by {settings.method}"]
    if chosen.refilled:
        lines.append(
            f"{chosen.refilled:,} that hygiene dropped fill the budget; lower select.fraction to keep them out"
        )
    if short := settings.budget(len(pool)) - pairs:
        lines.append(f"{short:,} short of the budget, because all the rest copy test images")
    return {
        "pairs": pairs,
        "subset": write_subset(out, pool.uids.take(chosen.rows), chosen.scores, chosen.weights),
        "left_out": write_fates(out / "left_out.parquet", pool, chosen.fates),
        "refilled": chosen.refilled,
        "headline": "\n".join(lines),
    }
