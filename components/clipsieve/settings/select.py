"""Settings of the select stage."""

from pydantic import Field

from clipsieve.settings.section import Section

USUAL_SHARE = 0.1


class Select(Section):
    method: str = "coverage"
    """The selector: `coverage`, `random`, `k_center`, `herding`, or a score such as `chips`, `clip` or `kl_text`."""
    fraction: float | None = Field(None, gt=0, le=1)
    """The share of the pool's readable pairs to keep. Unset: up to 0.1, of clean pairs in the target's reach alone."""
    gate: str | None = None
    """A score, such as `clip`, whose best pairs alone reach the selector."""
    gate_fraction: float = Field(0.5, gt=0, le=1)
    """The share of the clean pairs that passes the gate. Enough for the subset always pass."""
    prompt: str | None = Field(None, pattern=r"\S")
    """A text that stands for the domain, such as `a photo of food`, for the selectors `prompt` and `iwl`."""
    iwl_scale: float = Field(10.0, gt=0, le=100)
    """`iwl` weights each pair's loss by exp(this × the cosine of its image and the prompt)."""

    @property
    def share(self) -> float:
        return self.fraction or USUAL_SHARE

    def budget(self, pairs: int) -> int:
        return int(self.share * pairs + 0.5)
