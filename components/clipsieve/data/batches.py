"""Stored features as contrastive batches, and as unit embeddings."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipsieve.data.features import Features, load_heads
from clipsieve.methods.gradients import ContrastiveBatch
from clipsieve.methods.heads import Heads, project

ROWS_PER_BLOCK = 2048


def contrastive_batches(features: Features, rows: Sequence[np.ndarray], heads: Heads) -> Iterator[ContrastiveBatch]:
    """One batch for each array of rows, on the heads' device."""
    device = heads.image.device
    return (ContrastiveBatch(image.to(device), text.to(device), heads) for image, text in features.stream(rows))


def unit_embeddings(
    features: Features, rows: Sequence[np.ndarray], device: torch.device | str = "cpu"
) -> Iterator[tuple[Tensor, Tensor]]:
    """Images and texts past the heads, for each array of rows."""
    heads = load_heads(features.job)
    # Stored embeddings and SigLIP's images meet an identity, which would cost as much as a real head.
    image_head, text_head = (
        None if head.equal(torch.eye(head.shape[1])) else head.to(device) for head in (heads.image, heads.text)
    )
    for image, text in features.stream(rows):
        yield _unit(image.to(device), image_head), _unit(text.to(device), text_head)


def sample_embeddings(features: Features, count: int, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """The unit embeddings of the first `count` pairs in the run's random order, or of all if there are fewer."""
    return next(unit_embeddings(features, [features.shuffled(features.job.settings.seed)[:count]], device))


def blocks(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[start : start + ROWS_PER_BLOCK] for start in range(0, len(rows), ROWS_PER_BLOCK)]


def _unit(features: Tensor, head: Tensor | None) -> Tensor:
    return F.normalize(features if head is None else project(features, head))
