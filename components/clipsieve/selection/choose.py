"""From scores, hygiene's verdicts, an earlier subset and people's decisions to a subset.

The selector lines pairs up without a look at the decisions. Dropped pairs then leave the line, and kept ones join the
subset. So one more decision never moves a pair that nobody disputed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pyarrow as pa
import torch

from clipsieve.errors import UserError
from clipsieve.features.fates import NO_TWIN, TEST_DATA, Fate
from clipsieve.features.stored import Features, sample_embeddings
from clipsieve.methods.blockwise import row_type
from clipsieve.selection.ranking import Candidates, Picks, best_first
from clipsieve.selection.score_files import scores_by_row
from clipsieve.selection.selectors import gate_of, selector_of
from clipsieve.settings.curation import Select
from clipsieve.store.crew import ALONE, Crew

FEWEST_PAIRS = 2  # that make a contrast
TAKEN_BACK = Fate.GATE, Fate.DUPLICATE, Fate.CAPTION_MISMATCH  # least harmful first; test data never is


class Why(IntEnum):
    """Why a pair is in the subset. Records give the name, in lower case, as the `reason`."""

    PICKED = 0
    EARLIER_SUBSET = 1
    KEPT_BY_DECISION = 2
    REPLACEMENT = 3  # of a dropped pick
    FILLER = 4  # out of reach or rejected by hygiene, and taken only to fill a given fraction


@dataclass(frozen=True)
class Given:
    """What is settled before a selector runs."""

    verdicts: np.ndarray  # hygiene's, for each row of the pool
    fates: np.ndarray  # the same after the decisions
    twins: np.ndarray  # the row that each row repeats, or NO_TWIN
    kept: np.ndarray  # the rows that a decision keeps
    earlier: np.ndarray  # the rows of the subset that is extended, in its order


@dataclass(frozen=True)
class Selection:
    rows: np.ndarray  # of the whole pool, best first
    scores: np.ndarray
    weights: np.ndarray
    reasons: np.ndarray  # a `Why` for each
    fates: np.ndarray  # of every row of the pool; KEPT for the selected
    out_of_reach: int  # fillers
    refilled: int  # likewise, which hygiene had dropped
    seen: pa.Table  # for every row of the pool that the selector saw: its `score` and its `nearest_target`


def choose(
    pool: Features,
    given: Given,
    select: Select,
    seed: int,
    score: Path | None,
    target: Features | None,
    crew: Crew = ALONE,
) -> Selection:
    """`seed` is for a selector that goes by chance, and `score` is that stage's folder, if any score is read."""
    selector, earlier = selector_of(select), given.earlier[~np.isin(given.verdicts[given.earlier], TEST_DATA)]
    if not (size := max(select.budget(readable := len(pool.census())), len(earlier))):
        raise UserError(f"select.fraction {select.share} of {readable} pairs is no pair at all; raise it")
    if not selector.by_chance:  # scores of identical pairs differ by rounding alone, which would pass for a ranking
        pairs = torch.cat(sample_embeddings(pool, 2048), 1)
        if (pairs - pairs[0]).abs().max() < 1e-5:
            raise UserError("the pool's pairs are all the same to the model, so scores are constant; check the pool")

    read = partial(_read_scores, pool, score)
    fates, dropped = _eligible(given, earlier, select, size, read), given.fates == Fate.DROPPED_BY_DECISION
    eligible = np.flatnonzero(fates == Fate.KEPT)
    count = min(size + int(dropped[eligible].sum()), len(eligible))
    scores = read(selector.column) if selector.column else np.empty(0)
    candidates = Candidates(pool, eligible, count, seed, scores, target, max(0, count - size), earlier, crew)
    options = {name: getattr(select, name) for name in selector.settings}
    picks: Picks = resolve_name(f"{__package__}.{selector.function}")(candidates, **options)

    fates[eligible] = Fate.BUDGET
    if picks.out_of_reach is not None:
        fates[picks.out_of_reach] = Fate.OUT_OF_REACH
    line = _line_up(picks, earlier, fates, fills=select.fraction is not None)
    places = np.flatnonzero(~dropped[line])[: min(size, len(line))]
    rows, reasons = line[places], np.where(places < size, Why.PICKED, Why.REPLACEMENT)
    reasons[~np.isin(fates[rows], (Fate.BUDGET, Fate.GATE))] = Why.FILLER
    reasons[places < len(earlier)] = Why.EARLIER_SUBSET
    kept = given.kept[given.fates[given.kept] == Fate.KEPT]
    reasons[(reasons == Why.FILLER) & np.isin(rows, kept)] = Why.KEPT_BY_DECISION
    kept = np.setdiff1d(kept, rows)
    rows, reasons = np.concatenate([rows, kept]), np.concatenate([reasons, np.full(len(kept), Why.KEPT_BY_DECISION)])
    _require_enough(len(rows), min(FEWEST_PAIRS, size), fates, dropped)

    fillers = fates[rows[reasons == Why.FILLER]]
    far = int(np.count_nonzero(fillers == Fate.OUT_OF_REACH))
    if select.fraction is not None:  # a larger fraction would take them
        fates[fates == Fate.OUT_OF_REACH] = Fate.BUDGET
    fates[(given.fates == Fate.KEPT) & (given.verdicts != Fate.KEPT)] = Fate.BUDGET  # a caption was corrected
    fates[dropped], fates[rows], scores = Fate.DROPPED_BY_DECISION, Fate.KEPT, picks.scores[rows]
    seen = _seen(candidates, picks)
    return Selection(rows, scores, picks.weigh(scores), reasons, fates, far, len(fillers) - far, seen)


def _eligible(
    given: Given, earlier: np.ndarray, select: Select, size: int, read: Callable[[str], np.ndarray]
) -> np.ndarray:
    """A fate for each row, which is KEPT for those that reach the selector."""
    fates, twins = given.verdicts.copy(), given.twins[earlier]
    # Of two alike, hygiene keeps the first in uid order. Here the one that was taken before stands for both.
    fates[twins[twins != NO_TWIN]] = Fate.DUPLICATE
    fates[earlier] = Fate.KEPT
    if (gate := gate_of(select)) and gate.column:
        clean = np.flatnonzero(fates == Fate.KEPT)
        passing = max(size, round(select.gate_fraction * len(clean)))
        fates[best_first(clean, read(gate.column))[passing:]] = Fate.GATE
        fates[earlier] = Fate.KEPT
    return fates


def _line_up(picks: Picks, earlier: np.ndarray, fates: np.ndarray, *, fills: bool) -> np.ndarray:
    """A given fraction is filled, if need be with what hygiene rejected. Without one, stop where useful pairs end."""
    new = picks.rows[~np.isin(picks.rows, earlier)]
    if not fills:
        return np.concatenate([earlier, new[fates[new] != Fate.OUT_OF_REACH]])
    rejected = (best_first(np.flatnonzero(fates == fate), picks.scores) for fate in TAKEN_BACK)
    return np.concatenate([earlier, new, *rejected])


def _require_enough(pairs: int, fewest: int, fates: np.ndarray, dropped: np.ndarray) -> None:
    if pairs >= fewest:
        return
    if dropped[fates == Fate.BUDGET].any() or (dropped.any() and not pairs):
        raise UserError(f"select.decisions leaves {pairs} pairs to choose from, too few to train on; drop fewer")
    if (fates == Fate.OUT_OF_REACH).any():
        raise UserError(
            f"{pairs} of the pool's {len(fates):,} pairs are in reach of the target, too few to train on; use "
            "a pool that holds the target's domain, or set select.fraction to take the closest pairs all the same"
        )


def _seen(candidates: Candidates, picks: Picks) -> pa.Table:
    places = np.full(len(candidates.pool), -1, kind := row_type(len(candidates.pool)))
    places[candidates.rows] = np.arange(len(candidates.rows), dtype=kind)
    unseen = places < 0
    scores = pa.array(picks.scores.astype(np.float32), mask=None if len(candidates.scores) else unseen)
    nearest = (
        pa.nulls(len(places), pa.string())
        if picks.nearest is None
        else picks.nearest.take(pa.array(places, mask=unseen))
    )
    return pa.table({"score": scores, "nearest_target": nearest})


def _read_scores(pool: Features, score: Path | None, column: str) -> np.ndarray:
    """A value for each row of the pool."""
    assert score is not None
    scores = scores_by_row(pool, score, [column])[column]
    if np.ptp(scores) <= 1e-6 * np.abs(scores).max():
        raise UserError(f"the {column} scores are constant, so they rank nothing; check the pool")
    return scores
