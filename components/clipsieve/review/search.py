"""From the page's filters and search box to the rows that it shows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from clipsieve.errors import UserError
from clipsieve.review.run import ReviewedRun, SavedDecisions
from clipsieve.review.table import ColumnFilter

Decided = Literal["none", "keep", "drop", "caption"]
LONGEST_SEARCH = 1000  # characters


class Query(BaseModel, extra="forbid"):
    reasons: list[str] = []
    decided: list[Decided] = []
    columns: dict[str, ColumnFilter] = {}
    area: tuple[float, float, float, float] | None = None  # of the map: left, top, right, bottom
    words: str = Field("", max_length=LONGEST_SEARCH)
    # Either of these orders the pairs by their images' cosine to it: a text, or the image of a row.
    meaning: str = Field("", max_length=LONGEST_SEARCH)
    like: int | None = Field(None, ge=0)
    order: str | None = None  # a column. Unset: by worth, with decided pairs last
    descending: bool = False


@dataclass(frozen=True)
class Found:
    """It keeps its rows while decisions are made, so that no pair moves under the reviewer's hands."""

    rows: np.ndarray
    counts: dict[str, int]  # by reason, among the pairs that pass the other filters
    order: str | None
    cosines: np.ndarray | None


def find(run: ReviewedRun, query: Query) -> Found:
    table, saved = run.table, run.saved()
    mask = _passing(run, query, saved)
    by_reason = np.bincount(table.reasons[mask], minlength=len(table.reason_names))
    counts = dict(zip(table.reason_names, by_reason.tolist(), strict=True))
    if query.reasons:
        mask &= np.isin(table.reason_names, query.reasons)[table.reasons]

    if query.meaning or query.like is not None:
        if query.like is not None and query.like >= len(run.pool):
            raise UserError("That pair has no image to compare with.")
        space = run.space()
        vector = run.embed_text(query.meaning) if query.like is None else run.embed_row(query.like)
        rows, cosines = space.nearest(vector, np.flatnonzero(mask[: len(run.pool)]))
        return Found(rows, counts, None, cosines)
    if query.order:
        ascending, without_value = table.ascending(query.order)
        rows = np.concatenate([ascending[::-1] if query.descending else ascending, without_value])
        return Found(rows[mask[rows]], counts, query.order, None)
    rows = table.by_worth[mask[table.by_worth]]
    undecided = saved.of_kind("none")[rows]
    return Found(np.concatenate([rows[undecided], rows[~undecided]]), counts, None, None)


def _passing(run: ReviewedRun, query: Query, saved: SavedDecisions) -> np.ndarray:
    table = run.table
    mask = table.with_words(query.words.split())
    if words := query.words.lower().split():  # the table lacks the captions that were corrected since the run
        mask |= saved.mask(lambda made: all(word in made.caption.lower() for word in words))
    for name, wanted in query.columns.items():
        mask &= table.passing(name, wanted)
    if query.decided:
        mask &= np.any([saved.of_kind(kind) for kind in set(query.decided)], axis=0)
    if query.area:
        (left, top, right, bottom), (x, y) = query.area, run.space().points.T
        inside = (left <= x) & (x <= right) & (top <= y) & (y <= bottom)
        mask &= np.pad(inside, (0, len(table) - len(inside)))
    return mask
