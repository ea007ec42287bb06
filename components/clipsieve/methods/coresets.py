"""Classic coresets, which know no target. Each gives `count` rows in the order picked, beginning with those `taken`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def k_center(vectors: Tensor, count: int, taken: Sequence[int] = ()) -> Tensor:
    """Start at the vector nearest the mean, then keep taking the one farthest from all that are taken."""
    products, squares = _products(vectors, count), vectors.square().sum(1)
    gaps = torch.full_like(squares, torch.inf)
    first = taken or [int((squares - 2 * vectors @ vectors.mean(0)).argmin())]
    rows = [first[0]]
    while len(rows) < min(count, len(vectors)):
        gaps = torch.minimum(gaps, squares + squares[rows[-1]] - 2 * products(rows[-1]))
        gaps[rows[-1]] = -torch.inf
        rows.append(first[len(rows)] if len(rows) < len(first) else int(gaps.argmax()))
    return torch.tensor(rows[:count], dtype=torch.long)


def herding(vectors: Tensor, count: int, taken: Sequence[int] = ()) -> Tensor:
    """Keep taking the vector that brings the mean of those taken nearest to the mean of all."""
    centred = vectors - vectors.mean(0)
    products, costs = _products(centred, count), centred.square().sum(1)  # |sum so far + v|², less a constant
    rows: list[int] = []
    while len(rows) < min(count, len(vectors)):
        rows.append(taken[len(rows)] if len(rows) < len(taken) else int(costs.argmin()))
        costs += 2 * products(rows[-1])
        costs[rows[-1]] = torch.inf
    return torch.tensor(rows, dtype=torch.long)


def _products(vectors: Tensor, count: int) -> Callable[[int], Tensor]:
    """One row's products with all rows. For many picks, one matrix product is much faster than a pass for each."""
    if len(vectors) <= min(8192, 32 * count):
        return (vectors @ vectors.T).__getitem__
    return lambda row: vectors @ vectors[row]
