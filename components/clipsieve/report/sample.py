"""The run that a page shows, and the bounded samples of it that keep the page's cost from following the pool's size."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from clipsieve.features.stored import Features
from clipsieve.report.subject import Subject
from clipsieve.selection.pair_table import subset_rows
from clipsieve.selection.score_files import scores_by_row
from clipsieve.store.artifacts import Artifact


@dataclass(frozen=True, kw_only=True)
class ReportedRun:
    pool: Features
    target: Features | None
    reasons: Mapping[str, pa.Array | pa.ChunkedArray]  # by role: the reason for each row's fate
    origins: Callable[[Features, np.ndarray], list[str]]

    # What each stage wrote; None for one that is no part of the run.
    embed: Artifact
    hygiene: Artifact | None = None
    score: Artifact
    select: Artifact
    synthesize: Artifact | None = None
    train: Artifact | None = None
    evaluate: Artifact | None = None

    subject: Subject
    selector: str
    seed: int
    sample_size: int
    with_pictures: bool
    most_prototypes: int

    def rows_with(self, role: str, reason: str) -> np.ndarray:
        return np.flatnonzero(pc.equal(self.reasons[role], reason))


@dataclass(frozen=True)
class Sample:
    """Pairs in random order, so that any first few are a sample too."""

    features: Features
    rows: np.ndarray
    total: int  # of the pairs that it stands for
    image: Tensor  # unit embeddings
    text: Tensor

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Samples:
    pool: Sample
    subset: Sample
    target: Sample | None
    ranked: np.ndarray  # the whole subset's rows, best first
    scores: dict[str, tuple[np.ndarray, np.ndarray]]  # of `pool` and of `subset`

    @property
    def present(self) -> dict[str, Sample]:
        return {"pool": self.pool, "subset": self.subset} | ({"target": self.target} if self.target else {})


def draw_samples(run: ReportedRun) -> Samples:
    # Not the order of any selector or batching, or the sample would lean towards the subset.
    chance = np.random.default_rng([run.seed, *b"report"])

    def draw(features: Features, among: np.ndarray | None = None) -> Sample:
        total = len(features) if among is None else len(among)
        rows = chance.choice(total if among is None else among, min(run.sample_size, total), replace=False)
        return Sample(features, rows, total, *features.heads.embed(*features.take(rows)))

    ranked = subset_rows(run.select.path)
    pool, subset = draw(run.pool), draw(run.pool, ranked)
    target = draw(run.target, run.rows_with("target", "kept")) if run.target else None

    of_both = scores_by_row(run.pool, run.score.path, rows=np.concatenate([pool.rows, subset.rows]))
    scores = {name: (values[: len(pool)], values[len(pool) :]) for name, values in of_both.items()}
    return Samples(pool, subset, target, ranked, scores)
