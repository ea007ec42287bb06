"""The coverage selector on a pool of any size: one pass over it, then one over the pairs near the target."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from clipsieve.features.stored import Features, blocks, sample_embeddings, unit_embeddings
from clipsieve.hardware import best_device
from clipsieve.methods import coverage
from clipsieve.methods.blockwise import join_blocks
from clipsieve.progress import progress
from clipsieve.selection.ranking import Candidates, Picks

TARGET_SAMPLE = 2048
PAIRS_PER_REGION = 384
MOST_REGIONS = 16  # more would leave each with a single class, and nothing to tell apart
CANDIDATES_PER_PICK = 8
# A pick takes time in the square of its cell, so a region is cut into random cells, smaller if picks are many.
CELL, SMALL_CELL, MANY_PICKS = 1024, 256, 8192


def target_reach(pool: Features, target: Features) -> tuple[np.ndarray, np.ndarray]:
    """For each row of the pool, its nearest pair in the target's sample, and its closeness: above 0 is in reach."""
    sweep, sample = pool.as_stored(), sample_embeddings(target, TARGET_SAMPLE, best_device())
    as_stored = coverage.reach(sample, unit_embeddings(pool, blocks(sweep), best_device()), len(pool))
    nearest, closeness = (join_blocks([values], len(pool), sweep) for values in as_stored)
    return nearest, closeness


def cover(candidates: Candidates) -> Picks:
    """Each pair's score is its closeness to the target. Those out of reach come last."""
    assert candidates.target is not None
    pool, budget = candidates.pool.only(candidates.rows), candidates.count
    nearest, closeness = target_reach(pool, candidates.target)
    reached, far = np.split(np.argsort(-closeness, kind="stable"), [np.count_nonzero(closeness > 0)])
    if len(reached):
        target = sample_embeddings(candidates.target, TARGET_SAMPLE, best_device())
        reached = _learn_regions(pool, target, reached, nearest[reached], min(budget, len(reached)))
    picks = Picks.among(candidates, np.concatenate([reached, far[: budget - len(reached)]]), closeness)
    return replace(picks, out_of_reach=candidates.rows[far])


def _learn_regions(
    pool: Features, target: coverage.Pairs, reached: np.ndarray, nearest: np.ndarray, budget: int
) -> np.ndarray:
    """`reached` are pool rows, closest first, and `nearest` their target pairs."""
    region_of = coverage.regions(target[0], min(MOST_REGIONS, round(len(reached) / PAIRS_PER_REGION)))
    shares, regions = np.bincount(region_of), region_of[nearest]
    counts = coverage.quotas(shares, np.bincount(regions, minlength=len(shares)), budget)
    place = np.argsort(pool.shuffled(pool.seed))
    cell_size, picks = CELL if budget < MANY_PICKS else SMALL_CELL, []
    with progress("select", budget, "pairs") as advance:
        for region in np.flatnonzero(counts):
            count = int(counts[region])
            # With a tiny budget, a cell's worth of candidates still shows what there is to learn.
            closest = reached[regions == region][: max(CANDIDATES_PER_PICK * count, cell_size)]
            cells = np.array_split(closest[np.argsort(place[closest])], -(-len(closest) // cell_size))
            picks.append(_learn_cells(pool, cells, target[1][region_of == region], count))
            advance(count)
    return np.concatenate(picks)[coverage.in_turns(shares, counts)]


def _learn_cells(pool: Features, cells: list[np.ndarray], target_texts: Tensor, count: int) -> np.ndarray:
    sizes = np.array([len(cell) for cell in cells])
    counts, picks = coverage.quotas(sizes, sizes, count), []
    for cell, pairs, share in zip(cells, unit_embeddings(pool, cells, target_texts.device), counts, strict=True):
        picks.append(cell[coverage.pick(pairs, target_texts, int(share))])
    return np.concatenate(picks)[coverage.in_turns(sizes, counts)]
