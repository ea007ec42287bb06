"""The selectors that weigh pairs against each other, on a pool of any size: coverage, k-center and herding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import Features, blocks, sample_embeddings, unit_embeddings
from clipsieve.hardware import best_device
from clipsieve.methods import coverage
from clipsieve.methods.blockwise import join_blocks
from clipsieve.methods.coresets import herding, k_center
from clipsieve.progress import progress
from clipsieve.selection.ranking import Candidates, Picks

TARGET_SAMPLE = 2048
PAIRS_PER_REGION = 384
MOST_REGIONS = 16  # more would leave each with a single class, and nothing to tell apart
CANDIDATES_PER_PICK = 8
# A pick takes time in the square of its cell, so a region is cut into random cells, smaller if picks are many.
CELL, SMALL_CELL, MANY_PICKS = 1024, 256, 8192
PAIRS_PER_PART = 8192  # likewise for k-center and herding


def cover(candidates: Candidates) -> Picks:
    """Each pair's score is its closeness to the target. Those out of reach come last."""
    assert candidates.target is not None
    pool, budget = candidates.pool.only(candidates.rows), candidates.count
    target = sample_embeddings(candidates.target, TARGET_SAMPLE, best_device())
    nearest, closeness = _reach(pool, target)
    reached, far = np.split(np.argsort(-closeness, kind="stable"), [np.count_nonzero(closeness > 0)])
    if len(reached):
        reached = _learn_regions(pool, target, reached, nearest[reached], min(budget, len(reached)))
    picks = Picks.among(candidates, np.concatenate([reached, far[: budget - len(reached)]]), closeness)
    return replace(picks, out_of_reach=candidates.rows[far])


def closeness_to(target: Features, pool: Features) -> np.ndarray:
    """For each pool pair: about 1 for a target pair's neighbour, 0 at the edge of reach, and less beyond it."""
    return _reach(pool, sample_embeddings(target, TARGET_SAMPLE, best_device()))[1]


def _reach(pool: Features, target: coverage.Pairs) -> list[np.ndarray]:
    sweep = pool.as_stored()
    as_stored = coverage.reach(target, unit_embeddings(pool, blocks(sweep), best_device()), len(pool))
    return [join_blocks([values], len(pool), sweep) for values in as_stored]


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
            pick = partial(coverage.pick, target_texts=target[1][region_of == region])
            picks.append(_pick_by_part(pool, cells, count, pick))
            advance(count)
    return np.concatenate(picks)[coverage.in_turns(shares, counts)]


def _by_coreset(coreset: Callable[[Tensor, int], Tensor], candidates: Candidates) -> Picks:
    """Scores fall from 1 in the order picked."""
    pool, budget = candidates.pool.only(candidates.rows), candidates.count
    parts, scores = pool.batch_rows(PAIRS_PER_PART, pool.seed), np.zeros(len(pool))
    rows = _pick_by_part(pool, parts, budget, lambda pairs, count: coreset(torch.cat(pairs, 1), count).numpy())
    scores[rows] = 1 - np.arange(budget) / budget
    return Picks.among(candidates, rows, scores)


by_k_center = partial(_by_coreset, k_center)
by_herding = partial(_by_coreset, herding)


def _pick_by_part(pool: Features, parts: list[np.ndarray], budget: int, pick: Callable[..., np.ndarray]) -> np.ndarray:
    """Each part gives its share of the budget, by `pick(pairs, count=share)`, and the parts take turns."""
    sizes = np.array([len(part) for part in parts])
    counts, picks = coverage.quotas(sizes, sizes, budget), []
    for part, pairs, count in zip(parts, unit_embeddings(pool, parts, best_device()), counts, strict=True):
        picks.append(part[pick(pairs, count=int(count))])
    return np.concatenate(picks)[coverage.in_turns(sizes, counts)]
