"""The pairs to look at: the first picks, the lowest scores, and some that were dropped for each reason."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.dataset as ds

from clipsieve.features.fates import RECORDS
from clipsieve.features.stored import Features
from clipsieve.report.cards import PAIRS_PER_ROW, Card, cards
from clipsieve.report.coverage import nearest_cosines
from clipsieve.report.fates import REASON_LABELS
from clipsieve.report.run import ReportedRun
from clipsieve.report.sample import Samples
from clipsieve.selection.selectors import SELECTORS

FAULTS = ("duplicate", "caption_mismatch", "test_copy")


@dataclass(frozen=True)
class Gallery:
    title: str
    about: str
    cards: list[Card]
    originals: list[Card] = field(default_factory=list)  # for duplicates: the pair kept in place of each


def pick_galleries(run: ReportedRun, samples: Samples) -> list[Gallery]:
    best = samples.ranked[: 2 * PAIRS_PER_ROW]
    first = cards(run, run.pool, best, [f"rank {rank}" for rank in range(len(best))])
    galleries = [Gallery("The best", "The first pairs that the selector took.", first), *_worst(run, samples)]
    if run.hygiene:
        of_pool, of_target = run.hygiene.path / RECORDS["pool"], run.hygiene.path / RECORDS["target"]
        # The select stage may take dropped pairs back, so its own record says which stayed out.
        galleries += _dropped(run, run.pool, of_pool, left_out=run.select.path / "left_out.parquet")
        if run.target:
            galleries += _dropped(run, run.target, of_target, left_out=of_target)
    return galleries


def _worst(run: ReportedRun, samples: Samples) -> Iterator[Gallery]:
    pool, column = samples.pool, SELECTORS[run.selector].column or "clip_score"
    measures = {column: samples.scores[column][0]}
    if samples.target:
        measures["cosine to the nearest target image"] = nearest_cosines(pool.image, samples.target.image)
    for name, values in measures.items():
        lowest = np.argsort(values)[:PAIRS_PER_ROW]
        worst = cards(run, run.pool, pool.rows[lowest], [f"{value:.3g}" for value in values[lowest]])
        yield Gallery(f"The worst by {name}", "The lowest in the sample of the pool.", worst)


def _dropped(run: ReportedRun, features: Features, record: Path, left_out: Path) -> Iterator[Gallery]:
    """The first pairs in `left_out` for each fault, with the details in hygiene's `record`."""
    for reason in FAULTS:
        first = ds.dataset(left_out).head(PAIRS_PER_ROW, columns=["uid"], filter=pc.field("reason") == reason)
        if not len(first):
            continue
        shown = ds.dataset(record).to_table(filter=pc.field("uid").isin(first["uid"].to_pylist())).to_pydict()
        title, rows = f"Dropped from the {features.role}: {REASON_LABELS[reason].lower()}", np.array(shown["row"])
        if reason == "duplicate":
            dropped = cards(run, features, rows, ["dropped"] * len(rows))
            originals = cards(run, features, features.rows_of(shown["detail"]), ["kept"] * len(rows))
            yield Gallery(title, "Each beside the pair that stands for it.", dropped, originals)
        else:
            yield Gallery(title, "", cards(run, features, rows, [detail or "" for detail in shown["detail"]]))
