"""Settings of the hygiene stage."""

from typing import TYPE_CHECKING

from pydantic import Field

from clipsieve.errors import UserError
from clipsieve.settings.section import StageSection

if TYPE_CHECKING:
    from clipsieve.settings import Settings
    from clipsieve.stages.job import Job


class Hygiene(StageSection):
    duplicates: bool = True
    """Drop pool pairs whose image and caption both repeat another pair's."""
    captions: bool = True
    """Drop pool pairs whose caption fits the image no better than a random one."""
    test_copies: bool = True
    """Drop pool and target pairs whose image copies a test image of a benchmark under `evaluate`."""
    target_holdout: float = Field(0.0, ge=0, lt=1)
    """The share of the target that no stage sees, for judging subsets on. `clipsieve compare` sets it."""

    def checks_benchmarks(self, settings: "Settings") -> bool:
        return self.test_copies and settings.evaluate.is_on(settings)

    def is_on(self, settings: "Settings") -> bool:
        return self.duplicates or self.captions or self.checks_benchmarks(settings) or self.target_holdout > 0

    def check(self, job: "Job") -> None:
        if self.target_holdout and "target" not in job.roles:
            raise UserError("hygiene.target_holdout is set, but there is no target; set target.path")
        if self.checks_benchmarks(job.settings):
            job.model_folder()

    def identity(self, job: "Job") -> object:
        if not self.checks_benchmarks(job.settings):
            return super().identity(job)
        from clipsieve.evaluation.find import images_identity

        return super().identity(job), images_identity(job), job.model_identity(), job.settings.embed.precision
