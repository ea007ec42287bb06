"""What to compare, and the settings under which every subset is chosen. Imports no torch."""

from dataclasses import dataclass

from clipsieve.errors import UserError
from clipsieve.selection.selectors import SELECTORS, find_row, scores_read
from clipsieve.settings import Settings
from clipsieve.settings.curation import Select
from clipsieve.settings.load import flatten, settings_from

USUAL_SHARE, LARGEST_SHARE, ENOUGH_HELD_OUT = 0.3, 0.5, 12


def share_to_hold_out(target_pairs: int) -> float:
    """A small target gives up to half of its pairs."""
    return min(LARGEST_SHARE, max(USUAL_SHARE, ENOUGH_HELD_OUT / target_pairs))


@dataclass(frozen=True, kw_only=True)
class Request:
    methods: tuple[str, ...]
    fractions: tuple[float, ...]
    seeds: int
    steps: int
    held_out: float
    choices: int
    with_target: bool

    def __post_init__(self) -> None:
        for method in self.methods:
            find_row(SELECTORS, method, "--methods")
        for name, least in (("seeds", 1), ("steps", 1), ("choices", 2)):
            if getattr(self, name) < least:
                raise UserError(f"--{name} is {getattr(self, name)}; it should be at least {least}")
        if not 0 < self.held_out < 1:
            raise UserError(f"--held-out is {self.held_out:g}; give a share between 0 and 1, like 0.3")
        if wrong := [share for share in self.fractions if not 0 < share <= 1]:
            raise UserError(f"--fractions has {wrong[0]:g}; give shares above 0 and up to 1, like 0.1 for 10%")

    def selections(self, settings: Settings) -> list[Select]:
        return [
            settings.select.model_copy(update={"method": method, "fraction": fraction})
            for method in self.methods
            for fraction in self.fractions
        ]

    def scoring_settings(self, settings: Settings) -> Settings:
        """One scoring for all selectors, blind to the held-out pairs. It is no run of its own in MLflow."""
        if settings.target.path is None:
            raise UserError("compare judges subsets on a part of the target, but there is none; set target.path")
        selections = self.selections(settings)
        changes = {
            "embed.screen": False,  # it would see the held-out pairs, and choose for the baselines too
            "hygiene.target_holdout": self.held_out,
            "score.methods": sorted({name for select in selections for name in scores_read(select)}),
            "select.method": selections[0].method,
            "tracking.enabled": False,
        }
        return settings_from(flatten(settings.model_dump()) | changes)
