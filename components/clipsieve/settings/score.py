"""Settings of the score stage."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator, Field

from clipsieve.errors import UserError
from clipsieve.settings.section import StageSection
from clipsieve.settings.select import NO_TARGET
from clipsieve.settings.sketch import GRADIENT_SCORES

if TYPE_CHECKING:
    from clipsieve.settings import Settings
    from clipsieve.stages.job import Job

Method = Literal[
    "clip", "chips", "chips_image", "chips_text", "dot", "tracin", "trak", "negclip", "normsim", "kl", "prompt"
]
Methods = Annotated[tuple[Method, ...] | None, BeforeValidator(lambda it: [it] if isinstance(it, str) else it)]


class Score(StageSection):
    methods: Methods = None
    """Scores to compute, beside those that the selector needs. Unset: `chips` with `coverage`; `[]` saves its time."""
    beta: float = Field(0.5, ge=0, le=1)
    """β, the weight of the caption in CHIPS's relevance."""
    batchings: int = Field(1, ge=1)
    """Random batchings over which the gradient scores are averaged."""
    kl_candidates: int = Field(4096, ge=2)
    """Pool pairs that KL and its relatives compare each pair with; the whole pool if that is smaller."""
    normsim_order: Literal[2, "inf"] = "inf"
    """NormSim's p: `inf` is the cosine of the nearest target image."""

    def needed(self, settings: "Settings") -> list[str]:
        unset = ("chips",) if settings.select.method == "coverage" else ()
        return sorted({"clip", *(unset if self.methods is None else self.methods), *settings.select.scores()})

    def unused_needs(self, settings: "Settings") -> set[str]:
        return set() if "normsim" in self.needed(settings) else {"hygiene"}

    def check(self, job: "Job") -> None:
        needed, method = self.needed(job.settings), job.settings.select.method
        if "target" not in job.roles and (names := [it for it in needed if it in {*GRADIENT_SCORES, "normsim"}]):
            raise UserError(f"{'select.method=coverage' if method == 'coverage' else names[0]} {NO_TARGET}")
        if "prompt" in needed:
            if not job.settings.select.prompt:
                raise UserError("score.methods has prompt, but select.prompt is not set; describe the domain there")
            job.model_folder()

    def identity(self, job: "Job") -> object:
        settings, needed = job.settings, self.needed(job.settings)
        prompt = (settings.select.prompt, job.model_identity(), settings.embed.precision) if "prompt" in needed else ()
        return self.fingerprint() | {"methods": needed}, prompt, settings.sketch.batch_size, settings.seed
