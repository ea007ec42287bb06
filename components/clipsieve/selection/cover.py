"""The selectors that weigh pairs against each other, on a pool of any size: coverage, k-center and herding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from clipsieve.features.stored import Features, blocks, unit_embeddings
from clipsieve.hardware import best_device
from clipsieve.methods import coverage
from clipsieve.methods.blockwise import join_blocks
from clipsieve.methods.coresets import herding, k_center
from clipsieve.progress import progress
from clipsieve.selection.ranking import Candidates, Picks
from clipsieve.selection.stand_ins import around_small_target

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
    pool, earlier = candidates.pool.only(candidates.rows), candidates.are_earlier()
    target, uids = _examples(candidates.target, pool)
    nearest, closeness = _reach(pool, target)
    closest_first = np.argsort(-closeness, kind="stable")
    reached, far = np.split(closest_first, [np.count_nonzero(closeness > 0)])
    wanted, learned = candidates.count - len(candidates.earlier), reached[:0]
    if wanted and len(reached):
        learned = _learn_regions(pool, target, reached, nearest[reached], earlier, wanted, candidates.spare)
    order = np.concatenate([np.flatnonzero(earlier), learned])
    order = np.concatenate([order, closest_first[~np.isin(closest_first, order)]])[: candidates.count]
    picks, nearest_uids = Picks.among(candidates, order, closeness), uids.dictionary_encode().take(nearest)
    return replace(picks, out_of_reach=candidates.rows[far], nearest=nearest_uids)


def closeness_to(target: Features, pool: Features) -> np.ndarray:
    """For each pool pair: about 1 for a target pair's neighbour, 0 at the edge of reach, and less beyond it."""
    return _reach(pool, _examples(target, pool)[0])[1]


def _examples(target: Features, pool: Features) -> tuple[coverage.Pairs, pa.Array]:
    """A sample of the target, with pool pairs around it if it is small, and their uids."""
    rows = target.shuffled(target.seed)[:TARGET_SAMPLE]
    (images, texts), uids = next(unit_embeddings(target, [rows], best_device())), target.uids.take(rows).to_pylist()
    if len(around := around_small_target(pool, images)):
        more_images, more_texts = next(unit_embeddings(pool, [around], best_device()))
        images, texts = torch.cat([images, more_images]), torch.cat([texts, more_texts])
        uids += pool.uids.take(around).to_pylist()
    return (images, texts), pa.array(uids, pa.large_string())


def _reach(pool: Features, target: coverage.Pairs) -> list[np.ndarray]:
    sweep = pool.as_stored()
    pairs = unit_embeddings(pool, blocks(sweep), best_device())
    as_stored = coverage.reach(target, pairs, len(pool), pool.unscreened_mean())
    return [join_blocks([values], len(pool), sweep) for values in as_stored]


def _learn_regions(
    pool: Features,
    target: coverage.Pairs,
    reached: np.ndarray,
    nearest: np.ndarray,
    earlier: np.ndarray,
    wanted: int,
    spare: int,
) -> np.ndarray:
    """Up to `wanted` new picks. `reached` are pool rows, closest first, and `nearest` their target pairs.

    The `spare` ones among them have no say in which pairs are candidates, so they change no other pick.
    """
    region_of = coverage.regions(target[0], min(MOST_REGIONS, round(len(reached) / PAIRS_PER_REGION)))
    shares = np.bincount(region_of)
    members = [reached[region_of[nearest] == region] for region in range(len(shares))]
    taken, free = _taken_and_free(members, earlier)
    planned = taken + coverage.quotas(shares, free, wanted - spare, taken)
    cell_size = CELL if planned.sum() < MANY_PICKS else SMALL_CELL
    # With a tiny budget, a cell's worth of candidates still shows what there is to learn.
    limits = np.maximum(CANDIDATES_PER_PICK * planned, cell_size)
    offered = [rows[earlier[rows] | (np.arange(len(rows)) < most)] for rows, most in zip(members, limits, strict=True)]
    counts = coverage.quotas(shares, _taken_and_free(offered, earlier)[1], wanted, taken)
    place, picks = np.argsort(pool.shuffled(pool.seed)), [reached[:0]]
    with progress("select", int(counts.sum()), "pairs") as advance:
        for region in np.flatnonzero(counts):
            closest, count = offered[region], int(counts[region])
            cells = np.array_split(closest[np.argsort(place[closest])], -(-len(closest) // cell_size))
            pick = partial(coverage.pick, target_texts=target[1][region_of == region])
            picks.append(_pick_by_part(pool, cells, earlier, count, pick))
            advance(count)
    return np.concatenate(picks)[coverage.in_turns(shares, counts, taken)]


def _by_coreset(coreset: Callable[..., Tensor], candidates: Candidates) -> Picks:
    """Scores fall from 1 in the order picked."""

    def pick(pairs: coverage.Pairs, count: int, taken: list[int]) -> np.ndarray:
        return coreset(torch.cat(pairs, 1), count, taken).numpy()

    pool, earlier = candidates.pool.only(candidates.rows), candidates.are_earlier()
    parts, scores = pool.batch_rows(PAIRS_PER_PART, pool.seed), np.zeros(len(pool))
    new = _pick_by_part(pool, parts, earlier, candidates.count - len(candidates.earlier), pick)
    rows = np.concatenate([np.flatnonzero(earlier), new])
    scores[rows] = (1 - np.arange(len(rows)) / (candidates.count - candidates.spare)).clip(min=0)
    return Picks.among(candidates, rows, scores)


by_k_center = partial(_by_coreset, k_center)
by_herding = partial(_by_coreset, herding)


def _pick_by_part(
    pool: Features, parts: list[np.ndarray], earlier: np.ndarray, budget: int, pick: Callable[..., np.ndarray]
) -> np.ndarray:
    """Each part adds its share of the budget to its `earlier` pairs, by `pick`, and the parts take turns."""
    taken, free = _taken_and_free(parts, earlier)
    counts, picks = coverage.quotas(taken + free, free, budget, taken), []
    for part, pairs, count in zip(parts, unit_embeddings(pool, parts, best_device()), counts, strict=True):
        first = np.flatnonzero(earlier[part]).tolist()
        picks.append(part[pick(pairs, count=len(first) + int(count), taken=first)[len(first) :]] if count else part[:0])
    return np.concatenate(picks)[coverage.in_turns(taken + free, counts, taken)]


def _taken_and_free(groups: list[np.ndarray], earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many rows of each group are flagged as `earlier`, and how many are not."""
    taken = np.array([np.count_nonzero(earlier[rows]) for rows in groups])
    return taken, np.array([len(rows) for rows in groups]) - taken
