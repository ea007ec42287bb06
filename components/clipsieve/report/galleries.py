"""The pairs to look at: the first picks, the lowest scores, some that were dropped, and the prototypes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.dataset as ds

from clipsieve.features.fates import RECORDS
from clipsieve.features.stored import Features
from clipsieve.report.cards import PAIRS_PER_ROW, Card, cards, data_url, shortened
from clipsieve.report.coverage import nearest_cosines
from clipsieve.report.fates import REASON_LABELS
from clipsieve.report.sample import ReportedRun, Samples
from clipsieve.selection.selectors import SELECTORS
from clipsieve.synthesis.output import COLUMNS, read_pairs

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
    galleries = [Gallery("The best", "The first pairs that the selector took.", first)]

    pool, column = samples.pool, SELECTORS[run.selector].column or "clip_score"
    measures = {column: samples.scores[column][0]}
    if samples.target:
        measures["cosine to the nearest target image"] = nearest_cosines(pool.image, samples.target.image)
    for name, values in measures.items():
        lowest = np.argsort(values)[:PAIRS_PER_ROW]
        worst = cards(run, run.pool, pool.rows[lowest], [f"{value:.3g}" for value in values[lowest]])
        galleries.append(Gallery(f"The worst by {name}", "The lowest in the sample of the pool.", worst))

    if run.hygiene:
        of_pool, of_target = run.hygiene.path / RECORDS["pool"], run.hygiene.path / RECORDS["target"]
        # The select stage may take dropped pairs back, so its own record says which stayed out.
        galleries += _dropped(run, run.pool, of_pool, left_out=run.select.path / "left_out.parquet")
        if run.target:
            galleries += _dropped(run, run.target, of_target, left_out=of_target)
    return galleries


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


def contact_sheet(run: ReportedRun) -> dict[str, object] | None:
    if not run.synthesize:
        return None
    folder, pool = run.synthesize.path, run.pool
    columns = [name for name in COLUMNS if name != "members" and (name != "image" or pool.has_images)]
    pairs = read_pairs(folder, columns).to_pylist()
    # Flagged pairs come first, so that the limit never hides one behind a sound one.
    shown = sorted(pairs, key=lambda pair: (not pair["copy"], not pair["missed"]))[: run.most_prototypes]

    uids = [uid for pair in shown for uid in pair["nearest_uids"]]
    notes = [f"{distance:.3f}" for pair in shown for distance in pair["nearest_distances"]]
    neighbours = iter(cards(run, pool, pool.rows_of(uids), notes))

    prototypes = []
    for pair in shown:
        picture = data_url((folder / pair["image"]).read_bytes()) if run.with_pictures and "image" in pair else None
        card = Card(pair["uid"], shortened(pair["caption"]), picture, f"{pair['prototype_distance']:.3f}")
        flags = [label for flag, label in (("copy", "copy of a real image"), ("missed", "missed")) if pair[flag]]
        nearest = [next(neighbours) for _ in pair["nearest_uids"]]
        prototypes.append({"card": card, "members": pair["member_count"], "flags": flags, "nearest": nearest})
    return {"prototypes": prototypes, "total": len(pairs), "generated": pairs[0]["synthetic"]}
