"""Finds copies of images in time N log N.

An image's *signature* is its thumbnail or, without one, its unit embedding. Signs of random projections turn that into
256 bits. Sorting by the bits, in several ways, puts copies side by side, and each image keeps the one neighbour with
the fewest differing bits. `are_copies` then decides on the signatures themselves.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

WORDS = 4  # of 64 bits
WINDOW = 6  # places on each side in a sorted order
MOST_DIFFERING_BITS = 32
NO_MATCH = -1

CROWD = 16  # an image's surroundings are as far away as this many images of a random sample
SHARE_OF_SURROUNDINGS = 0.25

_ROW_BITS = 40  # a match is packed as its differing bits, then its row, so that the smallest is the best
_UNMATCHED = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Limits:
    """Distances between signatures: up to `always` they are copies, and beyond `never` they are not."""

    always: float
    never: float


THUMBNAILS = Limits(always=0.75, never=3.5)  # root mean square, in grey levels
EMBEDDINGS = Limits(always=0.005, never=0.25)


def thumbnail_signatures(thumbnails: np.ndarray) -> Tensor:
    pixels = torch.tensor(thumbnails).flatten(1).float()
    return pixels / pixels.shape[1] ** 0.5


def are_copies(first: Tensor, second: Tensor, sample: Tensor, limits: Limits) -> Tensor:
    """Row by row. Images of one modality look alike, so copies must be much nearer than the others in `sample`."""
    distances = (first - second).norm(dim=1)
    copies = distances <= limits.always
    unsure = ~copies & (distances <= limits.never)
    surroundings = torch.cdist(first[unsure], sample).kthvalue(min(CROWD, len(sample) // 2 + 1)).values
    copies[unsure] = distances[unsure] <= SHARE_OF_SURROUNDINGS * surroundings
    return copies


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


def _sort_keys(hashes: np.ndarray) -> Iterator[np.ndarray]:
    for word in hashes.T[:WORDS]:
        yield word
        yield word.byteswap()


def _near(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns in which two arrays of words differ by few bits, and by how many."""
    bits = np.zeros(first.shape[1], np.uint16)
    for one, other in zip(first, second, strict=True):
        bits += np.bitwise_count(one ^ other)
    near = np.flatnonzero(bits <= MOST_DIFFERING_BITS)
    return near, bits[near].astype(np.int64)


def _rows(matches: np.ndarray) -> np.ndarray:
    return np.where(matches == _UNMATCHED, NO_MATCH, matches & (1 << _ROW_BITS) - 1)
