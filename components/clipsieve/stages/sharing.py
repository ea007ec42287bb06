"""For `hygiene` and `select`: how their passes over a large pool are shared among pods."""

from typing import TYPE_CHECKING

from clipsieve.store.crew import ALONE, Crew, pieces_for

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

SHARDS_COUNTED = 8  # counting thousands would hold up the plan


def crew_of(job: "Job", stage: str, part: int = 0, parts: int = 1) -> Crew:
    is_large = pieces_for(len(job.features("pool"))) > 1
    return Crew(job.store, job.key(stage), part, parts) if is_large else ALONE


def pool_pieces(job: "Job") -> int:
    """An estimate, which needs no stage to have run."""
    shards = job.shards("pool")
    counted = shards[:: -(-len(shards) // SHARDS_COUNTED)]
    return pieces_for(sum(shard.count() for shard in counted) * len(shards) // len(counted))
