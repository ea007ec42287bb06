"""One trial: heads trained on some pairs with one seed, then judged. Each is stored, so none is run twice."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from clipsieve.features.stored import Features
from clipsieve.stages.job import DEFINITIONS, Job
from clipsieve.store.artifacts import key_of
from clipsieve.studies.compare.accuracy import HeldOutRetrieval
from clipsieve.training.heads import train_heads
from clipsieve.training.recipe import Recipe

TRIAL_FORMAT = 1


@dataclass(frozen=True)
class WeightedPairs:
    """Pairs of one origin, in uid order."""

    features: Features
    weights: np.ndarray

    @staticmethod
    def of(features: Features, rows: np.ndarray, weights: np.ndarray | None = None) -> "WeightedPairs":
        weights = np.ones(len(rows)) if weights is None else weights[np.argsort(rows)]
        return WeightedPairs(features.only(rows), weights)

    def __len__(self) -> int:
        return len(self.features)

    def identity(self) -> tuple[str, str]:
        members = self.features.hashes.tobytes()
        return self.features.role, hashlib.sha256(members + self.weights.tobytes()).hexdigest()


def run_trial(job: Job, parts: list[WeightedPairs], recipe: Recipe, held_out: HeldOutRetrieval) -> np.ndarray:
    """The count of rivals for each held-out image."""

    def write(out: Path) -> None:
        image, text, weights = _load_sample(parts, recipe)
        np.save(out / "rivals.npy", held_out.rivals(train_heads(parts[0].features.heads, image, text, recipe, weights)))

    inputs = job.artifact("embed").content, [part.identity() for part in parts], held_out.identity()
    key = key_of(TRIAL_FORMAT, DEFINITIONS["train"].revision, inputs, asdict(recipe))
    return np.asarray(np.load(job.store.make("compare_trial", key, write).path / "rivals.npy"))


def _load_sample(parts: list[WeightedPairs], recipe: Recipe) -> tuple[torch.Tensor, ...]:
    """Features and weights of as many random pairs as the steps can visit. More would only fill the memory."""
    starts = np.cumsum([0, *map(len, parts)])
    count = min(starts[-1], recipe.steps * recipe.batch_size)
    drawn = np.sort(np.random.default_rng(recipe.seed).choice(starts[-1], count, replace=False))
    loaded = []
    for part, start, rows in zip(parts, starts, np.split(drawn, drawn.searchsorted(starts[1:-1])), strict=False):
        loaded.append((*part.features.take(rows - start), torch.from_numpy(part.weights[rows - start]).float()))
    return tuple(torch.cat(column) for column in zip(*loaded, strict=True))
