"""Settings of the select stage."""

from typing import Literal

from pydantic import Field

from clipsieve.pipeline.config.section import StageSection


class Select(StageSection):
    method: Literal["coverage", "chips", "clip", "random"] = "coverage"
    """The selector."""
    fraction: float = Field(0.1, gt=0, le=1)
    """The share of the pool's readable pairs to keep, rounded to the nearest pair."""

    def scores(self) -> set[str]:
        """The scores that the selector reads."""
        return {"chips"} if self.method in ("coverage", "chips") else set()
