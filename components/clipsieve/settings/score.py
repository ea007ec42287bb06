"""Settings of the score stage."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from clipsieve.settings.section import Section

Names = Annotated[tuple[str, ...] | None, BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Score(Section):
    methods: Names = None
    """Scores to compute, beside those that the selector needs. Unset: `chips` with `coverage`; `[]` saves its time."""
    beta: float = Field(0.5, ge=0, le=1)
    """β, the weight of the caption in CHIPS's relevance."""
    batchings: int = Field(1, ge=1)
    """Random batchings over which the gradient scores are averaged."""
    kl_candidates: int = Field(4096, ge=2)
    """Pool pairs that KL and its relatives compare each pair with; the whole pool if that is smaller."""
    normsim_order: Literal[2, "inf"] = "inf"
    """NormSim's p: `inf` is the cosine of the nearest target image."""
