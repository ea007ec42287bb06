"""Runs every trial of a comparison and sums them up."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from clipsieve.errors import UserError
from clipsieve.evaluation.bootstrap import interval
from clipsieve.features.fates import Fate
from clipsieve.progress import log
from clipsieve.selection.choose import choose
from clipsieve.stages.job import DEFINITIONS, Job
from clipsieve.stages.runner import run_pipeline
from clipsieve.store.artifacts import key_of
from clipsieve.store.in_use import in_use
from clipsieve.studies.compare.accuracy import Exam, accuracy_draws, chance_of_winning
from clipsieve.studies.compare.output import BASE, CLEAN_POOL, POOL, TARGET, Comparison, write_csv, write_plot
from clipsieve.studies.compare.request import Request
from clipsieve.studies.compare.trials import TRIAL_FORMAT, Pairs, run_trial
from clipsieve.training.recipe import Recipe

COMPARISON_FORMAT = 1
FEWEST_HELD_OUT = 10


@dataclass(frozen=True)
class Entry:
    method: str
    fraction: float | None
    pairs: int
    rivals: np.ndarray  # seeds × held-out pairs


def compare(job: Job, request: Request) -> Path:
    """The folder that holds `compare.json`, `.csv` and `.png`. `job` has the request's scoring settings."""
    with in_use(job.store.workdir):
        run_pipeline(job, "hygiene")
        exam, pool = _exam(job), job.artifact("embed").summary["pool"]["pairs"]
        if min(it.budget(pool) for it in request.selections(job.settings)) < 2:
            raise UserError(f"training needs two of the pool's {pool:,} pairs; raise the smallest of --fractions")
        run_pipeline(job, "score")
        formats = COMPARISON_FORMAT, TRIAL_FORMAT, DEFINITIONS["train"].revision
        key = key_of(formats, job.key("select"), asdict(request), asdict(Recipe()))
        return job.store.make("compare", key, partial(_write, job, request, exam)).path


def _exam(job: Job) -> Exam:
    target = job.features("target")
    exam = Exam.of(target.only(np.flatnonzero(job.fates(target) == Fate.HELD_OUT)), job.settings.seed)
    if (count := len(exam.answer_N)) < FEWEST_HELD_OUT:
        raise UserError(
            f"{count} of the target's pairs are held out, and judging needs {FEWEST_HELD_OUT}; "
            "raise --held-out, or give a larger target"
        )
    if len(exam.captions_CD) < 2:
        raise UserError("the held-out pairs all have one caption, so no answer can be wrong; give a more varied target")
    return exam


def _write(job: Job, request: Request, exam: Exam, out: Path) -> None:
    comparison = _summed_up(list(_entries(job, request, exam)), request, exam)
    (out / "compare.json").write_text(json.dumps(comparison, indent=1), encoding="utf-8")
    write_csv(comparison, out / "compare.csv")
    write_plot(comparison, out / "compare.png")


def _entries(job: Job, request: Request, exam: Exam) -> Iterator[Entry]:
    pool, whole_target = job.features("pool"), job.features("target")
    target = Pairs.of(whole_target, np.flatnonzero(job.fates(whole_target) == Fate.KEPT))
    seeds = range(job.settings.seed, job.settings.seed + request.seeds)

    def entry(method: str, fraction: float | None, pairs_by_seed: list[Pairs]) -> Entry:
        log.info("compare: %s, %s pairs", method, f"{len(pairs_by_seed[0]):,}")
        beside = [target] if request.with_target and method != TARGET else []
        rivals = [
            run_trial(job, [pairs, *beside], Recipe(steps=request.steps, seed=seed), exam)
            for pairs, seed in zip(pairs_by_seed, seeds, strict=True)
        ]
        return Entry(method, fraction, len(pairs_by_seed[0]), np.stack(rivals))

    for select in request.selections(job.settings):
        # The luck of its draw is part of what `random` offers. The other selectors give one subset.
        chosen = [choose(job, select, seed) for seed in (seeds if select.method == "random" else seeds[:1])]
        subsets = [Pairs.of(pool, it.rows, it.weights) for it in chosen]
        yield entry(select.method, select.fraction, subsets * (len(seeds) // len(subsets)))

    yield Entry(BASE, None, 0, exam.rivals(job.features("pool").heads)[None])
    yield entry(TARGET, None, [target] * len(seeds))
    fates = job.fates(pool)
    whole, clean = np.flatnonzero(fates != Fate.TEST_COPY), np.flatnonzero(fates == Fate.KEPT)
    yield entry(POOL, None, [Pairs.of(pool, whole)] * len(seeds))
    if len(clean) < len(whole):  # or hygiene's gain would pass for the selectors'
        yield entry(CLEAN_POOL, None, [Pairs.of(pool, clean)] * len(seeds))


def _summed_up(entries: list[Entry], request: Request, exam: Exam) -> Comparison:
    captions = len(exam.captions_CD)
    wins = [chance_of_winning(it.rivals, captions, request.choices) for it in entries]
    draws = [accuracy_draws(it) for it in wins]
    of_pool = draws[[it.method for it in entries].index(POOL)]
    results = [
        {
            "method": it.method,
            "fraction": it.fraction,
            "pairs": it.pairs,
            "accuracy": interval([drawn]),
            "against_pool": interval([drawn - of_pool]),
            "by_seed": (100 * won.mean(1)).tolist(),
        }
        for it, won, drawn in zip(entries, wins, draws, strict=True)
    ]
    sizes = {"held_out_pairs": len(exam.answer_N), "captions": captions}
    return {"format": COMPARISON_FORMAT, "request": asdict(request), **sizes, "results": results}
