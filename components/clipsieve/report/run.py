"""The run that a page shows."""

from dataclasses import dataclass

from clipsieve.features.stored import Features
from clipsieve.store.artifacts import Artifact


@dataclass(frozen=True, kw_only=True)
class ReportedRun:
    pool: Features
    target: Features | None
    clean_target: Features | None  # the pairs that hygiene kept

    # What each stage wrote; None for one that is no part of the run.
    embed: Artifact
    hygiene: Artifact | None = None
    score: Artifact
    select: Artifact
    synthesize: Artifact | None = None
    train: Artifact | None = None
    evaluate: Artifact | None = None

    selector: str
    seed: int
    sample_size: int
    with_pictures: bool
    most_prototypes: int
