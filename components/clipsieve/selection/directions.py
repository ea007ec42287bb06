"""The directions in the heads that help the target: all that the gradient scores need to know about it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.features.stored import Features, blocks, unit_embeddings
from clipsieve.hardware import best_device
from clipsieve.methods.curvature import Solution, mean_gradient, solve_exact, solve_sketched
from clipsieve.methods.gradients import ContrastiveBatch, SignSketch
from clipsieve.methods.heads import Heads
from clipsieve.progress import progress
from clipsieve.selection.scorers import Scorer
from clipsieve.settings.curation import Sketch

FILE = "sketch.safetensors"
CHEAP_STEP = 5e8  # pairs × parameters
USUAL_STEPS = 30

Training = Callable[[Heads, Tensor, Tensor], Heads]  # on image and text features


@dataclass(frozen=True)
class TargetSketch:
    directions: dict[str, Heads]  # by the score whose alignment each one gives
    checkpoints: list[tuple[Heads, Heads]]  # for TracIn: heads, and the target's mean gradient there
    image_mean: Tensor
    text_mean: Tensor

    def save(self, out: Path) -> None:
        tensors = {name: direction.flat() for name, direction in self.directions.items()}
        if self.checkpoints:
            tensors["checkpoints"] = torch.stack([torch.stack([at.flat(), u.flat()]) for at, u in self.checkpoints])
        save_file(tensors | {"image_mean": self.image_mean, "text_mean": self.text_mean}, out / FILE)

    @staticmethod
    def load(folder: Path, like: Heads) -> "TargetSketch":
        tensors = load_file(folder / FILE, device=str(like.image.device))
        means = tensors.pop("image_mean"), tensors.pop("text_mean")
        checkpoints = [(like.shaped(at), like.shaped(u)) for at, u in tensors.pop("checkpoints", ())]
        return TargetSketch({name: like.shaped(flat) for name, flat in tensors.items()}, checkpoints, *means)


def sketch_target(
    pool: Features, target: Features, scorers: dict[str, Scorer], settings: Sketch, trainings: Sequence[Training]
) -> tuple[TargetSketch, dict[str, Solution]]:
    """The model's own heads are the first checkpoint, and each of `trainings` leads to the next."""
    for features in (pool, target):
        if len(features) < 2:
            raise UserError(f"the {features.role} has {len(features)} usable pair; gradient scores need two or more")
    heads, target_rows = pool.heads.to(best_device()), target.batch_rows(settings.batch_size, target.seed)
    u = mean_gradient(_batches(target, target_rows, heads), heads)
    solved = {name: scorer for name, scorer in scorers.items() if scorer.sketch == "solution"}
    solutions = {name: _solve(pool, heads, u, name, scorer, settings) for name, scorer in solved.items()}
    directions = {"dot": u} | {name: solution.direction for name, solution in solutions.items()}

    checkpoints = []
    if trainings:
        checkpoints, sample = [(heads, u)], pool.take(pool.shuffled(pool.seed, settings.sample))
        for train in trainings:
            heads = train(heads, *sample).to(best_device())
            checkpoints.append((heads, mean_gradient(_batches(target, target_rows, heads), heads)))

    sums = [torch.stack(pairs).sum(1) for pairs in unit_embeddings(target, blocks(np.arange(len(target))))]
    image_sum, text_sum = torch.stack(sums).sum(0)
    return TargetSketch(directions, checkpoints, image_sum / len(target), text_sum / len(target)), solutions


def _solve(pool: Features, heads: Heads, u: Heads, name: str, scorer: Scorer, settings: Sketch) -> Solution:
    frozen, alpha = scorer.frozen_head, settings.alpha if scorer.alpha is None else scorer.alpha
    rows = pool.batch_rows(settings.batch_size, pool.seed)  # the batches that the score stage forms
    rows = rows[: -(-settings.sample // len(rows[-1]))]
    batches = _batches(pool, rows, heads)
    blank = {frozen: torch.zeros_like(getattr(u, frozen))} if frozen else {}  # an ablation gives one head no part
    project: Callable[[Heads], Heads] = partial(replace, **blank)
    # A sketch with a row for every parameter loses nothing, but its matrix is singular.
    if settings.solver == "jl" and settings.dim < len(u.flat()) - (getattr(u, frozen).numel() if frozen else 0):
        signs = SignSketch.draw(heads, settings.dim, pool.seed)
        if frozen:
            getattr(signs, frozen)[0].zero_()  # blanks that head in every row of the sketch
        return solve_sketched(batches, project(u), signs, alpha=alpha, ridge=settings.ridge)
    if_cheap, if_costly = settings.tolerances
    tolerance = if_cheap if sum(map(len, rows)) * len(u.flat()) < CHEAP_STEP else if_costly
    solve = partial(solve_exact, alpha=alpha, ridge=settings.ridge, max_steps=settings.max_steps, tolerance=tolerance)
    with progress(f"sketch {name}", USUAL_STEPS, "steps") as advance:
        return solve(list(batches), project(u), project=project, advance=advance)


def _batches(features: Features, rows: list[np.ndarray], heads: Heads) -> Iterator[ContrastiveBatch]:
    """One batch for each array of rows, on the heads' device."""
    device, heads = heads.image.device, heads.fixed()
    return (ContrastiveBatch(image.to(device), text.to(device), heads) for image, text in features.stream(rows))
