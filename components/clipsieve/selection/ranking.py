"""What every selector takes and gives, and the selectors that keep the top of a ranking."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import torch

from clipsieve.features.stored import Features
from clipsieve.methods.density import importance_weights
from clipsieve.store.crew import ALONE, Crew


@dataclass(frozen=True)
class Candidates:
    pool: Features
    rows: np.ndarray  # of the pool, rising: the pairs that passed hygiene and the gate
    count: int  # how many of them to pick. A larger count must only add picks at the end
    seed: int
    scores: np.ndarray  # the selector's column, for each row of the pool; empty if it names none
    target: Features | None  # its clean pairs, for a selector that needs them
    spare: int = 0  # the last of `count`, which only replace dropped picks
    # Those of `rows` that an earlier subset took. They stay whether or not they are picked, and count towards `count`.
    earlier: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    crew: Crew = ALONE  # for a selector that shares its passes among pods

    def are_earlier(self) -> np.ndarray:
        return np.isin(self.rows, self.earlier)


@dataclass(frozen=True)
class Picks:
    rows: np.ndarray  # of the pool, best first
    scores: np.ndarray  # for each row of the pool
    out_of_reach: np.ndarray | None = None  # rows that only a given fraction may take
    weigh: Callable[[np.ndarray], np.ndarray] = lambda scores: np.ones(len(scores))  # from the subset's scores
    nearest: pa.DictionaryArray | None = None  # for each candidate, the uid of the target pair that is nearest

    @staticmethod
    def among(candidates: Candidates, places: np.ndarray, scores: np.ndarray) -> "Picks":
        """From places and scores among the candidates alone. All other pairs get the lowest score of a pick."""
        pool_scores = np.full(len(candidates.pool), scores[places[: candidates.count - candidates.spare]].min())
        pool_scores[candidates.rows] = scores
        return Picks(candidates.rows[places], pool_scores)


def best_first(rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return rows[np.argsort(-scores[rows], kind="stable")]


def by_score(candidates: Candidates) -> Picks:
    return Picks(best_first(candidates.rows, candidates.scores)[: candidates.count], candidates.scores)


def at_random(candidates: Candidates) -> Picks:
    # Not the run's own order, whose first batches estimated the curvature.
    order = candidates.pool.shuffled(candidates.seed + 2**32)
    return by_score(replace(candidates, scores=np.argsort(order) / len(order)))


def by_importance(candidates: Candidates, iwl_scale: float) -> Picks:
    picks = by_score(candidates)
    return replace(picks, weigh=lambda scores: importance_weights(torch.from_numpy(scores), iwl_scale).numpy())
