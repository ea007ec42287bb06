"""Duplicates within a pool, and copies of test images in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from clipsieve.data.batches import blocks, by_row, unit_embeddings
from clipsieve.data.features import Features
from clipsieve.methods import copies
from clipsieve.methods.copies import NO_MATCH, SignHash

SAMPLE = 2048  # images that show how alike distinct ones are
SAME_CAPTION = 0.95  # the cosine above which two captions say the same
BLANK = 4.0  # a thumbnail whose grey levels vary less than this identifies nothing
SAME_BLANK_IMAGE = 0.995  # the cosine that must then be reached as well


@dataclass(frozen=True)
class Images:
    embeddings: Tensor
    thumbnails: np.ndarray | None

    def __getitem__(self, rows: np.ndarray) -> "Images":
        return Images(self.embeddings[rows], None if self.thumbnails is None else self.thumbnails[rows])

    def signatures(self) -> Tensor:
        return self.embeddings.float() if self.thumbnails is None else copies.thumbnail_signatures(self.thumbnails)


def images_and_texts(
    features: Features, rows: Sequence[np.ndarray], thumbnails: bool
) -> Iterator[tuple[Images, Tensor]]:
    for block, (image, text) in zip(rows, unit_embeddings(features, rows), strict=True):
        yield Images(image, features.thumbnails(block) if thumbnails else None), text


def find_duplicates(features: Features) -> np.ndarray:
    """For each row, the first row with the same image and the same caption; itself, if there is none before it."""
    sweep, thumbnails = blocks(features.as_stored()), features.has_images
    sample, sample_texts = _sample(features, thumbnails)
    image_hash, text_hash = SignHash(sample), SignHash(sample_texts, words=1)
    pairs = images_and_texts(features, sweep, thumbnails)
    hashes = by_row(sweep, (np.hstack([image_hash(x.signatures()), text_hash(y)]) for x, y in pairs))
    earlier = copies.nearest_earlier(hashes)

    suspects, originals = np.flatnonzero(earlier != NO_MATCH), np.arange(len(features))
    sides = (images_and_texts(features, blocks(it), thumbnails) for it in (suspects, earlier[suspects]))
    for block, (images, texts), (others, other_texts) in zip(blocks(suspects), *sides, strict=True):
        same = (torch.linalg.vecdot(texts, other_texts) >= SAME_CAPTION).numpy()
        found = block[same][_are_copies(images[same], others[same], sample)]
        originals[found] = earlier[found]
    while (originals[originals] != originals).any():  # a copy of a copy
        originals = originals[originals]
    return originals


def find_copies(features: Features, known: Images) -> np.ndarray:
    """For each row, the row of `known` that its image copies, or NO_MATCH. Captions play no part."""
    thumbnails = features.has_images and known.thumbnails is not None
    known = known if thumbnails else Images(known.embeddings, None)
    sample, _ = _sample(features, thumbnails)
    hashed, sweep = SignHash(sample), blocks(features.as_stored())
    matches = copies.nearest_among(
        by_row(sweep, (hashed(images.signatures()) for images, _ in images_and_texts(features, sweep, thumbnails))),
        np.vstack([hashed(known[block].signatures()) for block in blocks(np.arange(len(known.embeddings)))]),
    )
    suspects = blocks(np.flatnonzero(matches != NO_MATCH))
    for block, (images, _) in zip(suspects, images_and_texts(features, suspects, thumbnails), strict=True):
        matches[block[~_are_copies(images, known[matches[block]], sample)]] = NO_MATCH
    return matches


def _sample(features: Features, thumbnails: bool) -> tuple[Tensor, Tensor]:
    rows = features.shuffled(features.job.settings.seed)[:SAMPLE]
    images, texts = next(images_and_texts(features, [rows], thumbnails))
    return images.signatures(), texts


def _are_copies(first: Images, second: Images, sample: Tensor) -> np.ndarray:
    if first.thumbnails is None:
        return copies.are_copies(first.signatures(), second.signatures(), sample, copies.EMBEDDINGS).numpy()
    alike = copies.are_copies(first.signatures(), second.signatures(), sample, copies.THUMBNAILS).numpy()
    cosines = torch.linalg.vecdot(first.embeddings, second.embeddings.float()).numpy()
    return np.asarray(alike & ((first.thumbnails.std((1, 2)) >= BLANK) | (cosines >= SAME_BLANK_IMAGE)))
