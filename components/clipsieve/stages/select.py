"""select: choose the subset, and say of every other pair why it was left out."""

from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.selection.scorers import needed_scorers
from clipsieve.selection.selectors import scores_read, selector_of, settings_in_use
from clipsieve.settings.curation import Select
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Summary

if TYPE_CHECKING:
    from clipsieve.features.stored import Features
    from clipsieve.selection.choose import Selection
    from clipsieve.stages.job import Job

NO_TARGET = (
    "needs a target; set target.path to a few hundred pairs of your domain, "
    "or describe the domain in select.prompt and set select.method=prompt"
)


def unread(job: "Job") -> set[str]:
    return set() if scores_read(job.settings.select) else {"score"}


def check_target(job: "Job") -> None:
    if selector_of(job.settings.select).needs_target and "target" not in job.roles:
        raise UserError(f"select.method={job.settings.select.method} {NO_TARGET}")


def check(job: "Job") -> None:
    check_target(job)
    select = job.settings.select
    if select.prompt and not any(scorer.reads_prompt for scorer in needed_scorers(job.settings.score, select).values()):
        raise UserError(
            f"select.prompt is set, but select.method={select.method} does not read it; "
            "set select.method to prompt or iwl, or select.gate=prompt"
        )


def key(job: "Job") -> object:
    return settings_in_use(job.settings.select), job.settings.seed


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.features.fates import write_fates
    from clipsieve.features.subsets import write_subset

    select, pool = job.settings.select, job.features("pool")
    chosen = choose_subset(job, pool, select, job.settings.seed)
    pairs = len(chosen.rows)
    lines = [f"{pairs:,} of {len(pool):,} pairs, by {select.method}"]
    for count, which in ((chosen.out_of_reach, "out of the target's reach"), (chosen.refilled, "rejected by hygiene")):
        if count:
            lines.append(f"{count:,} of them {which}; unset select.fraction to keep such pairs out")
    if (short := select.budget(len(pool)) - pairs) and select.fraction:
        lines.append(f"{short:,} short of the budget, because all the rest copy test images")
    elif short:
        lines.append(f"under {select.share:.0%}, because the rest are out of the target's reach or rejected by hygiene")
    return {
        "pairs": pairs,
        "subset": write_subset(out, pool.uids.take(chosen.rows), chosen.scores, chosen.weights),
        "left_out": write_fates(out / "left_out.parquet", pool, chosen.fates),
        "out_of_reach": chosen.out_of_reach,
        "refilled": chosen.refilled,
        "headline": "\n".join(lines),
    }


def choose_subset(job: "Job", pool: "Features", select: Select, seed: int) -> "Selection":
    """`select` need not be the job's own, if the job has computed the scores that it reads."""
    from clipsieve.selection.choose import choose

    score_files = sorted(job.artifact("score").path.glob("*.parquet")) if scores_read(select) else []
    target = job.clean_features("target") if selector_of(select).needs_target else None
    return choose(pool, job.fates(pool), select, seed, score_files, target)


DEFINITION = Definition(revision=2, unread=unread, check=check, key=key, run=run)
