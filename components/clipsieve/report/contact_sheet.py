"""The distilled pairs, each beside the real images nearest it."""

from dataclasses import dataclass

from clipsieve.report.cards import Card, cards, data_url, shortened
from clipsieve.report.run import ReportedRun
from clipsieve.synthesis.output import COLUMNS, read_pairs


@dataclass(frozen=True)
class SheetRow:
    card: Card
    members: int
    flags: list[str]
    nearest: list[Card]


@dataclass(frozen=True)
class ContactSheet:
    prototypes: list[SheetRow]
    total: int
    generated: bool


def contact_sheet(run: ReportedRun) -> ContactSheet | None:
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
        prototypes.append(SheetRow(card, pair["member_count"], flags, nearest))
    return ContactSheet(prototypes, len(pairs), pairs[0]["synthetic"])
