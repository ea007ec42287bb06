"""From scores and hygiene's verdicts to a subset."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from clipsieve.errors import UserError
from clipsieve.features.fates import Fate
from clipsieve.features.stored import Features, sample_embeddings
from clipsieve.selection.ranking import Candidates, Picks, best_first
from clipsieve.selection.selectors import gate_of, selector_of
from clipsieve.settings.curation import Select

FEWEST_PAIRS = 2  # that make a contrast
TAKEN_BACK = Fate.DUPLICATE, Fate.CAPTION_MISMATCH  # least harmful first; copies of test images never are


@dataclass(frozen=True)
class Selection:
    rows: np.ndarray  # of the whole pool, best first
    scores: np.ndarray
    weights: np.ndarray
    fates: np.ndarray  # of every row of the pool; KEPT for the selected
    out_of_reach: int  # picks that only a given fraction asks for
    refilled: int  # likewise: the last rows, which hygiene had dropped


def choose(
    pool: Features, fates: np.ndarray, select: Select, seed: int, score_files: list[Path], target: Features | None
) -> Selection:
    """`fates` are hygiene's verdicts, and are changed in place. `seed` is for a selector that goes by chance."""
    selector, gate, budget = selector_of(select), gate_of(select), select.budget(len(pool))
    if not budget:
        raise UserError(f"select.fraction {select.share} of {len(pool)} pairs is no pair at all; raise it")
    if not selector.by_chance:  # scores of identical pairs differ by rounding alone, which would pass for a ranking
        pairs = torch.cat(sample_embeddings(pool, 2048), 1)
        if (pairs - pairs[0]).abs().max() < 1e-5:
            raise UserError("the pool's pairs are all the same to the model, so scores are constant; check the pool")

    eligible = np.flatnonzero(fates == Fate.KEPT)
    if gate and gate.column:
        passing = max(budget, round(select.gate_fraction * len(eligible)))
        fates[best_first(eligible, read_scores(score_files, gate.column))[passing:]] = Fate.GATE
        eligible = np.flatnonzero(fates == Fate.KEPT)

    scores = read_scores(score_files, selector.column) if selector.column else np.empty(0)
    candidates = Candidates(pool, eligible, min(budget, len(eligible)), seed, scores, target)
    options = {name: getattr(select, name) for name in selector.settings}
    picks: Picks = resolve_name(f"{__package__}.{selector.function}")(candidates, **options)
    fates[eligible] = Fate.BUDGET

    # A given fraction is filled, if need be with what hygiene rejected. Without one, stop where the useful pairs end.
    far, spare = np.zeros(len(fates), bool), picks.rows[:0]
    if picks.out_of_reach is not None:
        far[picks.out_of_reach] = True
    if select.fraction is not None:
        rejected = np.concatenate([best_first(np.flatnonzero(fates == fate), picks.scores) for fate in TAKEN_BACK])
        spare = rejected[: budget - len(picks.rows)]
        rows = np.concatenate([picks.rows, spare])
    else:
        fates[far], rows = Fate.OUT_OF_REACH, picks.rows[~far[picks.rows]]
        if len(rows) < min(FEWEST_PAIRS, budget) and far.any():
            raise UserError(
                f"{len(rows)} of the pool's {len(fates):,} pairs are in reach of the target, too few to train on; use "
                "a pool that holds the target's domain, or set select.fraction to take the closest pairs all the same"
            )
    fates[rows], scores = Fate.KEPT, picks.scores[rows]
    return Selection(rows, scores, picks.weigh(scores), fates, int(far[rows].sum()), len(spare))


def read_scores(files: list[Path], column: str) -> np.ndarray:
    """A value for each row of the pool."""
    table = pq.read_table(files, columns=["uid", column])
    # Not `sort_by`, which joins the uids into one array: 32-bit offsets end at 67 million of them.
    scores = table[column].take(pc.sort_indices(table["uid"])).to_numpy()
    if np.ptp(scores) <= 1e-6 * np.abs(scores).max():
        raise UserError(f"the {column} scores are constant, so they rank nothing; check the pool")
    return np.asarray(scores)
