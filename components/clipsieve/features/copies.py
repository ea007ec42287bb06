"""Duplicates within a pool, and copies of test images in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.batches import blocks, by_row, unit_embeddings
from clipsieve.features.stored import ROWS_PER_GATHER, Features
from clipsieve.methods import copies
from clipsieve.methods.copies import NO_MATCH, WORDS, Limits, SignHash

SAMPLE = 2048  # images that clear the look-alikes of a common domain, so that few need their neighbours read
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

    @property
    def limits(self) -> Limits:
        return copies.EMBEDDINGS if self.thumbnails is None else copies.THUMBNAILS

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
    image_hash, text_hash = SignHash(sample.signatures()), SignHash(sample_texts, words=1)
    pairs = images_and_texts(features, sweep, thumbnails)
    hashes = by_row(sweep, (np.hstack([image_hash(x.signatures()), text_hash(y)]) for x, y in pairs))
    earlier = copies.nearest_earlier(hashes)

    rows, originals = np.flatnonzero(earlier != NO_MATCH), np.arange(len(features))
    distances = _pair_distances(features, rows, earlier[rows], sample)
    same = distances <= sample.limits.rounding
    originals[rows[same]] = earlier[rows[same]]

    rows = rows[~same & np.isfinite(distances)]
    near = copies.neighbours(hashes[rows, :WORDS], hashes[:, :WORDS])
    to_near = _distances_to(features, rows, near, thumbnails)
    radius = copies.clump_radius(torch.from_numpy(to_near), sample.limits).numpy()
    # Among look-alikes the likest hash need not be the nearest image, so a neighbour in the clump comes first.
    twins = (to_near <= radius[:, None]) & (near < rows[:, None]) & (hashes[near, WORDS] == hashes[rows, WORDS, None])
    partners = np.where(twins.any(1), near[np.arange(len(rows)), twins.argmax(1)], earlier[rows])
    found = _pair_distances(features, rows, partners, sample) <= radius
    originals[rows[found]] = partners[found]
    while (originals[originals] != originals).any():  # a copy of a copy
        originals = originals[originals]
    return originals


def find_copies(features: Features, tests: Images) -> np.ndarray:
    """For each row, the row of `tests` that its image copies, or NO_MATCH. Captions play no part."""
    turned = copies.orientations(tests.thumbnails) if features.has_images and tests.thumbnails is not None else None
    known, thumbnails = Images(tests.embeddings, turned), turned is not None
    sample, _ = _sample(features, thumbnails)
    hashed, sweep = SignHash(sample.signatures()), blocks(features.as_stored())
    hashes = by_row(sweep, (hashed(images.signatures()) for images, _ in images_and_texts(features, sweep, thumbnails)))
    known_hashes = np.vstack([hashed(known[block].signatures()) for block in blocks(np.arange(len(known)))])
    matches, distances = copies.nearest_among(hashes, known_hashes), np.full(len(features), np.inf, np.float32)
    suspects = blocks(np.flatnonzero(matches != NO_MATCH))
    for block, (images, _) in zip(suspects, images_and_texts(features, suspects, thumbnails), strict=True):
        distances[block] = _copy_distances(images, known[matches[block]], sample)

    # A domain may be rare in the pool and common among the test images, so both give neighbours.
    rows = np.flatnonzero(np.isfinite(distances) & (distances > sample.limits.tiny))
    in_pool = _distances_to(features, rows, copies.neighbours(hashes[rows], hashes), thumbnails)
    in_tests = _distances_to(features, rows, copies.neighbours(hashes[rows], known_hashes), thumbnails, known)
    to_match = torch.from_numpy(distances[rows])
    to_near = torch.from_numpy(np.sort(np.hstack([in_pool, in_tests]))[:, : copies.NEIGHBOURS])
    copied = copies.stand_out(to_match, to_near, sample.limits) | (
        to_match <= copies.clump_radius(to_near, sample.limits)
    )
    distances[rows[~copied.numpy()]] = np.inf
    return np.where(np.isfinite(distances), matches % len(tests), NO_MATCH)


def _sample(features: Features, thumbnails: bool) -> tuple[Images, Tensor]:
    return next(images_and_texts(features, [features.shuffled(features.seed)[:SAMPLE]], thumbnails))


def _pair_distances(features: Features, rows: np.ndarray, partners: np.ndarray, sample: Images) -> np.ndarray:
    """`_copy_distances` of pairs of the pool, and ∞ also where their captions differ."""
    distances, thumbnails = np.full(len(rows), np.inf, np.float32), sample.thumbnails is not None
    sides = (images_and_texts(features, blocks(side), thumbnails) for side in (rows, partners))
    for places, (images, texts), (others, other_texts) in zip(blocks(np.arange(len(rows))), *sides, strict=True):
        same = np.flatnonzero(torch.linalg.vecdot(texts, other_texts) >= SAME_CAPTION)
        distances[places[same]] = _copy_distances(images[same], others[same], sample)
    return distances


def _copy_distances(first: Images, second: Images, sample: Images) -> np.ndarray:
    """Row by row, and ∞ where the two are no copies whatever their true neighbours are."""
    signatures, limits = first.signatures(), first.limits
    distances = (signatures - second.signatures()).norm(dim=1)
    possible = distances <= limits.never
    unsure = possible & (distances > limits.tiny)
    to_sample = torch.cdist(signatures[unsure], sample.signatures())
    possible[unsure] = copies.stand_out(distances[unsure], to_sample, limits)
    if first.thumbnails is not None:
        cosines = torch.linalg.vecdot(first.embeddings, second.embeddings.float())
        possible &= torch.from_numpy(first.thumbnails.std((1, 2)) >= BLANK) | (cosines >= SAME_BLANK_IMAGE)
    return torch.where(possible, distances, torch.inf).numpy()


def _distances_to(
    features: Features, rows: np.ndarray, near: np.ndarray, thumbnails: bool, among: Images | None = None
) -> np.ndarray:
    """From each of `rows` to its row of `near`, which are rows of `among` or else of `features`; ∞ for NO_MATCH."""

    def signatures(wanted: np.ndarray) -> Tensor:
        if thumbnails:
            return copies.thumbnail_signatures(features.thumbnails(wanted))
        return next(unit_embeddings(features, [wanted]))[0]

    distances = np.empty(near.shape, np.float32)
    for start in range(0, len(rows), step := ROWS_PER_GATHER // copies.NEIGHBOURS):
        part = slice(start, start + step)
        wanted, places = np.unique(near[part], return_inverse=True)
        others = among[wanted].signatures() if among else signatures(wanted)
        distances[part] = (others[torch.from_numpy(places)] - signatures(rows[part])[:, None]).norm(dim=2).numpy()
    return np.where(near == NO_MATCH, np.inf, distances)
