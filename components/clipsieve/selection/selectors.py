"""The table of selectors. Imports no torch.

A new selector is a function from `Candidates` to `Picks` (see `ranking.py`), and a row here.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from clipsieve.errors import UserError, suggestion
from clipsieve.settings.curation import Select

Row = TypeVar("Row")


@dataclass(frozen=True)
class Selector:
    score: str | None = None  # the entry of `score.methods` that it reads
    column: str | None = None  # the column of that score that it ranks by
    function: str = "ranking:by_score"  # MODULE:NAME in this package, imported when it is called
    settings: tuple[str, ...] = ()  # of the section `select`, which the function takes as keywords
    gate: str | None = None  # stands in for an unset `select.gate`
    reported_scores: tuple[str, ...] = ()  # stand in for an unset `score.methods`
    needs_target: bool = False
    by_chance: bool = False  # looks at no pair, so that each seed draws another subset
    shares_work: bool = False  # its passes over the pool go through `Candidates.crew`


SELECTORS: dict[str, Selector] = {
    "coverage": Selector(function="cover:cover", needs_target=True, reported_scores=("chips",), shares_work=True),
    "random": Selector(function="ranking:at_random", by_chance=True),
    "k_center": Selector(function="cover:by_k_center", shares_work=True),
    "herding": Selector(function="cover:by_herding", shares_work=True),
    "clip": Selector("clip", "clip_score"),
    **{name: Selector("chips", name) for name in ("chips", "alignment", "alignment_learnability")},
    **{name: Selector(name, name) for name in ("chips_image", "chips_text", "dot", "tracin", "trak", "negclip")},
    "normsim": Selector("normsim", "normsim"),
    "negclip_normsim": Selector("normsim", "normsim", gate="negclip"),
    "kl": Selector("kl", "kl_text"),
    **{name: Selector("kl", name) for name in ("kl_text", "kl_image", "klr_text", "klr_image")},
    **{name: Selector("kl", name) for name in ("dc_text", "dc_image", "dw_text", "dw_image")},
    "prompt": Selector("prompt", "prompt_score"),
    "iwl": Selector("prompt", "prompt_score", "ranking:by_importance", settings=("iwl_scale",)),
}


def find_row(table: Mapping[str, Row], name: str, setting: str) -> Row:
    """Settings hold these names as plain text, so every reader of them comes through here."""
    if name not in table:
        raise UserError(f"{setting} cannot be {name!r}; {suggestion(name, table)}")
    return table[name]


def selector_of(select: Select) -> Selector:
    return find_row(SELECTORS, select.method, "select.method")


def gate_of(select: Select) -> Selector | None:
    name = selector_of(select).gate if select.gate is None else select.gate
    rankings = {name: selector for name, selector in SELECTORS.items() if selector.column}
    return None if name is None else find_row(rankings, name, "select.gate")


def scores_read(select: Select) -> set[str]:
    """The entries of `score.methods` that the selector and its gate rank by."""
    return {selector.score for selector in (selector_of(select), gate_of(select)) if selector and selector.score}


def settings_in_use(select: Select) -> dict[str, object]:
    """Those that can change the subset, given the scores."""
    used = {name: getattr(select, name) for name in ("method", "fraction", "share", *selector_of(select).settings)}
    return used | ({"gate": gate.column, "gate_fraction": select.gate_fraction} if (gate := gate_of(select)) else {})
