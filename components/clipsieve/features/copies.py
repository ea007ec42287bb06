"""Runs the copy detector of methods/copies.py over stored features: duplicates in a pool, and copies of test images.

Both go in three steps. The hashes name one suspect for each row. A sample of the pool clears most look-alikes cheaply.
The few suspects that remain are judged against their true neighbours, which a sample misses in a rare domain.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import ROWS_PER_GATHER, Features, blocks, for_each_row, unit_embeddings
from clipsieve.methods import copies
from clipsieve.methods.blockwise import row_type
from clipsieve.methods.copies import NO_MATCH, WORDS, Limits, SignHash
from clipsieve.store.crew import ALONE, Crew

THUMBNAILS = Limits(crowd=16, share=0.25, rounding=0.05, tiny=0.75, never=3.5)  # in grey levels
EMBEDDINGS = Limits(crowd=16, share=0.25, rounding=0.005, tiny=0.04, never=0.25)
QUARTER_TURNS = (0, 1, 2, 3)  # of a test image and of its mirror image

SAMPLE = 2048
SAME_CAPTION = 0.95  # the cosine above which two captions say the same
BLANK = 4.0  # a thumbnail whose grey levels vary less than this identifies nothing
SAME_BLANK_IMAGE = 0.995  # the cosine that must then be reached as well
# A suspect's neighbours take 0.7 kB, and each round sorts the pool anew, so rounds are bounded in size and number.
SUSPECTS_PER_ROUND, MOST_ROUNDS = 2**20, 24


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


def find_duplicates(features: Features, crew: Crew = ALONE) -> np.ndarray:
    """For each row, the first row with the same image and the same caption; itself, if there is none before it."""
    return crew.once(partial(_originals, _Detector(features, features.has_images, crew)))


def find_copies(features: Features, tests: Images, crew: Crew = ALONE) -> np.ndarray:
    """For each row, the row of `tests` that its image copies, or NO_MATCH. Captions play no part."""
    variants = Images(tests.embeddings, None)
    if features.has_images and tests.thumbnails is not None:
        variants = Images(tests.embeddings, copies.orientations(tests.thumbnails, QUARTER_TURNS))
    matches = crew.once(partial(_copied, _Detector(features, variants.thumbnails is not None, crew), variants))
    matches[matches != NO_MATCH] %= len(tests)
    return matches


def _originals(pool: "_Detector") -> np.ndarray:
    image_hashes, caption_hashes = pool.hashes[:, :WORDS], pool.hashes[:, WORDS]
    suspects, earlier = _matched(copies.nearest_earlier(pool.hashes))
    distances = pool.pair_distances(suspects, earlier)
    identical, originals = (
        distances <= pool.limits.rounding,
        np.arange(len(pool.hashes), dtype=row_type(len(pool.hashes))),
    )
    originals[suspects[identical]] = earlier[identical]

    for unsure in pool.in_rounds(np.flatnonzero(~identical & np.isfinite(distances))):
        rows = suspects[unsure]
        near = copies.neighbours(image_hashes[rows], image_hashes)
        to_near = pool.neighbour_distances(rows, near, pool.signatures)
        radius = copies.clump_radius(torch.from_numpy(to_near), pool.limits).numpy()
        # Among look-alikes the likest hash need not be the nearest image, so a neighbour in the clump comes first.
        same_caption = caption_hashes[near] == caption_hashes[rows, None]
        twins = (to_near <= radius[:, None]) & (near < rows[:, None]) & same_caption
        first_twins = near[np.arange(len(rows)), twins.argmax(1)]
        partners = np.where(twins.any(1), first_twins, earlier[unsure])
        in_clump = pool.pair_distances(rows, partners) <= radius
        originals[rows[in_clump]] = partners[in_clump]

    while (originals[originals] != originals).any():  # a copy of a copy
        originals = originals[originals]
    return originals


def _copied(pool: "_Detector", variants: Images) -> np.ndarray:
    """For each row, the row of `variants` that it copies, or NO_MATCH."""
    hashes = pool.hashes[:, :WORDS]
    test_hashes = np.vstack([pool.hash(variants[block].signatures()) for block in blocks(np.arange(len(variants)))])
    suspects, matches = _matched(copies.nearest_among(hashes, test_hashes))

    distances = np.empty(len(suspects), np.float32)
    for places, (images, _) in zip(blocks(np.arange(len(suspects))), pool.read(blocks(suspects)), strict=True):
        distances[places] = pool.image_distances(images, variants[matches[places]])
    copied = np.isfinite(distances)

    # A domain may be rare in the pool and common among the test images, so both give neighbours.
    for unsure in pool.in_rounds(np.flatnonzero(copied & (distances > pool.limits.tiny))):
        rows = suspects[unsure]
        to_pool = pool.neighbour_distances(rows, copies.neighbours(hashes[rows], hashes), pool.signatures)
        in_tests = copies.neighbours(hashes[rows], test_hashes)
        to_tests = pool.neighbour_distances(rows, in_tests, lambda wanted: variants[wanted].signatures())
        to_near = torch.from_numpy(np.sort(np.hstack([to_pool, to_tests]))[:, : copies.NEIGHBOURS])
        to_match = torch.from_numpy(distances[unsure])
        in_clump = to_match <= copies.clump_radius(to_near, pool.limits)
        copied[unsure] = (in_clump | copies.stand_out(to_match, to_near, pool.limits)).numpy()
    found = np.full(len(hashes), NO_MATCH, row_type(len(variants)))
    found[suspects[copied]] = matches[copied]
    return found


def _matched(matches: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have a match, and theirs."""
    rows = np.flatnonzero(matches != NO_MATCH)
    return rows, matches[rows]


class _Detector:
    """Hashes and compares the images of one pool, by their thumbnails or else by their embeddings."""

    def __init__(self, features: Features, by_thumbnail: bool, crew: Crew) -> None:
        self._features, self._by_thumbnail = features, by_thumbnail
        self.limits = THUMBNAILS if by_thumbnail else EMBEDDINGS
        images, texts = next(self.read([features.shuffled(features.seed, SAMPLE)]))
        self._sample = images.signatures()
        self.hash, hash_caption = SignHash(self._sample), SignHash(texts, words=1)

        def words(rows: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
            for images, texts in self.read(rows):
                yield np.hstack([self.hash(images.signatures()), hash_caption(texts)])

        self.hashes = for_each_row(features, words, crew)  # the WORDS of its image, and one of its caption

    def in_rounds(self, suspects: np.ndarray) -> list[np.ndarray]:
        size = max(SUSPECTS_PER_ROUND, len(self.hashes) // MOST_ROUNDS)
        return [suspects[start : start + size] for start in range(0, len(suspects), size)]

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
