"""Coverage: the target's pairs take turns, each taking the best-scored pool pair among its nearest."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

NEIGHBOURS_PER_PICK = 8


def nearest_pool_rows(target: Tensor, pool: Iterable[Tensor], count: int) -> np.ndarray:
    """For each target vector, the rows of its `count` nearest pool vectors, nearest first. `pool` comes in blocks."""
    best, best_rows, seen = target.new_empty(len(target), 0), torch.empty(len(target), 0, dtype=torch.long), 0
    for block in pool:
        rows = torch.arange(seen, seen + len(block)).expand(len(target), -1)
        seen += len(block)
        best, kept = torch.cat([best, target @ block.T], 1).topk(min(count, seen))
        best_rows = torch.cat([best_rows, rows], 1).gather(1, kept)
    return best_rows.numpy()


def take_turns(neighbours: np.ndarray, scores: np.ndarray, budget: int) -> np.ndarray:
    """Pool rows in the order taken. If the neighbourhoods run out, the best of the rest fill the budget."""
    by_score = np.take_along_axis(neighbours, np.argsort(-scores[neighbours], axis=1, kind="stable"), 1)
    queues = [iter(rows) for rows in by_score]
    taken: dict[int, None] = {}
    while len(taken) < budget:
        queues = queues or [iter(np.argsort(-scores, kind="stable"))]
        for queue in list(queues):
            row = next((row for row in queue if row not in taken), None)
            if row is None:
                queues.remove(queue)
            else:
                taken[row] = None
    return np.array(list(taken)[:budget])
