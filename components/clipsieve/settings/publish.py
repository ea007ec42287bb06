"""Settings of the publish stage."""

import re
from typing import TYPE_CHECKING

from pydantic import field_validator

from clipsieve.settings.section import StageSection

if TYPE_CHECKING:
    from clipsieve.settings import Settings
    from clipsieve.stages.job import Job
    from clipsieve.store.artifacts import Artifact


class Publish(StageSection):
    name: str = "clipsieve"
    """The registered model in MLflow. The latest run's version is `models:/NAME@candidate`."""

    @field_validator("name")
    @classmethod
    def _fits_in_a_model_uri(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,199}", name):
            raise ValueError("use letters, digits, dots, dashes and underscores")
        return name

    def is_on(self, settings: "Settings") -> bool:
        return settings.tracking.enabled and settings.train.is_on(settings)

    def unused_needs(self, settings: "Settings") -> set[str]:
        """A model that was trained on the whole pool or on the target alone must not name a subset."""
        unused = settings.train.unused_needs(settings)
        return unused | ({"version"} if {"select", "synthesize"} <= unused else set())

    def identity(self, job: "Job") -> object:
        from clipsieve.registry.runs import tracking_identity

        return self.name, tracking_identity(job.settings)

    def still_holds(self, job: "Job", artifact: "Artifact") -> bool:
        from clipsieve.registry.registration import is_candidate

        return is_candidate(job, artifact.path)
