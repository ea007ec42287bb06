"""The pairs that later stages may use."""

from clipsieve.data.features import Features
from clipsieve.pipeline.job import Job, Role


def clean_features(job: Job, role: Role) -> Features:
    return Features(job, role)
