"""Which run a job belongs to. The same settings on the same inputs are one run, so every pod finds it alone."""

from typing import TYPE_CHECKING

from clipsieve.registry.connection import tracking_identity
from clipsieve.registry.runs import TrackedRun
from clipsieve.store.artifacts import key_of

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def run_of(job: "Job") -> TrackedRun:
    settings = job.settings
    inputs = job.key("embed"), job.own_key("evaluate") if job.is_on("evaluate") else None
    key = key_of(settings.fingerprint(), inputs, tracking_identity(settings), settings.tracking.experiment)
    return TrackedRun(settings, job.store, key)
