"""Settings of the score stage."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field

from clipsieve.pipeline.config.section import StageSection

if TYPE_CHECKING:
    from clipsieve.pipeline.config import Settings
    from clipsieve.pipeline.job import Job


class Score(StageSection):
    methods: tuple[Literal["clip", "chips"], ...] = ()
    """Scores to compute, beside those that the selector needs."""
    beta: float = Field(0.5, ge=0, le=1)
    """β, the weight of the caption in CHIPS's relevance."""

    def needed(self, settings: "Settings") -> list[str]:
        return sorted({"clip", *self.methods, *settings.select.scores()})

    def identity(self, job: "Job") -> object:
        return self.fingerprint() | {"methods": self.needed(job.settings)}, job.settings.seed
