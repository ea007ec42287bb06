"""The pairs to look at: the first picks, the lowest scores, some that were dropped, and the prototypes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from clipsieve.features.fates import RECORDS, TEST_DATA, Fate, read_details, read_twins
from clipsieve.features.stored import Features
from clipsieve.report.cards import PAIRS_PER_ROW, Card, cards, data_url, shortened
from clipsieve.report.coverage import nearest_cosines
from clipsieve.report.sample import ReportedRun, Samples
from clipsieve.report.terms import REASONS
from clipsieve.selection.pair_table import both_ways
from clipsieve.selection.selectors import SELECTORS
from clipsieve.synthesis.output import COLUMNS, read_pairs

FAULTS = [fate for fate in (Fate.DUPLICATE, Fate.CAPTION_MISMATCH, *TEST_DATA) if fate != Fate.HELD_OUT]


@dataclass(frozen=True)
class Gallery:
    title: str
    about: str
    cards: list[Card]
    total: int  # of the pairs that it is drawn from
    rest: str  # where they are
    twins: list[Card] = field(default_factory=list)  # for duplicates: the pair that each repeats


def pick_galleries(run: ReportedRun, samples: Samples) -> list[Gallery]:
    best = samples.ranked[: 2 * PAIRS_PER_ROW]
    first = cards(run, run.pool, best, [f"rank {rank}" for rank in range(len(best))])
    galleries = [Gallery("The first picks", "", first, len(samples.ranked), _in_table("fate", "selected"))]

    pool, column = samples.pool, SELECTORS[run.selector].column or "clip_score"
    measures = {column: (samples.scores[column][0], f"For all scores, see the column {column} of the table of pairs.")}
    if samples.target:
        cosines = nearest_cosines(pool.image, samples.target.image)
        measures["cosine to the nearest target image"] = cosines, "The whole pool is in the table of pairs."
    about = "The lowest in a random sample of the pool." if len(pool) < pool.total else "The lowest in the pool."
    for name, (values, rest) in measures.items():
        lowest = np.argsort(values)[:PAIRS_PER_ROW]
        worst = cards(run, run.pool, pool.rows[lowest], [f"{value:.3g}" for value in values[lowest]])
        galleries.append(Gallery(f"The worst by {name}", about, worst, len(pool), rest))

    for features in filter(None, (run.pool, run.target)):
        galleries += _dropped(run, features)
    if len(rows := run.rows_with("pool", "dropped_by_decision")):
        dropped, rest = cards(run, run.pool, rows[:PAIRS_PER_ROW]), _in_table("reason", "dropped_by_decision")
        galleries.append(Gallery("Dropped by decision", "", dropped, len(rows), rest))
    return galleries


def _dropped(run: ReportedRun, features: Features) -> Iterator[Gallery]:
    """The first pairs that stayed out for each fault."""
    if not run.hygiene:
        return
    record = f"They are all in {RECORDS['target']}, in the hygiene stage's folder."
    for fault in FAULTS:
        if not len(rows := run.rows_with(features.role, name := fault.name.lower())):
            continue
        title, shown = f"Dropped from the {features.role}: {REASONS[name].label.lower()}", rows[:PAIRS_PER_ROW]
        details = read_details(features, run.hygiene.path, shown).to_pylist()
        dropped = cards(run, features, shown, [detail or "" for detail in details])
        rest = _in_table("reason", name) if features is run.pool else record
        if fault == Fate.DUPLICATE:
            twins = both_ways(read_twins(features, run.hygiene.path), run.reasons[features.role])
            beside = cards(run, features, twins[shown], ["its twin"] * len(shown))
            yield Gallery(title, "Each beside the pair that it repeats.", dropped, len(rows), rest, beside)
        else:
            yield Gallery(title, "", dropped, len(rows), rest)


def _in_table(column: str, value: str) -> str:
    return f"The rest have the {column} “{value}” in the table of pairs."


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
