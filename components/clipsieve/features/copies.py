"""Runs the copy detector of methods/copies.py over stored features: duplicates in a pool, and copies of test images.

Both go in three steps. The hashes name one suspect for each row. A sample of the pool clears most look-alikes cheaply.
The few suspects that remain are judged against their true neighbours, which a sample misses in a rare domain.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import ROWS_PER_GATHER, Features, blocks, by_row, unit_embeddings
from clipsieve.methods import copies
from clipsieve.methods.copies import NO_MATCH, WORDS, Limits, SignHash

THUMBNAILS = Limits(crowd=16, share=0.25, rounding=0.05, tiny=0.75, never=3.5)  # in grey levels
EMBEDDINGS = Limits(crowd=16, share=0.25, rounding=0.005, tiny=0.04, never=0.25)
QUARTER_TURNS = (0, 1, 2, 3)  # of a test image and of its mirror image

SAMPLE = 2048
SAME_CAPTION = 0.95  # the cosine above which two captions say the same
BLANK = 4.0  # a thumbnail whose grey levels vary less than this identifies nothing
SAME_BLANK_IMAGE = 0.995  # the cosine that must then be reached as well


@dataclass(frozen=True)
class Images:
    embeddings: Tensor
    thumbnails: np.ndarray | None

    def __len__(self) -> int:
        return len(self.embeddings if self.thumbnails is None else self.thumbnails)

    def __getitem__(self, rows: np.ndarray) -> "Images":
        """The orientations of a thumbnail share its embedding."""
        thumbnails = None if self.thumbnails is None else self.thumbnails[rows]
        return Images(self.embeddings[rows % len(self.embeddings)], thumbnails)

    def signatures(self) -> Tensor:
        return self.embeddings.float() if self.thumbnails is None else copies.thumbnail_signatures(self.thumbnails)


def images_and_texts(
    features: Features, rows: Sequence[np.ndarray], thumbnails: bool
) -> Iterator[tuple[Images, Tensor]]:
    for block, (image, text) in zip(rows, unit_embeddings(features, rows), strict=True):
        yield Images(image, features.thumbnails(block) if thumbnails else None), text


def find_duplicates(features: Features) -> np.ndarray:
    """For each row, the first row with the same image and the same caption; itself, if there is none before it."""
    pool, originals = _Detector(features, features.has_images), np.arange(len(features))
    image_hashes, caption_hashes = pool.hashes[:, :WORDS], pool.hashes[:, WORDS]
    earlier = copies.nearest_earlier(pool.hashes)

    rows = np.flatnonzero(earlier != NO_MATCH)
    distances = pool.pair_distances(rows, earlier[rows])
    identical = distances <= pool.limits.rounding
    originals[rows[identical]] = earlier[rows[identical]]

    rows = rows[~identical & np.isfinite(distances)]
    near = copies.neighbours(image_hashes[rows], image_hashes)
    to_near = pool.neighbour_distances(rows, near, pool.signatures)
    radius = copies.clump_radius(torch.from_numpy(to_near), pool.limits).numpy()
    # Among look-alikes the likest hash need not be the nearest image, so a neighbour in the clump comes first.
    same_caption = caption_hashes[near] == caption_hashes[rows, None]
    twins = (to_near <= radius[:, None]) & (near < rows[:, None]) & same_caption
    first_twins = near[np.arange(len(rows)), twins.argmax(1)]
    partners = np.where(twins.any(1), first_twins, earlier[rows])
    in_clump = pool.pair_distances(rows, partners) <= radius
    originals[rows[in_clump]] = partners[in_clump]

    while (originals[originals] != originals).any():  # a copy of a copy
        originals = originals[originals]
    return originals


def find_copies(features: Features, tests: Images) -> np.ndarray:
    """For each row, the row of `tests` that its image copies, or NO_MATCH. Captions play no part."""
    variants = Images(tests.embeddings, None)
    if features.has_images and tests.thumbnails is not None:
        variants = Images(tests.embeddings, copies.orientations(tests.thumbnails, QUARTER_TURNS))
    pool = _Detector(features, variants.thumbnails is not None)
    hashes = pool.hashes[:, :WORDS]
    test_hashes = np.vstack([pool.hash(variants[block].signatures()) for block in blocks(np.arange(len(variants)))])
    matches = copies.nearest_among(hashes, test_hashes)

    distances = np.full(len(features), np.inf, np.float32)
    suspects = blocks(np.flatnonzero(matches != NO_MATCH))
    for block, (images, _) in zip(suspects, pool.read(suspects), strict=True):
        distances[block] = pool.image_distances(images, variants[matches[block]])
    copied = np.isfinite(distances)

    # A domain may be rare in the pool and common among the test images, so both give neighbours.
    rows = np.flatnonzero(copied & (distances > pool.limits.tiny))
    in_pool, in_tests = copies.neighbours(hashes[rows], hashes), copies.neighbours(hashes[rows], test_hashes)
    to_pool = pool.neighbour_distances(rows, in_pool, pool.signatures)
    to_tests = pool.neighbour_distances(rows, in_tests, lambda wanted: variants[wanted].signatures())
    to_near = torch.from_numpy(np.sort(np.hstack([to_pool, to_tests]))[:, : copies.NEIGHBOURS])
    to_match = torch.from_numpy(distances[rows])
    in_clump = to_match <= copies.clump_radius(to_near, pool.limits)
    copied[rows] = (in_clump | copies.stand_out(to_match, to_near, pool.limits)).numpy()
    return np.where(copied, matches % len(tests), NO_MATCH)


class _Detector:
    """Hashes and compares the images of one pool, by their thumbnails or else by their embeddings."""

    def __init__(self, features: Features, by_thumbnail: bool) -> None:
        self._features, self._by_thumbnail = features, by_thumbnail
        self.limits = THUMBNAILS if by_thumbnail else EMBEDDINGS
        images, texts = next(self.read([features.shuffled(features.seed)[:SAMPLE]]))
        self._sample = images.signatures()
        self.hash, hash_caption = SignHash(self._sample), SignHash(texts, words=1)
        sweep = blocks(features.as_stored())
        words = (np.hstack([self.hash(images.signatures()), hash_caption(texts)]) for images, texts in self.read(sweep))
        self.hashes = by_row(sweep, words)  # for each row, the WORDS of its image and one of its caption

    def read(self, rows: Sequence[np.ndarray]) -> Iterator[tuple[Images, Tensor]]:
        return images_and_texts(self._features, rows, self._by_thumbnail)

    def signatures(self, rows: np.ndarray) -> Tensor:
        if self._by_thumbnail:
            return copies.thumbnail_signatures(self._features.thumbnails(rows))
        return next(unit_embeddings(self._features, [rows]))[0]

    def image_distances(self, first: Images, second: Images) -> np.ndarray:
        """Row by row, and ∞ where the two are no copies whatever their true neighbours are."""
        signatures = first.signatures()
        distances = (signatures - second.signatures()).norm(dim=1)
        possible = distances <= self.limits.never
        unsure = possible & (distances > self.limits.tiny)
        to_sample = torch.cdist(signatures[unsure], self._sample)
        possible[unsure] = copies.stand_out(distances[unsure], to_sample, self.limits)
        if first.thumbnails is not None:
            cosines = torch.linalg.vecdot(first.embeddings, second.embeddings.float())
            possible &= torch.from_numpy(first.thumbnails.std((1, 2)) >= BLANK) | (cosines >= SAME_BLANK_IMAGE)
        return torch.where(possible, distances, torch.inf).numpy()

    def pair_distances(self, rows: np.ndarray, partners: np.ndarray) -> np.ndarray:
        """`image_distances` between rows of the pool, and ∞ also where their captions differ."""
        distances = np.full(len(rows), np.inf, np.float32)
        sides = zip(blocks(np.arange(len(rows))), self.read(blocks(rows)), self.read(blocks(partners)), strict=True)
        for places, (images, texts), (other_images, other_texts) in sides:
            same = np.flatnonzero(torch.linalg.vecdot(texts, other_texts) >= SAME_CAPTION)
            distances[places[same]] = self.image_distances(images[same], other_images[same])
        return distances

    def neighbour_distances(
        self, rows: np.ndarray, near: np.ndarray, signatures_of: Callable[[np.ndarray], Tensor]
    ) -> np.ndarray:
        """From each of `rows` to its row of `near`, whose images `signatures_of` reads; ∞ for NO_MATCH."""
        distances, step = np.empty(near.shape, np.float32), ROWS_PER_GATHER // copies.NEIGHBOURS
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            wanted, places = np.unique(near[part], return_inverse=True)
            others = signatures_of(wanted)[torch.from_numpy(places)]
            distances[part] = (others - self.signatures(rows[part])[:, None]).norm(dim=2).numpy()
        return np.where(near == NO_MATCH, np.inf, distances)
