"""The distilled pairs, each beside the real images nearest it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from clipsieve.features.stored import Features
from clipsieve.report.cards import Card, cards, data_url, shortened
from clipsieve.synthesis.output import COLUMNS, read_pairs

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


@dataclass(frozen=True)
class Prototype:
    card: Card
    members: int
    flags: list[str]
    nearest: list[Card]


@dataclass(frozen=True)
class ContactSheet:
    prototypes: list[Prototype]
    total: int
    generated: bool


def contact_sheet(job: "Job", pool: Features) -> ContactSheet | None:
    if "synthesize" not in job.needs("report"):
        return None
    folder, settings = job.artifact("synthesize").path, job.settings.report
    columns = [name for name in COLUMNS if name != "members" and (name != "image" or pool.has_images)]
    pairs = read_pairs(folder, columns).to_pylist()
    # Flagged pairs come first, so that the limit never hides one behind a sound one.
    shown = sorted(pairs, key=lambda pair: (not pair["copy"], not pair["missed"]))[: settings.prototypes]

    uids = [uid for pair in shown for uid in pair["nearest_uids"]]
    notes = [f"{distance:.3f}" for pair in shown for distance in pair["nearest_distances"]]
    neighbours = cards(pool, pool.rows_of(uids), notes)
    ends = np.cumsum([len(pair["nearest_uids"]) for pair in shown])

    prototypes = []
    for pair, end in zip(shown, ends, strict=True):
        picture = data_url((folder / pair["image"]).read_bytes()) if settings.pictures and "image" in pair else None
        card = Card(pair["uid"], shortened(pair["caption"]), picture, f"{pair['prototype_distance']:.3f}")
        flags = [label for flag, label in (("copy", "copy of a real image"), ("missed", "missed")) if pair[flag]]
        nearest = neighbours[end - len(pair["nearest_uids"]) : end]
        prototypes.append(Prototype(card, pair["member_count"], flags, nearest))
    return ContactSheet(prototypes, len(pairs), pairs[0]["synthetic"])
