"""The order in which pairs are worth a person's time.

First come the pairs on which a decision would change training most, in turns from two queues: picks whose captions fit
their images worst, and pairs that were rejected for their captions although their images are closest to the target.
The other picks follow, new ones first, and then the rest by the selector's score.
"""

from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clipsieve.features.stored import Features, sample_embeddings
from clipsieve.methods.caption_fit import CaptionFit
from clipsieve.methods.coverage import in_turns
from clipsieve.report.coverage import nearest_cosines

MOST_WEIGHED, DOMAIN_SAMPLE = 4096, 1024  # pairs of each kind, so that the cost does not follow the pool's size
DOUBTED_SHARE = 0.1  # of the picks
PICKS_PER_REJECT = 3
# Within a fate. Whoever reviewed the earlier subset has not seen the first two.
FIRST_REASONS = ("replacement", "filler", "picked")


class Flag(IntEnum):
    NONE = 0
    DOUBTED_PICK = 1
    USEFUL_REJECT = 2


def order_by_worth(pairs: pa.Table, pool: Features, domain: Features | None) -> tuple[np.ndarray, np.ndarray]:
    """Every row of the table of pairs in that order, and a Flag for each row."""
    fate = _place_among(pairs["fate"], ("selected", "left_out", "rejected"))
    reason = _place_among(pairs["reason"], FIRST_REASONS)
    # Picks by rank, and others by falling score. Those with neither come last.
    within = pc.coalesce(pairs["rank"].cast(pa.float64()), pc.negate(pairs["score"].cast(pa.float64()))).to_numpy()
    order = np.argsort(within)
    order = order[np.argsort((fate * (len(FIRST_REASONS) + 1) + reason)[order], kind="stable")]

    chance = np.random.default_rng(pool.seed)

    def some(among: np.ndarray) -> np.ndarray:
        return chance.choice(np.flatnonzero(among), min(MOST_WEIGHED, among.sum()), replace=False)

    doubted = _worst_captions(pool, some(fate == 0), some(fate == 1))
    rejects = some(_place_among(pairs["reason"], ("caption_mismatch",)) == 0)
    useful = _closest(pool, rejects, domain)[: -(-len(doubted) // PICKS_PER_REJECT)]
    flags = np.zeros(len(pairs), np.int8)
    flags[doubted], flags[useful] = Flag.DOUBTED_PICK, Flag.USEFUL_REJECT
    turns = in_turns(np.array([PICKS_PER_REJECT, 1]), np.array([len(doubted), len(useful)]))
    return np.concatenate([np.concatenate([doubted, useful])[turns], order[flags[order] == Flag.NONE]]), flags


def _place_among(column: pa.ChunkedArray, names: tuple[str, ...]) -> np.ndarray:
    """Any other value comes after them."""
    return np.asarray(pc.index_in(column, pa.array(names)).fill_null(len(names)), np.int8)


def _worst_captions(pool: Features, picks: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Worst first. The other `clean` pairs help to teach what a caption should be."""
    fits = CaptionFit(*pool.heads.embed(*pool.take(np.concatenate([picks, clean])))).sample[: len(picks)]
    return np.asarray(picks[np.argsort(fits.numpy())[: round(DOUBTED_SHARE * len(picks))]])


def _closest(pool: Features, rows: np.ndarray, domain: Features | None) -> np.ndarray:
    if domain is None or not len(rows):
        return rows[:0]
    images = pool.heads.embed_image(pool.take(rows)[0])
    return np.asarray(rows[np.argsort(-nearest_cosines(images, sample_embeddings(domain, DOMAIN_SAMPLE)[0]))])
