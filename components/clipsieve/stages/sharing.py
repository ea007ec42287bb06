"""For `hygiene` and `select`: how their passes over a large pool are shared among pods."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from clipsieve.store.crew import ALONE, Crew, pieces_for

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

SHARDS_COUNTED = 8  # counting thousands would hold up the plan


def crew_of(job: "Job", stage: str) -> Crew:
    is_large = pieces_for(len(job.features("pool"))) > 1
    return Crew(job.store, job.key(stage)) if is_large else ALONE


def in_parts(stage: str, work: Callable[["Job", Crew], object]) -> Callable[["Job", int, int], None]:
    """The stage's `run_part`. Of a small pool no piece is stored, so a part's work would be lost."""

    def run_part(job: "Job", part: int, parts: int) -> None:
        if (crew := crew_of(job, stage)) is not ALONE:
            work(job, replace(crew, part=part, parts=parts))

    return run_part


def pool_pieces(job: "Job") -> int:
    """An estimate, which needs no stage to have run."""
    shards = job.shards("pool")
    counted = shards[:: -(-len(shards) // SHARDS_COUNTED)]
    return pieces_for(sum(shard.count() for shard in counted) * len(shards) // len(counted))
