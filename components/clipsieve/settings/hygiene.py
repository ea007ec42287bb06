"""Settings of the hygiene stage."""

from pydantic import Field

from clipsieve.settings.section import Section


class Hygiene(Section):
    duplicates: bool = True
    """Drop pool pairs whose image and caption both repeat another pair's."""
    captions: bool = True
    """Drop pool pairs whose caption fits the image no better than a random one."""
    test_copies: bool = True
    """Drop pool and target pairs whose image copies a test image of a benchmark under `evaluate`."""
    target_holdout: float = Field(0.0, ge=0, lt=1)
    """The share of the target that no stage sees, for judging subsets on. `clipsieve compare` sets it."""
