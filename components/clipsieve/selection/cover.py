"""The coverage selector on a pool of any size: one pass over it, then one over the pairs near the target."""

import numpy as np
from torch import Tensor

from clipsieve.features.batches import blocks, by_row, sample_embeddings, unit_embeddings
from clipsieve.features.stored import Features
from clipsieve.hardware import best_device
from clipsieve.methods import coverage
from clipsieve.progress import progress

TARGET_SAMPLE = 2048
PAIRS_PER_REGION = 384
MOST_REGIONS = 16  # more would leave each with a single class, and nothing to tell apart
CANDIDATES_PER_PICK = 8
# A pick takes time in the square of its cell, so a region is cut into random cells, smaller if picks are many.
CELL, SMALL_CELL, MANY_PICKS = 1024, 256, 8192


def cover(pool: Features, budget: int) -> tuple[np.ndarray, np.ndarray]:
    """`budget` rows in the order taken, and every row's closeness to the target. Those out of reach come last."""
    device = best_device()
    target = sample_embeddings(pool.job.clean_features("target"), TARGET_SAMPLE, device)
    sweep = pool.as_stored()
    found = coverage.reach(target, unit_embeddings(pool, blocks(sweep), device), len(pool))
    nearest, closeness = (by_row([sweep], [it]) for it in found)
    closest = np.argsort(-closeness, kind="stable")
    reached = closest[: np.count_nonzero(closeness > 0)]
    rows = (
        _learn_regions(pool, target, reached, nearest[reached], min(budget, len(reached))) if len(reached) else reached
    )
    return np.concatenate([rows, closest[len(reached) : budget]]), closeness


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
            candidates = reached[regions == region][: max(CANDIDATES_PER_PICK * count, cell_size)]
            cells = np.array_split(candidates[np.argsort(place[candidates])], -(-len(candidates) // cell_size))
            picks.append(_learn_cells(pool, cells, target[1][region_of == region], count))
            advance(count)
    return np.concatenate(picks)[coverage.in_turns(shares, counts)]


def _learn_cells(pool: Features, cells: list[np.ndarray], target_texts: Tensor, count: int) -> np.ndarray:
    sizes = np.array([len(cell) for cell in cells])
    counts, picks = coverage.quotas(sizes, sizes, count), []
    for cell, pairs, share in zip(cells, unit_embeddings(pool, cells, target_texts.device), counts, strict=True):
        picks.append(cell[coverage.pick(pairs, target_texts, int(share))])
    return np.concatenate(picks)[coverage.in_turns(sizes, counts)]
