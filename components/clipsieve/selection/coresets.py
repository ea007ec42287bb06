"""k-center and herding on a pool of any size."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import unit_embeddings
from clipsieve.hardware import best_device
from clipsieve.methods.coresets import herding, k_center
from clipsieve.methods.coverage import in_turns, quotas
from clipsieve.selection.ranking import Candidates, Picks

PAIRS_PER_PART = 8192  # both take time in the square of this, so a larger pool is cut into random parts


def _by_coreset(coreset: Callable[[Tensor, int], Tensor], candidates: Candidates) -> Picks:
    """Scores fall from 1 in the order picked."""
    pool, count = candidates.pool.only(candidates.rows), candidates.count
    parts = pool.batch_rows(PAIRS_PER_PART, pool.seed)
    sizes = np.array([len(part) for part in parts])
    counts, picks = quotas(sizes, sizes, count), []
    for part, pairs, share in zip(parts, unit_embeddings(pool, parts, best_device()), counts, strict=True):
        picks.append(part[coreset(torch.cat(pairs, 1), int(share)).numpy()])
    rows, scores = np.concatenate(picks)[in_turns(sizes, counts)], np.zeros(len(pool))
    scores[rows] = 1 - np.arange(count) / count
    return Picks.among(candidates, rows, scores)


by_k_center = partial(_by_coreset, k_center)
by_herding = partial(_by_coreset, herding)
