"""select: choose the subset."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from clipsieve.data.features import Features, load_heads
from clipsieve.data.subsets import write_subset
from clipsieve.errors import UserError
from clipsieve.methods.coverage import NEIGHBOURS_PER_PICK, nearest_pool_rows, take_turns
from clipsieve.pipeline.job import Job
from clipsieve.pipeline.store import Summary


def run(job: Job, out: Path) -> Summary:
    settings, pool = job.settings.select, Features(job, "pool")
    budget = int(settings.fraction * len(pool) + 0.5)
    if not budget:
        raise UserError(f"select.fraction {settings.fraction} of {len(pool)} pairs is no pair at all; raise it")
    scores = _scores(job, pool)
    rows = _cover(job, pool, scores, budget) if settings.method == "coverage" else np.argsort(-scores, kind="stable")
    rows = rows[:budget]
    identity = write_subset(out, pool.uids.take(rows), scores[rows], np.ones(budget))
    return {"pairs": budget, "subset": identity, "headline": f"{budget:,} of {len(pool):,} pairs, by {settings.method}"}


def _scores(job: Job, pool: Features) -> np.ndarray:
    if job.settings.select.method == "random":
        # Not the run's own order, whose first batches estimated the curvature.
        return np.argsort(pool.shuffled(job.settings.seed + 2**32)) / len(pool)
    name = "clip_score" if job.settings.select.method == "clip" else "chips"
    files = sorted(job.artifact("score").path.glob("*.parquet"))
    scores = pq.read_table(files, columns=["uid", name]).sort_by("uid")[name].to_numpy()
    if not np.isfinite(scores).all() or scores.min() == scores.max():
        raise UserError(f"the {name} scores are constant or not finite, so they rank nothing; check the pool")
    return np.asarray(scores)


def _cover(job: Job, pool: Features, scores: np.ndarray, budget: int) -> np.ndarray:
    heads = load_heads(job)
    target = torch.cat(heads.embed(*Features(job, "target").take()), 1)
    blocks = np.array_split(np.arange(len(pool)), -(-len(pool) // 4096))
    embedded = (torch.cat(heads.embed(*block), 1) for block in pool.stream(blocks))
    count = round(NEIGHBOURS_PER_PICK * max(1, budget / len(target)))
    return take_turns(nearest_pool_rows(target, embedded, count), scores, budget)
