"""Stored features as contrastive batches."""

from collections.abc import Iterator, Sequence

import numpy as np

from clipsieve.data.features import Features
from clipsieve.methods.gradients import ContrastiveBatch
from clipsieve.methods.heads import Heads


def contrastive_batches(features: Features, rows: Sequence[np.ndarray], heads: Heads) -> Iterator[ContrastiveBatch]:
    """One batch for each array of rows, on the heads' device."""
    device = heads.image.device
    return (ContrastiveBatch(image.to(device), text.to(device), heads) for image, text in features.stream(rows))
