"""The pairs to look at: the first picks, the lowest scores, and some that were dropped for each reason."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc
import pyarrow.dataset as ds

from clipsieve.features.fates import RECORDS
from clipsieve.features.stored import Features
from clipsieve.report.cards import PAIRS_PER_ROW, Card, cards
from clipsieve.report.coverage import nearest_cosines
from clipsieve.report.fates import REASONS
from clipsieve.report.sample import Samples
from clipsieve.settings.select import RANKINGS

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

FAULTS = ("duplicate", "caption_mismatch", "test_copy")


@dataclass(frozen=True)
class Gallery:
    title: str
    about: str
    cards: list[Card]
    originals: list[Card] = field(default_factory=list)  # for duplicates: the pair kept in place of each


def pick_galleries(job: "Job", samples: Samples) -> list[Gallery]:
    best = samples.ranked[: 2 * PAIRS_PER_ROW]
    first = cards(samples.pool.features, best, [f"rank {rank}" for rank in range(len(best))])
    galleries = [Gallery("The best", "The first pairs that the selector took.", first), *_worst(job, samples)]
    if "hygiene" in job.needs("report"):
        # The select stage may take dropped pairs back, so its own record says which stayed out.
        galleries += _dropped(job, samples.pool.features, job.artifact("select").path / "left_out.parquet")
        if samples.target:
            galleries += _dropped(job, job.features("target"))
    return galleries


def _worst(job: "Job", samples: Samples) -> Iterator[Gallery]:
    pool, column = samples.pool, RANKINGS.get(job.settings.select.method, RANKINGS["clip"]).column
    measures = {column: samples.scores[column][0]}
    if samples.target:
        measures["cosine to the nearest target image"] = nearest_cosines(pool.image, samples.target.image)
    for name, values in measures.items():
        lowest = np.argsort(values)[:PAIRS_PER_ROW]
        worst = cards(pool.features, pool.rows[lowest], [f"{it:.3g}" for it in values[lowest]])
        yield Gallery(f"The worst by {name}", "The lowest in the sample of the pool.", worst)


def _dropped(job: "Job", features: Features, left_out: Path | None = None) -> list[Gallery]:
    record, galleries = ds.dataset(job.artifact("hygiene").path / RECORDS[features.role]), []
    for reason in FAULTS:
        source = ds.dataset(left_out) if left_out else record
        uids = source.head(PAIRS_PER_ROW, columns=["uid"], filter=pc.field("reason") == reason)["uid"].to_pylist()
        if not uids:
            continue
        shown = record.to_table(filter=pc.field("uid").isin(uids)).to_pydict()
        title, rows = f"Dropped from the {features.role}: {REASONS[reason].lower()}", np.array(shown["row"])
        if reason == "duplicate":
            originals = cards(features, features.rows_of(shown["detail"]), ["kept"] * len(rows))
            about = "Each beside the pair that stands for it."
            galleries.append(Gallery(title, about, cards(features, rows, ["dropped"] * len(rows)), originals))
        else:
            galleries.append(Gallery(title, "", cards(features, rows, [it or "" for it in shown["detail"]])))
    return galleries
