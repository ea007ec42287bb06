"""The bounded samples from which the page is drawn, so that its cost does not follow the pool's size."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from torch import Tensor

from clipsieve.features.stored import Features
from clipsieve.features.subsets import read_subset

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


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

    @property
    def uids(self) -> list[str]:
        return list(self.features.uids.take(self.rows).to_pylist())


@dataclass(frozen=True)
class Samples:
    pool: Sample
    subset: Sample
    target: Sample | None
    ranked: np.ndarray  # the whole subset's rows, best first
    scores: dict[str, tuple[np.ndarray, np.ndarray]]  # of `pool` and of `subset`

    def sizes(self) -> dict[str, dict[str, int]]:
        present = {"pool": self.pool, "subset": self.subset} | ({"target": self.target} if self.target else {})
        return {series: {"drawn": len(sample), "total": sample.total} for series, sample in present.items()}


def draw_samples(job: "Job") -> Samples:
    heads, size = job.features("pool").heads, job.settings.report.sample
    # Not the order of any selector or batching, or the sample would lean towards the subset.
    chance = np.random.default_rng([job.settings.seed, *b"report"])

    def draw(features: Features, among: np.ndarray | None = None) -> Sample:
        total = len(features) if among is None else len(among)
        rows = chance.choice(total if among is None else among, min(size, total), replace=False)
        return Sample(features, rows, total, *heads.embed(*features.take(rows)))

    features = job.features("pool")
    ranked = features.rows_of(read_subset(job.artifact("select").path)["uid"])
    pool, subset = draw(features), draw(features, ranked)
    target = draw(job.clean_features("target")) if "target" in job.roles else None
    return Samples(pool, subset, target, ranked, _scores(job, pool.uids, subset.uids))


def _scores(job: "Job", pool: list[str], subset: list[str]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    files = sorted(job.artifact("score").path.glob("*.parquet"))
    table = pq.read_table(files, filters=pc.field("uid").isin(pool + subset))
    of_pool, of_subset = (table.take(pc.index_in(uids, table["uid"].combine_chunks())) for uids in (pool, subset))
    names = [name for name in table.column_names if name != "uid"]
    return {name: (of_pool[name].to_numpy(), of_subset[name].to_numpy()) for name in names}
