"""sketch: the direction in the heads that helps the target, bent by the pool's curvature."""

from pathlib import Path

import torch

from clipsieve.data.batches import contrastive_batches
from clipsieve.data.clean import clean_features
from clipsieve.data.directions import TargetSketch
from clipsieve.data.features import Features, load_heads
from clipsieve.errors import UserError
from clipsieve.hardware import best_device
from clipsieve.methods.curvature import Solution, mean_gradient, solve_exact, solve_sketched
from clipsieve.methods.gradients import SignSketch
from clipsieve.methods.heads import Heads
from clipsieve.pipeline.job import Job
from clipsieve.pipeline.store import Summary
from clipsieve.progress import progress


def run(job: Job, out: Path) -> Summary:
    settings, seed = job.settings.sketch, job.settings.seed
    heads = load_heads(job).to(best_device())
    pool, target = Features(job, "pool"), clean_features(job, "target")
    for features in (pool, target):
        if len(features) < 2:
            raise UserError(f"the {features.role} has {len(features)} usable pair; CHIPS needs two or more")

    target_batches = list(contrastive_batches(target, target.batch_rows(settings.batch_size, seed), heads))
    u = mean_gradient(target_batches, heads)
    image_mean = torch.cat([batch.X for batch in target_batches]).mean(0)
    text_mean = torch.cat([batch.Y for batch in target_batches]).mean(0)
    del target_batches
    solution = _solve(job, pool, heads, u, settings.alpha)
    TargetSketch({"chips": solution.direction}, image_mean, text_mean).save(out)

    if not solution.residuals:
        return {"ridge": solution.ridge, "headline": f"solved in {settings.dim:,} dimensions"}
    steps, residual = len(solution.residuals), solution.residuals[-1]
    headline = f"solved in {steps} steps, to a residual of {residual:.2%}"
    return {"ridge": solution.ridge, "steps": steps, "residual": residual, "headline": headline}


def _solve(job: Job, pool: Features, heads: Heads, u: Heads, alpha: float) -> Solution:
    settings, seed = job.settings.sketch, job.settings.seed
    rows = pool.batch_rows(settings.batch_size, seed)  # the batches that the score stage forms
    batches = contrastive_batches(pool, rows[: -(-settings.sample // len(rows[-1]))], heads)
    # A sketch with a row for every parameter loses nothing, but its matrix is singular.
    if settings.solver == "jl" and settings.dim < len(u.flat()):
        return solve_sketched(batches, u, SignSketch.draw(heads, settings.dim, seed), alpha=alpha, ridge=settings.ridge)
    with progress("sketch", settings.max_steps, "steps") as advance:
        return solve_exact(
            list(batches), u, alpha=alpha, ridge=settings.ridge, max_steps=settings.max_steps, advance=advance
        )
