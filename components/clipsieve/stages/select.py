"""select: choose the subset, and say of every other pair why it was left out."""

from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.progress import log
from clipsieve.readers.decisions import UNSET_FILE
from clipsieve.selection.scorers import needed_scorers
from clipsieve.selection.selectors import scores_read, selector_of, settings_in_use
from clipsieve.settings.curation import Select
from clipsieve.stages.definition import Definition
from clipsieve.stages.earlier import earlier_identity, earlier_rows, was_decided_on
from clipsieve.stages.sharing import crew_of, in_parts, pool_pieces
from clipsieve.store.artifacts import Summary
from clipsieve.store.crew import ALONE, Crew

if TYPE_CHECKING:
    from clipsieve.features.stored import Features
    from clipsieve.selection.choose import Given, Selection
    from clipsieve.stages.job import Job

IGNORED_FILE = "ignored_decisions.parquet"
UIDS_SHOWN = 3
MOST_OF_THE_POOL = 0.8  # in reach
NO_TARGET = (
    "needs a target; set target.path to a few hundred pairs of your domain or to a text file of class names, "
    "or describe the domain in select.prompt and set select.method=prompt"
)


def unread(job: "Job") -> set[str]:
    return set() if scores_read(job.settings.select) else {"score"}


def check_target(job: "Job") -> None:
    if selector_of(job.settings.select).needs_target and not job.has_domain:
        raise UserError(f"select.method={job.settings.select.method} {NO_TARGET}")


def check(job: "Job") -> None:
    check_target(job)
    job.own_key("select")  # finds the earlier subset
    job.names_key()  # and the model that embeds names
    select = job.settings.select
    if select.prompt and not any(scorer.reads_prompt for scorer in needed_scorers(job.settings.score, select).values()):
        raise UserError(
            f"select.prompt is set, but select.method={select.method} does not read it; "
            "set select.method to prompt or iwl, or select.gate=prompt"
        )
    if not select.decisions:
        _warn_of_unread_decisions(job)


def _warn_of_unread_decisions(job: "Job") -> None:
    loss = "without it, dropped pairs are trained on and corrected captions are lost"
    if was_decided_on(job):
        log.warning("select: the earlier subset was made with decisions, so set select.decisions; %s", loss)
    elif (file := job.store.workdir / UNSET_FILE).is_file():
        log.warning("select: a review saves to %s, so set select.decisions to it; %s", file, loss)


def key(job: "Job") -> object:
    return settings_in_use(job.settings.select), job.settings.seed, earlier_identity(job)


def pieces(job: "Job") -> int:
    return pool_pieces(job) if selector_of(job.settings.select).shares_work and not job.find("select") else 0


def _shared_work(job: "Job", crew: Crew) -> None:
    if selector_of(select := job.settings.select).shares_work:
        _choose(job, _given(job, job.features("pool"))[0], select, job.settings.seed, crew)


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.features.fates import write_fates
    from clipsieve.features.subsets import write_subset
    from clipsieve.selection.pair_table import write_choices
    from clipsieve.selection.stand_ins import SMALL_TARGET

    select, pool = job.settings.select, job.features("pool")
    given, earlier_pairs = _given(job, pool)
    chosen = _choose(job, given, select, job.settings.seed, crew_of(job, "select"))
    summary = {
        "pairs": len(chosen.rows),
        "subset": write_subset(out, pool, chosen.rows, chosen.scores, chosen.weights),
        "reasons": write_choices(out, chosen),
        "left_out": write_fates(out / "left_out.parquet", pool, chosen.fates),
        "out_of_reach": chosen.out_of_reach,
        "refilled": chosen.refilled,
    }
    lines = _size_lines(chosen, select, len(pool.census()))
    if selector_of(select).needs_target and job.names():
        lines.append(f"the target is {len(job.names()):,} names, for which their best pool pairs stand in")
    elif select.method == "coverage" and 1 < (examples := len(job.before_decisions().domain())) < SMALL_TARGET:
        lines += _small_target_lines(examples, chosen)
    if select.extend:
        summary["earlier"] = counts = _earlier_counts(given, earlier_pairs, chosen)
        lines.append(f"of the earlier subset: {_listed(counts)}")
    if job.decisions():
        summary["decisions"], ignored = _decision_counts(job, pool, given, out)
        lines += ignored
    return summary | {"headline": "\n".join(lines)}


def choose_subset(job: "Job", pool: "Features", select: Select, seed: int) -> "Selection":
    """`select` need not be the job's own, if the job has computed the scores that it reads."""
    return _choose(job, _given(job, pool)[0], select, seed, ALONE)


def _choose(job: "Job", given: "Given", select: Select, seed: int, crew: Crew) -> "Selection":
    from clipsieve.selection.choose import choose

    blind = job.before_decisions()
    score = job.artifact("score").path if scores_read(select) else None
    target = blind.domain() if selector_of(select).needs_target else None
    return choose(blind.features("pool"), given, select, seed, score, target, crew)


def _given(job: "Job", pool: "Features") -> tuple["Given", int]:
    """With the size of the earlier subset, some of which may have left the pool."""
    import numpy as np

    from clipsieve.features.fates import Fate, read_twins
    from clipsieve.selection.choose import Given

    earlier, earlier_pairs = earlier_rows(job, pool)
    verdicts, fates, decided = job.before_decisions().fates(pool), job.fates(pool), job.decided("pool")
    undisputed = np.setdiff1d(earlier, [*decided.rows("drop"), *decided.rows("keep")])
    fates[undisputed] = verdicts[undisputed]  # they do not go with a twin that is dropped
    late = pool.let_through()
    verdicts[late[verdicts[late] == Fate.KEPT]] = Fate.BUDGET  # the selector would not see them without the decisions
    twins = read_twins(pool, job.hygiene_folder())
    return Given(verdicts, fates, twins, decided.rows("keep"), earlier), earlier_pairs


def _size_lines(chosen: "Selection", select: Select, pool_pairs: int) -> list[str]:
    lines = [f"{len(chosen.rows):,} of {pool_pairs:,} pairs, by {select.method}"]
    for count, which in ((chosen.out_of_reach, "out of the target's reach"), (chosen.refilled, "rejected by hygiene")):
        if count:
            lines.append(f"{count:,} of them {which}; unset select.fraction to keep such pairs out")
    if (short := select.budget(pool_pairs) - len(chosen.rows)) > 0 and select.fraction:
        rest = "are test data or dropped" if select.decisions else "copy test images"
        lines.append(f"{short:,} short of the budget, because all the rest {rest}")
    elif short > 0:
        lines.append(f"under {select.share:.0%}, because the rest are out of the target's reach or rejected by hygiene")
    return lines


def _small_target_lines(examples: int, chosen: "Selection") -> list[str]:
    share = (chosen.seen["score"].drop_null().to_numpy() > 0).mean()
    lines = [
        f"the target has only {examples} pairs, so the pool's pairs around them count as the target too",
        f"{share:.0%} of the clean pool is then in reach; more pairs, or a file of class names, aim better",
    ]
    if share >= MOST_OF_THE_POOL:
        lines.append("that rules hardly anything out, even if the pool lacks your domain, so look at the picks")
    return lines


def _earlier_counts(given: "Given", earlier_pairs: int, chosen: "Selection") -> dict[str, int]:
    from clipsieve.features.fates import Fate

    fates = chosen.fates[given.earlier]
    stay, dropped = (int((fates == fate).sum()) for fate in (Fate.KEPT, Fate.DROPPED_BY_DECISION))
    gone = {"left_the_pool": earlier_pairs - len(fates), "became_test_data": len(fates) - stay - dropped}
    return {"stay": stay, "dropped": dropped} | gone


def _decision_counts(job: "Job", pool: "Features", given: "Given", out: Path) -> tuple[dict[str, int], list[str]]:
    """With lines for the headline. The decisions that had no effect are listed in `out`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from clipsieve.features.fates import Fate

    placed, unknown = job.placed_decisions()
    refused = pool.uids_of(given.kept[given.fates[given.kept] != Fate.KEPT]).to_pylist()
    counts = {
        "kept": len(given.kept) - len(refused),
        "dropped": sum(len(decided.rows("drop")) for decided in placed.values()),
        "corrected": sum(len(decided.captions) for decided in placed.values()),
    }
    lines, ignored = [f"decisions: {_listed(counts) or 'none has an effect'}"], []
    for reason, uids, words in (("unknown", unknown, "an unknown uid"), ("refused", refused, "test data to keep")):
        counts[reason] = len(uids)
        ignored += [{"uid": uid, "reason": reason} for uid in uids]
        if uids:
            lines.append(f"{len(uids):,} ignored for naming {words}: {', '.join(uids[:UIDS_SHOWN])}")
            lines[-1] += f" and more in {IGNORED_FILE}" * (len(uids) > UIDS_SHOWN)
            log.warning("select: of the decisions, %s", lines[-1])
    if ignored:
        pq.write_table(pa.Table.from_pylist(ignored), out / IGNORED_FILE)
    return counts, lines


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)


DEFINITION = Definition(
    revision=7, unread=unread, check=check, key=key, run=run, run_part=in_parts("select", _shared_work), pieces=pieces
)
