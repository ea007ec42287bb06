"""Settings of the select stage, and the names of the selectors."""

from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from clipsieve.settings.section import Section

if TYPE_CHECKING:
    pass


class Ranking(NamedTuple):
    """A selector that keeps the highest values of a column, which an entry of `score.methods` gives."""

    score: str
    column: str


RANKINGS = {
    "clip": Ranking("clip", "clip_score"),
    **{name: Ranking("chips", name) for name in ("chips", "alignment", "alignment_learnability")},
    **{name: Ranking(name, name) for name in ("chips_image", "chips_text", "dot", "tracin", "trak", "negclip")},
    **{name: Ranking("normsim", "normsim") for name in ("normsim", "negclip_normsim")},
    "kl": Ranking("kl", "kl_text"),
    **{f"{it}_{side}": Ranking("kl", f"{it}_{side}") for it in ("kl", "klr", "dc", "dw") for side in ("text", "image")},
    **{name: Ranking("prompt", "prompt_score") for name in ("prompt", "iwl")},
}
SELECTORS = ("coverage", "random", "k_center", "herding", *RANKINGS)

USUAL_SHARE = 0.1

NO_TARGET = (
    "needs a target; set target.path to a few hundred pairs of your domain, "
    "or describe the domain in select.prompt and set select.method=prompt"
)


if TYPE_CHECKING:  # to the type checker, a Literal cannot come from a table
    Selector = str
    Gate = str
else:
    Selector, Gate = Literal[SELECTORS], Literal[tuple(RANKINGS)]


class Select(Section):
    method: Selector = "coverage"
    """The selector: `coverage`, `random`, `k_center`, `herding`, or a score such as `chips`, `clip` or `kl_text`."""
    fraction: float | None = Field(None, gt=0, le=1)
    """The share of the pool's readable pairs to keep. Unset: up to 0.1, of clean pairs in the target's reach alone."""
    gate: Gate | None = None
    """A score, such as `clip`, whose best pairs alone reach the selector."""
    gate_fraction: float = Field(0.5, gt=0, le=1)
    """The share of the clean pairs that passes the gate. Enough for the subset always pass."""
    prompt: str | None = Field(None, pattern=r"\S")
    """A text that stands for the domain, such as `a photo of food`, for the selectors `prompt` and `iwl`."""
    iwl_scale: float = Field(10.0, gt=0, le=100)
    """`iwl` weights each pair's loss by exp(this × the cosine of its image and the prompt)."""

    @model_validator(mode="after")
    def _has_prompt(self) -> Self:
        if "prompt" in self.scores() and not self.prompt:
            raise ValueError("select.prompt is not set; describe the domain, as in select.prompt='a photo of food'")
        return self

    @property
    def gate_by(self) -> str | None:
        return self.gate or ("negclip" if self.method == "negclip_normsim" else None)

    @property
    def share(self) -> float:
        return self.fraction or USUAL_SHARE

    def budget(self, pairs: int) -> int:
        return int(self.share * pairs + 0.5)

    def scores(self) -> set[str]:
        """The entries of `score.methods` that the selector reads."""
        return {RANKINGS[name].score for name in (self.method, self.gate_by) if name in RANKINGS}
