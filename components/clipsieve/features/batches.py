"""Stored features as unit embeddings, a block of rows at a time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import Features
from clipsieve.methods.blockwise import join_blocks

ROWS_PER_BLOCK = 2048


def unit_embeddings(
    features: Features, rows: Sequence[np.ndarray], device: torch.device | str = "cpu"
) -> Iterator[tuple[Tensor, Tensor]]:
    """Images and texts past the heads, for each array of rows."""
    heads = features.heads.fixed(device)
    return (heads.embed(image.to(device), text.to(device)) for image, text in features.stream(rows))


def sample_embeddings(features: Features, count: int, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """The unit embeddings of the first `count` pairs in the run's random order, or of all if there are fewer."""
    return next(unit_embeddings(features, [features.shuffled(features.seed)[:count]], device))


def blocks(rows: np.ndarray) -> list[np.ndarray]:
    """Of nearly one size: a product over only a few rows would round them differently."""
    return np.array_split(rows, -(-len(rows) // ROWS_PER_BLOCK)) if len(rows) else []


def by_row(row_blocks: Sequence[np.ndarray], results: Iterable[np.ndarray]) -> np.ndarray:
    """The results for blocks that hold every row once, joined in the order of the rows."""
    rows = np.concatenate(row_blocks)
    return join_blocks(results, len(rows), rows)
