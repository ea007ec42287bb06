"""The table of what `score.methods` can name. Imports no torch.

A new score is a function from a `Block` and its own name to columns (see `scores.py`), and a row here.
"""

from dataclasses import dataclass
from typing import Literal

from clipsieve.selection.selectors import find_row, scores_read, selector_of
from clipsieve.settings.curation import Score, Select


@dataclass(frozen=True)
class Scorer:
    function: str  # MODULE:NAME in this package, imported when it is called
    settings: tuple[str, ...] = ()  # of the section `score`, that it reads
    # What the sketch stage prepares for it: the target's mean gradient, that gradient at checkpoints of a short
    # training, or that gradient solved against the pool's curvature.
    sketch: Literal["gradient", "checkpoints", "solution"] | None = None
    frozen_head: str | None = None  # has no part in the solution
    alpha: float | None = None  # replaces `sketch.alpha` in the solution
    reads_target: bool = False
    reads_prompt: bool = False


SCORERS: dict[str, Scorer] = {
    "clip": Scorer("scores:clip_score"),
    "chips": Scorer("scores:chips", ("batchings", "beta"), "solution"),
    "chips_image": Scorer("scores:one_head_chips", ("batchings", "beta"), "solution", frozen_head="text"),
    "chips_text": Scorer("scores:one_head_chips", ("batchings", "beta"), "solution", frozen_head="image"),
    "dot": Scorer("scores:alignment", ("batchings",), "gradient"),
    "tracin": Scorer("scores:tracin", ("batchings",), "checkpoints"),
    "trak": Scorer("scores:alignment", ("batchings",), "solution", alpha=0),
    "negclip": Scorer("scores:negclip"),
    "normsim": Scorer("scores:normsim", ("normsim_order",), reads_target=True),
    "kl": Scorer("scores:kl_family", ("kl_candidates",)),
    "prompt": Scorer("scores:prompt_score", reads_prompt=True),
}


def needed_scorers(score: Score, select: Select) -> dict[str, Scorer]:
    """CLIP score, the scores that are asked for, and those that the selector reads. Refuses a wrong name of any."""
    asked = selector_of(select).reported_scores if score.methods is None else score.methods
    return {name: find_row(SCORERS, name, "score.methods") for name in sorted({"clip", *asked, *scores_read(select)})}
