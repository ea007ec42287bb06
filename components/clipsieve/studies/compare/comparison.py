"""Runs and sums up the trials of a comparison. A trial trains heads on some pairs with one seed, and is stored."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from clipsieve.errors import UserError
from clipsieve.evaluation.bootstrap import interval
from clipsieve.features.fates import NEVER_USED, Fate
from clipsieve.features.stored import Features
from clipsieve.hardware import fast_arithmetic
from clipsieve.progress import log
from clipsieve.selection.selectors import scores_read, selector_of, settings_in_use
from clipsieve.stages.earlier import earlier_identity
from clipsieve.stages.job import DEFINITIONS, Job
from clipsieve.stages.runner import run_pipeline
from clipsieve.stages.select import choose_subset
from clipsieve.store.artifacts import key_of
from clipsieve.store.in_use import in_use
from clipsieve.studies.compare.accuracy import HeldOutRetrieval, accuracy_draws, chance_of_winning
from clipsieve.studies.compare.output import BASE, CLEAN_POOL, POOL, TARGET, Comparison, write_csv, write_plot
from clipsieve.studies.compare.recommendation import recommend
from clipsieve.studies.compare.request import Request
from clipsieve.training.heads import train_heads
from clipsieve.training.recipe import Recipe

COMPARISON_FORMAT = 2
FEWEST_HELD_OUT = 6
CLEAN_POOL_LENGTH = 5  # times the steps, since more pairs take longer to learn
TRIAL_FORMAT = 1


@dataclass(frozen=True)
class MethodResult:
    method: str
    fraction: float | None
    pairs: int
    rivals: np.ndarray  # seeds × held-out pairs


def compare(job: Job, request: Request) -> Path:
    """The folder that holds `compare.json`, `.csv` and `.png`. `job` has the request's scoring settings."""

    def write(out: Path) -> None:
        with fast_arithmetic():
            comparison = _summed_up(list(_run_trials(job, request, held_out)), request, held_out)
        (out / "compare.json").write_text(json.dumps(comparison, indent=1), encoding="utf-8")
        write_csv(comparison, out / "compare.csv")
        write_plot(comparison, out / "compare.png")

    with in_use(job.store.workdir):
        run_pipeline(job, "hygiene")
        target, selections = job.features("target"), request.selections(job.settings)
        held, kept = (target.only(np.flatnonzero(job.fates(target) == fate)) for fate in (Fate.HELD_OUT, Fate.KEPT))
        if len(held) < FEWEST_HELD_OUT:
            cause = f"{len(held)} of the target's pairs are held out, and judging needs {FEWEST_HELD_OUT}"
            raise UserError(f"{cause}; raise --held-out, or give a larger target")
        if len(kept) < 2:
            raise UserError(f"{len(kept)} of the target's pairs are left to choose by; lower --held-out")
        held_out = HeldOutRetrieval.of(held, kept)
        if not held_out.unit_N.any():
            raise UserError("the held-out pairs are one patient's, which allows no interval; raise --held-out")
        if held_out.classes < 2:
            advice = "give a more varied target"
            raise UserError(f"the held-out pairs all have one caption or class, so no answer can be wrong; {advice}")
        pairs = job.artifact("embed").summary["pool"]["pairs"]
        if min(select.budget(pairs) for select in selections) < 2:
            raise UserError(f"training needs two of the pool's {pairs:,} pairs; raise the smallest of --fractions")

        stages = ["embed", "hygiene"]
        if any(map(scores_read, selections)):
            run_pipeline(job, "score")
            stages.append("score")
        revisions = (
            COMPARISON_FORMAT,
            TRIAL_FORMAT,
            *(DEFINITIONS[it].revision for it in ("hygiene", "select", "train")),
        )
        used = asdict(request), list(map(settings_in_use, selections)), asdict(Recipe()), job.settings.seed
        given = *job.decisions_key(), earlier_identity(job), held_out.identity()
        key = key_of(revisions, used, given, [job.artifact(stage).content for stage in stages])
        return job.store.make("compare", key, write).path


def _run_trials(job: Job, request: Request, held_out: HeldOutRetrieval) -> Iterator[MethodResult]:
    pool, whole_target = job.features("pool"), job.features("target")
    target = WeightedPairs.of(whole_target, np.flatnonzero(job.fates(whole_target) == Fate.KEPT))
    seeds = range(job.settings.seed, job.settings.seed + request.seeds)

    def trained(
        method: str, fraction: float | None, pairs_by_seed: list[WeightedPairs], length: int = 1
    ) -> MethodResult:
        log.info("compare: %s, %s pairs", method, f"{len(pairs_by_seed[0].features):,}")
        beside = [target] if request.with_target and method != TARGET else []
        rivals = [
            _run_trial(job, [pairs, *beside], Recipe(steps=length * request.steps, seed=seed), held_out)
            for pairs, seed in zip(pairs_by_seed, seeds, strict=True)
        ]
        return MethodResult(method, fraction, len(pairs_by_seed[0].features), np.stack(rivals))

    for select in request.selections(job.settings):
        # The luck of its draw is part of what `random` offers. The other selectors give one subset.
        draws = seeds if selector_of(select).by_chance else seeds[:1]
        chosen = [choose_subset(job, pool, select, seed) for seed in draws]
        subsets = [WeightedPairs.of(pool, subset.rows, subset.weights) for subset in chosen]
        yield trained(select.method, select.fraction, subsets * (len(seeds) // len(subsets)))

    yield MethodResult(BASE, None, 0, held_out.rivals(pool.heads)[None])
    yield trained(TARGET, None, [target] * len(seeds))
    fates = job.fates(pool)
    whole, clean = np.flatnonzero(~np.isin(fates, NEVER_USED)), np.flatnonzero(fates == Fate.KEPT)
    yield trained(POOL, None, [WeightedPairs.of(pool, whole)] * len(seeds))
    yield trained(CLEAN_POOL, None, [WeightedPairs.of(pool, clean)] * len(seeds), CLEAN_POOL_LENGTH)


def _summed_up(results: list[MethodResult], request: Request, held_out: HeldOutRetrieval) -> Comparison:
    wins = [chance_of_winning(result.rivals, held_out.classes, request.choices) for result in results]
    draws = [accuracy_draws(won, held_out.unit_N) for won in wins]
    of_pool = draws[[result.method for result in results].index(POOL)]
    rows = [
        {
            "method": result.method,
            "fraction": result.fraction,
            "pairs": result.pairs,
            "accuracy": interval([drawn]),
            "against_pool": interval([drawn - of_pool]),
            "by_seed": (100 * won.mean(1)).tolist(),
        }
        for result, won, drawn in zip(results, wins, draws, strict=True)
    ]
    sizes = {
        "held_out_pairs": len(held_out.answer_N),
        "held_out_groups": int(held_out.unit_N.max()) + 1,
        "captions": len(held_out.captions_CD),
        "classes": held_out.classes,
        "clean_pool_steps": CLEAN_POOL_LENGTH * request.steps,
    }
    by_row = {(result.method, result.fraction): drawn for result, drawn in zip(results, draws, strict=True)}
    advice = recommend(by_row, request.methods[0])
    return {"format": COMPARISON_FORMAT, "request": asdict(request), **sizes, "results": rows, "recommendation": advice}


@dataclass(frozen=True)
class WeightedPairs:
    """Pairs of one origin, in uid order."""

    features: Features
    weights: np.ndarray

    @staticmethod
    def of(features: Features, rows: np.ndarray, weights: np.ndarray | None = None) -> "WeightedPairs":
        weights = np.ones(len(rows)) if weights is None else weights[np.argsort(rows)]
        return WeightedPairs(features.only(rows), weights)


def _run_trial(job: Job, parts: list[WeightedPairs], recipe: Recipe, held_out: HeldOutRetrieval) -> np.ndarray:
    """The count of rivals for each held-out image."""

    def write(out: Path) -> None:
        # As many random pairs as the steps can visit. More would only fill the memory.
        starts = np.cumsum([0, *(len(part.features) for part in parts)])
        count = min(starts[-1], recipe.steps * recipe.batch_size)
        drawn = np.sort(np.random.default_rng(recipe.seed).choice(starts[-1], count, replace=False))
        loaded = []
        for part, start, rows in zip(parts, starts, np.split(drawn, drawn.searchsorted(starts[1:-1])), strict=False):
            loaded.append((*part.features.take(rows - start), torch.from_numpy(part.weights[rows - start]).float()))
        image, text, weights = (torch.cat(column) for column in zip(*loaded, strict=True))
        np.save(out / "rivals.npy", held_out.rivals(train_heads(parts[0].features.heads, image, text, recipe, weights)))

    members = [
        (part.features.role, hashlib.sha256(part.features.hashes.tobytes() + part.weights.tobytes()).hexdigest())
        for part in parts
    ]
    inputs = job.artifact("embed").content, members, held_out.identity(), *job.decisions_key()
    key = key_of(TRIAL_FORMAT, DEFINITIONS["train"].revision, inputs, asdict(recipe))
    return np.asarray(np.load(job.store.make("compare_trial", key, write).path / "rivals.npy"))
