"""sketch: the directions in the heads that help the target, one for each gradient score that is wanted."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.features.batches import blocks, contrastive_batches, unit_embeddings
from clipsieve.features.stored import Features
from clipsieve.hardware import best_device
from clipsieve.methods.chips import OneHeadBatch, sketch_without_head, without_head
from clipsieve.methods.curvature import Solution, mean_gradient, solve_exact, solve_sketched
from clipsieve.methods.gradients import ContrastiveBatch, SignSketch
from clipsieve.methods.heads import Heads
from clipsieve.progress import progress
from clipsieve.selection.directions import TargetSketch
from clipsieve.stages import score
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Summary
from clipsieve.training.heads import train_heads
from clipsieve.training.recipe import Recipe

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

FROZEN_HEAD = {"chips_image": "text", "chips_text": "image"}
TRACIN_CHECKPOINTS, STEPS_BETWEEN_CHECKPOINTS = 3, 50
CHEAP_STEP = 5e8  # pairs × parameters
USUAL_STEPS = 30


def is_on(job: "Job") -> bool:
    return bool(job.settings.sketch.directions(job.settings))


def key(job: "Job") -> object:
    return (job.settings.sketch.fingerprint(), job.settings.seed), job.settings.sketch.directions(job.settings)


def check(job: "Job") -> None:
    score.check(job)  # a missing target shows here too, when the run ends with this stage


def run(job: "Job", out: Path) -> Summary:
    heads = job.features("pool").heads.to(best_device())
    pool, target = job.features("pool"), job.clean_features("target")
    for features in (pool, target):
        if len(features) < 2:
            raise UserError(f"the {features.role} has {len(features)} usable pair; gradient scores need two or more")

    wanted, u = job.settings.sketch.directions(job.settings), _target_gradient(target, heads)
    solutions = {name: _solve(pool, heads, u, name) for name in wanted if name not in ("dot", "tracin")}
    directions = {"dot": u} | {name: it.direction for name, it in solutions.items()}
    checkpoints = [(at, _target_gradient(target, at)) for at in _checkpoints(pool, heads)] if "tracin" in wanted else []
    TargetSketch(directions, checkpoints, *_means(target)).save(out)

    summary: Summary = {name: {"ridge": it.ridge} for name, it in solutions.items()}
    lines = []
    for name, it in solutions.items():
        if it.residuals:
            summary[name] |= {"steps": len(it.residuals), "residual": it.residuals[-1]}
            lines.append(f"{name}: solved in {len(it.residuals)} steps, to a residual of {it.residuals[-1]:.2%}")
        else:
            lines.append(f"{name}: solved in {job.settings.sketch.dim:,} dimensions")
    return summary | {"headline": "\n".join(lines) or "the target's mean gradient"}


def _target_gradient(target: Features, heads: Heads) -> Heads:
    rows = target.batch_rows(target.job.settings.sketch.batch_size, target.seed)
    return mean_gradient(contrastive_batches(target, rows, heads), heads)


def _means(target: Features) -> tuple[Tensor, Tensor]:
    sums = [torch.stack(pairs).sum(1) for pairs in unit_embeddings(target, blocks(np.arange(len(target))))]
    image, text = torch.stack(sums).sum(0)
    return image / len(target), text / len(target)


def _checkpoints(pool: Features, heads: Heads) -> Iterator[Heads]:
    """The model's own heads, then heads along a short training on a sample of the pool."""
    seed = pool.seed
    sample = pool.take(pool.shuffled(seed)[: pool.job.settings.sketch.sample])
    yield heads
    for number in range(1, TRACIN_CHECKPOINTS):
        heads = train_heads(heads, *sample, Recipe(steps=STEPS_BETWEEN_CHECKPOINTS, seed=seed + number))
        yield heads.to(best_device())


def _solve(pool: Features, heads: Heads, u: Heads, name: str) -> Solution:
    settings, seed, frozen = pool.job.settings.sketch, pool.seed, FROZEN_HEAD.get(name)
    alpha = 0 if name == "trak" else settings.alpha
    rows = pool.batch_rows(settings.batch_size, seed)  # the batches that the score stage forms
    rows = rows[: -(-settings.sample // len(rows[-1]))]
    batches: Iterator[ContrastiveBatch] = contrastive_batches(pool, rows, heads)
    if frozen:
        u = without_head(u, frozen)
        batches = (OneHeadBatch(x.to(u.image), y.to(u.image), heads, frozen) for x, y in pool.stream(rows))
    # A sketch with a row for every parameter loses nothing, but its matrix is singular.
    if settings.solver == "jl" and settings.dim < len(u.flat()) - (getattr(u, frozen).numel() if frozen else 0):
        signs = SignSketch.draw(heads, settings.dim, seed)
        signs = sketch_without_head(signs, frozen) if frozen else signs
        return solve_sketched(batches, u, signs, alpha=alpha, ridge=settings.ridge)
    tolerance = settings.tolerance or (1e-5 if sum(map(len, rows)) * len(u.flat()) < CHEAP_STEP else 1e-2)
    with progress(f"sketch {name}", USUAL_STEPS, "steps") as advance:
        return solve_exact(
            list(batches),
            u,
            alpha=alpha,
            ridge=settings.ridge,
            max_steps=settings.max_steps,
            tolerance=tolerance,
            advance=advance,
        )


DEFINITION = Definition(is_on=is_on, check=check, key=key, run=run)
