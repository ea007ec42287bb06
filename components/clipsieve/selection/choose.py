"""From scores and hygiene's verdicts to a subset."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from clipsieve.errors import UserError
from clipsieve.features.batches import sample_embeddings, unit_embeddings
from clipsieve.features.fates import Fate
from clipsieve.features.stored import Features
from clipsieve.hardware import best_device
from clipsieve.methods.coresets import herding, k_center
from clipsieve.methods.coverage import in_turns, quotas
from clipsieve.methods.density import importance_weights
from clipsieve.selection.cover import cover
from clipsieve.settings.select import RANKINGS, Select

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

CORESETS = {"k_center": k_center, "herding": herding}
CORESET_PART = 8192  # both take time in the square of this, so a larger pool is cut into random parts
FEWEST_PAIRS = 2  # that make a contrast
TAKEN_BACK = Fate.DUPLICATE, Fate.CAPTION_MISMATCH  # least harmful first; copies of test images never are


@dataclass(frozen=True)
class Selection:
    pool: Features
    rows: np.ndarray  # of the whole pool, best first
    scores: np.ndarray
    weights: np.ndarray
    fates: np.ndarray  # of every row of the pool; KEPT for the selected
    out_of_reach: int  # picks that only a given fraction asks for
    refilled: int  # likewise: the last rows, which hygiene had dropped


def choose(job: "Job", select: Select | None = None, seed: int | None = None) -> Selection:
    """The job's score stage must have finished with `select.scores()`. `seed` gives `random` another draw."""
    select, pool = select or job.settings.select, job.features("pool")
    budget = select.budget(len(pool))
    if not budget:
        raise UserError(f"select.fraction {select.share} of {len(pool)} pairs is no pair at all; raise it")
    if select.method != "random":
        _require_variety(pool)

    fates = job.fates(pool)
    eligible = np.flatnonzero(fates == Fate.KEPT)
    if select.gate_by:
        passing = max(budget, round(select.gate_fraction * len(eligible)))
        fates[_best_first(eligible, read_scores(job, select.gate_by))[passing:]] = Fate.GATE
        eligible = np.flatnonzero(fates == Fate.KEPT)

    rows, scores = _pick(pool, eligible, min(budget, len(eligible)), select.method, seed)
    fates[eligible] = Fate.BUDGET
    far = (fates == Fate.BUDGET) & (scores <= 0) & (select.method == "coverage")
    if select.fraction is None:
        fates[far], rows = Fate.OUT_OF_REACH, rows[~far[rows]]
        if len(rows) < min(FEWEST_PAIRS, budget) and far.any():
            raise UserError(
                f"{len(rows)} of the pool's {len(pool):,} pairs are in reach of the target, too few to train on; use a "
                "pool that holds the target's domain, or set select.fraction to take the closest pairs all the same"
            )
        budget = len(rows)
    spare = np.concatenate([_best_first(np.flatnonzero(fates == fate), scores) for fate in TAKEN_BACK])
    spare = spare[: budget - len(rows)]
    rows = np.concatenate([rows, spare])
    fates[rows] = Fate.KEPT
    weights = np.ones(len(rows))
    if select.method == "iwl":
        weights = importance_weights(torch.from_numpy(scores[rows]), select.iwl_scale).numpy()
    return Selection(pool, rows, scores[rows], weights, fates, int(far[rows].sum()), len(spare))


def read_scores(job: "Job", ranking: str) -> np.ndarray:
    """The column that `ranking` goes by, for each row of the pool."""
    column = RANKINGS[ranking].column
    files = sorted(job.artifact("score").path.glob("*.parquet"))
    table = pq.read_table(files, columns=["uid", column])
    # Not `sort_by`, which joins the uids into one array: 32-bit offsets end at 67 million of them.
    scores = table[column].take(pc.sort_indices(table["uid"])).to_numpy()
    if np.ptp(scores) <= 1e-6 * np.abs(scores).max():
        raise UserError(f"the {column} scores are constant, so they rank nothing; check the pool")
    return np.asarray(scores)


def _pick(pool: Features, eligible: np.ndarray, count: int, method: str, seed: int | None) -> tuple[np.ndarray, ...]:
    """`count` of the eligible rows, best first, and a score for every row of the pool."""
    if method in RANKINGS:
        scores = read_scores(pool.job, method)
    elif method == "random":
        # Not the run's own order, whose first batches estimated the curvature.
        scores = np.argsort(pool.shuffled((pool.seed if seed is None else seed) + 2**32)) / len(pool)
    else:
        candidates = pool.only(eligible)
        rows, of_eligible = cover(candidates, count) if method == "coverage" else _coreset(candidates, count, method)
        scores = np.full(len(pool), of_eligible[rows].min())
        scores[eligible] = of_eligible
        return eligible[rows], scores
    return _best_first(eligible, scores)[:count], scores


def _coreset(pool: Features, count: int, method: str) -> tuple[np.ndarray, np.ndarray]:
    """Rows in the order picked, and every row's score, which falls from 1 in that order."""
    parts = pool.batch_rows(CORESET_PART, pool.seed)
    sizes = np.array([len(part) for part in parts])
    counts = quotas(sizes, sizes, count)
    picks = [
        part[CORESETS[method](torch.cat(pairs, 1), int(share)).numpy()]
        for part, pairs, share in zip(parts, unit_embeddings(pool, parts, best_device()), counts, strict=True)
    ]
    rows, scores = np.concatenate(picks)[in_turns(sizes, counts)], np.zeros(len(pool))
    scores[rows] = 1 - np.arange(count) / count
    return rows, scores


def _best_first(rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return rows[np.argsort(-scores[rows], kind="stable")]


def _require_variety(pool: Features) -> None:
    """Scores of identical pairs differ by rounding alone, which would pass for a ranking."""
    pairs = torch.cat(sample_embeddings(pool, 2048), 1)
    if (pairs - pairs[0]).abs().max() < 1e-5:
        raise UserError("the pool's pairs are all the same to the model, so every score is constant; check the pool")
