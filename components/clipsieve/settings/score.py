"""Settings of the score stage."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator, Field

from clipsieve.settings.section import Section

if TYPE_CHECKING:
    from clipsieve.settings import Settings

Method = Literal[
    "clip", "chips", "chips_image", "chips_text", "dot", "tracin", "trak", "negclip", "normsim", "kl", "prompt"
]
Methods = Annotated[tuple[Method, ...] | None, BeforeValidator(lambda it: [it] if isinstance(it, str) else it)]


class Score(Section):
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
