"""Stored features as contrastive batches, and as unit embeddings."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import Features
from clipsieve.methods.gradients import ContrastiveBatch
from clipsieve.methods.heads import Heads

ROWS_PER_BLOCK = 2048


def contrastive_batches(features: Features, rows: Sequence[np.ndarray], heads: Heads) -> Iterator[ContrastiveBatch]:
    """One batch for each array of rows, on the heads' device."""
    device, heads = heads.image.device, heads.fixed()
    return (ContrastiveBatch(image.to(device), text.to(device), heads) for image, text in features.stream(rows))


def unit_embeddings(
    features: Features, rows: Sequence[np.ndarray], device: torch.device | str = "cpu"
) -> Iterator[tuple[Tensor, Tensor]]:
    """Images and texts past the heads, for each array of rows."""
    heads = features.heads.to(device).fixed()
    return (heads.embed(image.to(device), text.to(device)) for image, text in features.stream(rows))


def sample_embeddings(features: Features, count: int, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """The unit embeddings of the first `count` pairs in the run's random order, or of all if there are fewer."""
    return next(unit_embeddings(features, [features.shuffled(features.seed)[:count]], device))


def blocks(rows: np.ndarray) -> list[np.ndarray]:
    """Of nearly one size: a product over only a few rows would round them differently."""
    return np.array_split(rows, -(-len(rows) // ROWS_PER_BLOCK)) if len(rows) else []


def by_row(row_blocks: Sequence[np.ndarray], results: Iterable[np.ndarray]) -> np.ndarray:
    """The results for blocks that hold every row once, joined in the order of the rows."""
    joined = np.empty(0)
    for rows, result in zip(row_blocks, results, strict=True):
        if not len(joined):
            joined = np.empty((sum(map(len, row_blocks)), *result.shape[1:]), result.dtype)
        joined[rows] = result
    return joined
