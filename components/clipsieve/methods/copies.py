"""Finds copies of images in time N log N.

An image's *signature* is its thumbnail or, without one, its unit embedding. Signs of random projections turn that into
256 bits. Sorting by the bits, in several ways, puts copies side by side, and each image keeps the one neighbour with
the fewest differing bits. The signatures themselves then decide: images of one modality look alike, so copies must be
much nearer to each other than to their other neighbours.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

WORDS = 4  # of 64 bits
WINDOW = 6  # places on each side in a sorted order
MOST_DIFFERING_BITS = 32
NO_MATCH = -1

CROWD = 16  # an image's surroundings are as far away as this many other images
SHARE_OF_SURROUNDINGS = 0.25
NEIGHBOURS = 24  # that the hashes name, of which the signatures then show the nearest
GAP = 2.5  # the ratio of two successive neighbours' distances that ends a clump; even steps give at most 2

_ROW_BITS = 40  # a match is packed as its differing bits, then its row, so that the smallest is the best
_ROWS_AT_ONCE = 4096
_UNMATCHED = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Limits:
    """Distances between signatures."""

    rounding: float  # up to here, two images are the same
    tiny: float  # up to here, only the steps of a series, such as a scan's slices, are not copies
    never: float  # beyond this, they are not copies


THUMBNAILS = Limits(rounding=0.05, tiny=0.75, never=3.5)  # root mean square, in grey levels
EMBEDDINGS = Limits(rounding=0.005, tiny=0.04, never=0.25)


def thumbnail_signatures(thumbnails: np.ndarray) -> Tensor:
    pixels = torch.tensor(thumbnails).flatten(1).float()
    return pixels / pixels.shape[1] ** 0.5


def orientations(thumbnails: np.ndarray) -> np.ndarray:
    """All of them as they are, then all in each of the seven other ways to flip and turn a square."""
    turned = [np.rot90(side, turns, (1, 2)) for side in (thumbnails, thumbnails[:, :, ::-1]) for turns in range(4)]
    return np.concatenate(turned)


def stand_out(distances: Tensor, to_others: Tensor, limits: Limits) -> Tensor:
    """Which `distances` are small against their row of distances to other images. ∞ there stands for no image."""
    known = to_others.isfinite().sum(1, keepdim=True)
    nearest = to_others.topk(min(CROWD, to_others.shape[1]), largest=False).values
    surroundings = nearest.gather(1, (known - 1).clamp(0, CROWD - 1))[:, 0]
    # Surroundings that are tiny themselves are more copies of the image, and say nothing of its look-alikes.
    return (
        (distances <= limits.tiny) | (distances <= SHARE_OF_SURROUNDINGS * surroundings) | (surroundings <= limits.tiny)
    )


def clump_radius(to_neighbours: Tensor, limits: Limits) -> Tensor:
    """For each row of distances to an image's neighbours, how far its copies reach.

    Copies form a clump with a gap around it. Look-alikes, and the slices of a scan, recede step by step.
    """
    rising = F.pad(to_neighbours.sort().values, (0, 1), value=torch.nan)
    before_gap = (rising[:, 1:] >= GAP * rising[:, :-1]) & (rising[:, :-1] <= limits.never)
    radius = torch.where(before_gap, rising[:, :-1], 0).amax(1) + limits.rounding
    farthest = rising[:, -2]
    return torch.where(farthest <= limits.tiny, limits.tiny, radius)  # a clump too large for its edge to be in sight


class SignHash:
    """Vectors as rows of 64-bit words, which differ in few bits where the vectors are near."""

    def __init__(self, sample: Tensor, words: int = WORDS) -> None:
        self._centre = sample.mean(0)
        self._planes = torch.randn(sample.shape[1], 64 * words, generator=torch.Generator().manual_seed(0))

    def __call__(self, vectors: Tensor) -> np.ndarray:
        signs = ((vectors - self._centre) @ self._planes > 0).numpy()
        return np.packbits(signs, axis=1).view(np.uint64)


def nearest_earlier(hashes: np.ndarray) -> np.ndarray:
    """For each row, an earlier row with a like hash, or NO_MATCH. A word after the first four only breaks ties."""
    best = np.full(len(hashes), _UNMATCHED)
    by_last_word = np.argsort(hashes[:, -1], kind="stable")
    for keys in _sort_keys(hashes):
        order = by_last_word[np.argsort(keys[by_last_word], kind="stable")]
        words = np.ascontiguousarray(hashes[order].T)
        for gap in range(1, WINDOW + 1):
            near, bits = _near(words[:, gap:], words[:, :-gap])
            first, second = order[near], order[near + gap]
            np.minimum.at(best, np.maximum(first, second), bits << _ROW_BITS | np.minimum(first, second))
    return _rows(best)


def nearest_among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row, a row of `others` with a like hash, or NO_MATCH."""
    best, words, other_words = np.full(len(hashes), _UNMATCHED), hashes.T.copy(), others.T.copy()
    for keys, other_keys in zip(_sort_keys(hashes), _sort_keys(others), strict=True):
        order = np.argsort(other_keys, kind="stable")
        places = np.searchsorted(other_keys[order], keys)
        for gap in range(-WINDOW, WINDOW):
            rows = order.take(places + gap, mode="clip")
            near, bits = _near(words, other_words.take(rows, axis=1))
            best[near] = np.minimum(best[near], bits << _ROW_BITS | rows[near])
    return _rows(best)


def neighbours(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row, the NEIGHBOURS rows of `others` with the likest hashes, however unlike; NO_MATCH if too few.

    They are the best of those beside it in each sorted order, so a rare domain's are found in a pool of any size.
    """
    best, gaps = np.full((len(hashes), NEIGHBOURS), _UNMATCHED), np.arange(-NEIGHBOURS, NEIGHBOURS)
    for turn in range(0, 32, 8) if len(hashes) else ():
        for keys, other_keys in zip(_sort_keys(hashes, turn), _sort_keys(others, turn), strict=True):
            order = np.argsort(other_keys, kind="stable")
            places = np.searchsorted(other_keys[order], keys)
            for start in range(0, len(hashes), _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                rows = order.take(places[part, None] + gaps, mode="wrap")
                bits = np.bitwise_count(others[rows] ^ hashes[part, None]).sum(2, dtype=np.int64)
                found = np.sort(np.hstack([best[part], bits << _ROW_BITS | rows]))
                found[:, 1:][found[:, 1:] == found[:, :-1]] = _UNMATCHED
                best[part] = np.sort(found)[:, :NEIGHBOURS]
    return _rows(best)


def _sort_keys(hashes: np.ndarray, turn: int = 0) -> Iterator[np.ndarray]:
    """Each key starts with other bits, and so do those of each `turn`."""
    for word in hashes.T[:WORDS]:
        for key in (word, word.byteswap()):
            yield key << turn | key >> 64 - turn


def _near(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns in which two arrays of words differ by few bits, and by how many."""
    bits = np.zeros(first.shape[1], np.uint16)
    for one, other in zip(first, second, strict=True):
        bits += np.bitwise_count(one ^ other)
    near = np.flatnonzero(bits <= MOST_DIFFERING_BITS)
    return near, bits[near].astype(np.int64)


def _rows(matches: np.ndarray) -> np.ndarray:
    return np.where(matches == _UNMATCHED, NO_MATCH, matches & (1 << _ROW_BITS) - 1)
