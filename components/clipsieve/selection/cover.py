"""The selectors that weigh pairs against each other, on a pool of any size: coverage, k-center and herding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from clipsieve.features.stored import Features, blocks, sweep, unit_embeddings
from clipsieve.hardware import best_device
from clipsieve.methods import coverage
from clipsieve.methods.blockwise import join_blocks, row_type
from clipsieve.methods.coresets import herding, k_center
from clipsieve.progress import progress
from clipsieve.selection.ranking import Candidates, Picks
from clipsieve.selection.stand_ins import around_small_target
from clipsieve.store.crew import ALONE, Arrays, Crew, pieces_for

TARGET_SAMPLE = 2048
PAIRS_PER_REGION = 384
MOST_REGIONS = 16  # more would leave each with a single class, and nothing to tell apart
CANDIDATES_PER_PICK = 8
# A pick takes time in the square of its cell, so a region is cut into random cells. They shrink as the picks grow in
# number, just so fast that all together never take longer than MANY_PICKS would in the smallest cells.
CELL, SMALL_CELL, MANY_PICKS = 1024, 256, 8192
PAIRS_PER_PART = 8192  # likewise for k-center and herding


class _Task(NamedTuple):
    """Each part adds its share of the budget to its earlier pairs, by `pick`, and the parts take turns."""

    parts: list[np.ndarray]
    budget: int
    pick: Callable[..., np.ndarray]


def cover(candidates: Candidates) -> Picks:
    """Each pair's score is its closeness to the target. Those out of reach come last."""
    assert candidates.target is not None
    pool, earlier = candidates.pool.only(candidates.rows), candidates.are_earlier()
    target, uids = _examples(candidates.target, pool, candidates.crew)
    nearest, closeness = _reach(pool, target, candidates.crew)
    closest_first = np.argsort(-closeness, kind="stable").astype(row_type(len(pool)))
    reached, far = np.split(closest_first, [np.count_nonzero(closeness > 0)])
    wanted, learned = candidates.count - len(candidates.earlier), reached[:0]
    if wanted and len(reached):
        learned = _learn_regions(
            pool, target, reached, nearest[reached], earlier, wanted, candidates.spare, candidates.crew
        )
    order, closest = np.concatenate([np.flatnonzero(earlier), learned]), closest_first[: candidates.count]
    order = np.concatenate([order, closest[~np.isin(closest, order, kind="table")]])[: candidates.count]
    picks, nearest_uids = Picks.among(candidates, order, closeness), uids.dictionary_encode().take(nearest)
    return replace(picks, out_of_reach=candidates.rows[far], nearest=nearest_uids)


def closeness_to(target: Features, pool: Features) -> np.ndarray:
    """For each pool pair: about 1 for a target pair's neighbour, 0 at the edge of reach, and less beyond it."""
    return _reach(pool, _examples(target, pool, ALONE)[0], ALONE)[1]


def _examples(target: Features, pool: Features, crew: Crew) -> tuple[coverage.Pairs, pa.Array]:
    """A sample of the target, with pool pairs around it if it is small, and their uids."""
    rows = target.shuffled(target.seed, TARGET_SAMPLE)
    (images, texts), uids = next(unit_embeddings(target, [rows], best_device())), target.uids_of(rows)
    if len(around := around_small_target(pool, images, crew.on("around"))):
        more_images, more_texts = next(unit_embeddings(pool, [around], best_device()))
        images, texts = torch.cat([images, more_images]), torch.cat([texts, more_texts])
        uids = pa.concat_arrays([uids, pool.uids_of(around)])
    return (images, texts), uids


def _reach(pool: Features, target: coverage.Pairs, crew: Crew) -> list[np.ndarray]:
    def survey(rows: np.ndarray) -> Arrays:
        return coverage.survey(target, unit_embeddings(pool, blocks(rows), best_device()), len(rows))

    rows = pool.as_stored().astype(row_type(len(pool)))
    as_stored = coverage.reach(target, sweep(rows, survey, crew.on("reach")), len(pool), pool.unscreened_mean())
    return [join_blocks([values], len(pool), rows) for values in as_stored]


def _learn_regions(
    pool: Features,
    target: coverage.Pairs,
    reached: np.ndarray,
    nearest: np.ndarray,
    earlier: np.ndarray,
    wanted: int,
    spare: int,
    crew: Crew,
) -> np.ndarray:
    """Up to `wanted` new picks. `reached` are pool rows, closest first, and `nearest` their target pairs.

    The `spare` ones among them have no say in which pairs are candidates, so they change no other pick.
    """
    region_of = coverage.regions(target[0], min(MOST_REGIONS, round(len(reached) / PAIRS_PER_REGION)))
    shares = np.bincount(region_of)
    regions = region_of.astype(np.int8)[nearest]
    members = [reached[regions == region] for region in range(len(shares))]
    taken, free = _taken_and_free(members, earlier)
    planned = taken + coverage.quotas(shares, free, wanted - spare, taken)
    cell_size = largest_cell(planned, taken + free)
    # With a tiny budget, a cell's worth of candidates still shows what there is to learn.
    limits = np.maximum(CANDIDATES_PER_PICK * planned, cell_size)
    offered = [rows[earlier[rows] | (np.arange(len(rows)) < most)] for rows, most in zip(members, limits, strict=True)]
    counts = coverage.quotas(shares, _taken_and_free(offered, earlier)[1], wanted, taken)
    tasks, picks = [], [reached[:0]]
    for region in np.flatnonzero(counts):
        closest = np.sort(offered[region])
        cells = np.array_split(closest[pool.only(closest).shuffled(pool.seed)], -(-len(closest) // cell_size))
        pick = partial(coverage.pick, target_texts=target[1][region_of == region])
        tasks.append(_Task(cells, int(counts[region]), pick))
    with progress("select", int(counts.sum()), "pairs") as advance:
        for rows in _pick_by_part(pool, tasks, earlier, crew.on("regions")):
            picks.append(rows)
            advance(len(rows))
    return np.concatenate(picks)[coverage.in_turns(shares, counts, taken)]


def largest_cell(picks: np.ndarray, members: np.ndarray) -> int:
    """For regions with this many picks and pairs."""
    sizes = np.arange(SMALL_CELL, CELL + 1)
    work = np.minimum(sizes[:, None], members) ** 2 @ picks
    return int(sizes[work <= MANY_PICKS * SMALL_CELL**2].max(initial=min(SMALL_CELL, CELL)))


def _by_coreset(coreset: Callable[..., Tensor], candidates: Candidates) -> Picks:
    """Scores fall from 1 in the order picked."""

    def pick(pairs: coverage.Pairs, count: int, taken: list[int]) -> np.ndarray:
        return coreset(torch.cat(pairs, 1), count, taken).numpy()

    pool, earlier = candidates.pool.only(candidates.rows), candidates.are_earlier()
    parts, scores = pool.batch_rows(PAIRS_PER_PART, pool.seed), np.zeros(len(pool))
    task = _Task(parts, candidates.count - len(candidates.earlier), pick)
    (new,) = _pick_by_part(pool, [task], earlier, candidates.crew)
    rows = np.concatenate([np.flatnonzero(earlier), new])
    scores[rows] = (1 - np.arange(len(rows)) / (candidates.count - candidates.spare)).clip(min=0)
    return Picks.among(candidates, rows, scores)


by_k_center = partial(_by_coreset, k_center)
by_herding = partial(_by_coreset, herding)


def _pick_by_part(pool: Features, tasks: Sequence[_Task], earlier: np.ndarray, crew: Crew) -> Iterator[np.ndarray]:
    """The new picks of each task. All are one pass, since a task is often a single piece, which pods cannot share."""

    def pick_among(number: np.ndarray, counts: np.ndarray, *parts: np.ndarray) -> Arrays:
        pick, picks = tasks[int(number)].pick, [parts[0][:0]]
        for part, pairs, count in zip(parts, unit_embeddings(pool, parts, best_device()), counts, strict=True):
            if count:
                first = np.flatnonzero(earlier[part]).tolist()
                picks.append(part[pick(pairs, count=len(first) + int(count), taken=first)[len(first) :]])
        return [np.concatenate(picks)]

    pieces, turns = [], []
    for number, (parts, budget, _) in enumerate(tasks):
        taken, free = _taken_and_free(parts, earlier)
        counts = coverage.quotas(taken + free, free, budget, taken)
        runs = np.array_split(np.arange(len(parts)), min(len(parts), pieces_for(sum(map(len, parts)))))
        pieces.append([(np.array(number), counts[run], *(parts[place] for place in run)) for run in runs])
        turns.append(coverage.in_turns(taken + free, counts, taken))
    picked = crew.map(pick_among, list(chain.from_iterable(pieces)))
    for its_pieces, its_turns in zip(pieces, turns, strict=True):
        yield np.concatenate([rows for (rows,) in islice(picked, len(its_pieces))])[its_turns]


def _taken_and_free(groups: list[np.ndarray], earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many rows of each group are flagged as `earlier`, and how many are not."""
    taken = np.array([np.count_nonzero(earlier[rows]) for rows in groups])
    return taken, np.array([len(rows) for rows in groups]) - taken
