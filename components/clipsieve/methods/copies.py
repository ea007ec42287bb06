"""What a copy of an image is, and how to search for one. Each use brings its own variants and limits.

An image's *signature* is a vector that copying hardly changes: its thumbnail or, without one, its unit embedding. Its
*variants* are the flips, turns or crops that count as copies too. Images of one modality look alike, so being near is
not enough: a copy must be much nearer than the image's other neighbours are.

There are two searches. The one by hashes takes time N log N, for a whole pool: signs of random projections turn each
signature into 256 bits, and sorting by the bits, in several ways, puts copies side by side. The exhaustive one is for
a few images, and also finds copies that were altered too much for their bits to agree.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipsieve.methods.blockwise import row_type

NO_MATCH = -1
GAP = 2.5  # the ratio of two successive neighbours' distances that ends a clump; even steps give at most 2

WORDS = 4  # of 64 bits, in a hash
WINDOW = 6  # places on each side in a sorted order
MOST_DIFFERING_BITS = 32
NEIGHBOURS = 24  # that the hashes name, of which the signatures then show the nearest

_ROW_BITS = 40  # a match is packed as its differing bits, then its row, so that the smallest is the best
_ROWS_AT_ONCE = 4096
_ROWS_IN_CACHE = 32768
_UNMATCHED = np.iinfo(np.int64).max


# Signatures and variants


def thumbnail_signatures(thumbnails: np.ndarray) -> Tensor:
    """The distance between two of these is the root mean square difference, in grey levels."""
    pixels = torch.tensor(thumbnails).flatten(1).float()
    return pixels / pixels.shape[1] ** 0.5


def pattern_signatures(thumbnails: Tensor) -> Tensor:
    """Blind to brightness and contrast. The product of two of these is the thumbnails' correlation."""
    pixels = thumbnails.flatten(-2).float()
    return F.normalize(pixels - pixels.mean(-1, keepdim=True), dim=-1)


def orientations(thumbnails: np.ndarray, quarter_turns: Sequence[int]) -> np.ndarray:
    """All of the thumbnails after each of these turns, then all of their mirror images after each."""
    sides = thumbnails, thumbnails[:, :, ::-1]
    return np.concatenate([np.rot90(side, turns, (1, 2)) for side in sides for turns in quarter_turns])


def middles(thumbnails: np.ndarray, crops: Sequence[tuple[float, float]]) -> Tensor:
    """Thumbnails × crops × height × width. A crop gives the shares of the width and the height that it keeps."""
    repeated = torch.from_numpy(thumbnails).float().expand(len(crops), -1, -1, -1)
    windows = F.pad(torch.tensor(crops).diag_embed(), (0, 1))
    grid = F.affine_grid(windows, list(repeated.shape), align_corners=False)
    return F.grid_sample(repeated, grid, "bicubic", "border", align_corners=False).transpose(0, 1)


# Telling a copy from a look-alike


@dataclass(frozen=True, kw_only=True)
class Limits:
    crowd: int  # an image's surroundings are as far away as this many other images
    share: float  # a copy is within this share of that distance
    rounding: float = 0  # up to this distance, two images are the same
    tiny: float = 0  # up to here, only the steps of a series, such as a scan's slices, are not copies
    never: float = torch.inf  # beyond this, they are not copies


def stand_out(distances: Tensor, to_others: Tensor, limits: Limits) -> Tensor:
    """Which `distances` are small against their row of distances to other images. ∞ there stands for no image."""
    known = to_others.isfinite().sum(1, keepdim=True)
    nearest = to_others.topk(min(limits.crowd, to_others.shape[1]), largest=False).values
    surroundings = nearest.gather(1, (known - 1).clamp(0, limits.crowd - 1))[:, 0]
    # Surroundings that are tiny themselves are more copies of the image, and say nothing of its look-alikes.
    return (distances <= limits.tiny) | (distances <= limits.share * surroundings) | (surroundings <= limits.tiny)


def clump_radius(to_neighbours: Tensor, limits: Limits) -> Tensor:
    """For each row of distances to an image's neighbours, how far its copies reach.

    Copies form a clump with a gap around it. Look-alikes, and the slices of a scan, recede step by step.
    """
    rising = to_neighbours.sort().values
    following = F.pad(rising[:, 1:], (0, 1), value=torch.nan)  # what follows the farthest is not known
    before_gap = (following >= GAP * rising) & (rising <= limits.never)
    radius = torch.where(before_gap, rising, 0).amax(1) + limits.rounding
    edge_out_of_sight = rising[:, -1] <= limits.tiny
    return torch.where(edge_out_of_sight, limits.tiny, radius)


# The exhaustive search


def most_similar(queries_VQD: Tensor, blocks_NWD: Iterable[Tensor], count: int) -> tuple[Tensor, np.ndarray]:
    """For each of Q queries, its `count` largest products with the images in the blocks, and those images' rows.

    Queries come in V variants, and a block's N images in W. The two variants that agree best count.
    """
    best, rows, seen = torch.empty(0), torch.empty(0, dtype=torch.long), 0
    for block_NWD in blocks_NWD:
        products_QN = torch.einsum("vqd,nwd->vqnw", queries_VQD, block_NWD).amax(0).amax(2)
        values, places = products_QN.topk(min(count, len(block_NWD)))
        best, rows = torch.cat([best, values], 1), torch.cat([rows, seen + places], 1)
        seen += len(block_NWD)
        best, kept = best.topk(min(count, seen))
        rows = rows.gather(1, kept)
    return best, rows.numpy()


# The search by hashes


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
    by_last_word = np.argsort(hashes[:, -1], kind="stable").astype(row_type(len(hashes)))
    for way in range(2 * WORDS):
        order = by_last_word[np.argsort(_sort_keys(hashes, way)[by_last_word], kind="stable")]
        for start in range(0, len(order), _ROWS_IN_CACHE):
            rows = order[start : start + _ROWS_IN_CACHE + WINDOW]
            words = np.ascontiguousarray(hashes.take(rows, axis=0).T)
            for gap in range(1, WINDOW + 1):
                near, bits = _near(words[:, gap:], words[:, :-gap])
                first, second = rows[near], rows[near + gap]
                np.minimum.at(best, np.maximum(first, second), bits << _ROW_BITS | np.minimum(first, second))
    return _rows(best)


def nearest_among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row, a row of `others` with a like hash, or NO_MATCH."""
    best, other_words = np.full(len(hashes), _UNMATCHED), others.T.copy()
    for order, places in _sorted_orders(hashes, others):
        for start in range(0, len(hashes), _ROWS_IN_CACHE):
            part = slice(start, start + _ROWS_IN_CACHE)
            its_best, words = best[part], hashes[part].T.copy()
            for gap in range(-WINDOW, WINDOW):
                rows = order.take(places[part] + gap, mode="clip")
                near, bits = _near(words, other_words.take(rows, axis=1))
                its_best[near] = np.minimum(its_best[near], bits << _ROW_BITS | rows[near])
    return _rows(best)


def neighbours(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row, the NEIGHBOURS rows of `others` with the likest hashes, however unlike; NO_MATCH if too few.

    They are the best of those beside it in each sorted order, so a rare domain's are found in a pool of any size.
    """
    best, gaps = np.full((len(hashes), NEIGHBOURS), _UNMATCHED), np.arange(-NEIGHBOURS, NEIGHBOURS)
    for rotation in range(0, 32, 8) if len(hashes) else ():
        for order, places in _sorted_orders(hashes, others, rotation):
            for start in range(0, len(hashes), _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                rows = order.take(places[part, None] + gaps, mode="wrap")
                bits = np.bitwise_count(others[rows] ^ hashes[part, None]).sum(2, dtype=np.int64)
                found = np.sort(np.hstack([best[part], bits << _ROW_BITS | rows]))
                found_twice = found[:, 1:] == found[:, :-1]
                found[:, 1:][found_twice] = _UNMATCHED
                best[part] = np.sort(found)[:, :NEIGHBOURS]
    return _rows(best)


def _sorted_orders(hashes: np.ndarray, others: np.ndarray, rotation: int = 0) -> Iterator[tuple[np.ndarray, ...]]:
    """For each way to sort `others`: their order, and the place in it where each of `hashes` would stand."""
    for way in range(2 * WORDS):
        keys = _sort_keys(others, way, rotation)
        order = np.argsort(keys, kind="stable").astype(row_type(len(others)))
        keys.sort()
        yield order, np.searchsorted(keys, _sort_keys(hashes, way, rotation))


def _sort_keys(hashes: np.ndarray, way: int, rotation: int = 0) -> np.ndarray:
    """The keys of each way start with other bits, and so do those of each `rotation`."""
    word = hashes[:, way // 2]
    keys = word.byteswap() if way % 2 else word.copy()
    if rotation:
        wrapped = keys >> (64 - rotation)
        keys <<= rotation
        keys |= wrapped
    return keys


def _near(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns in which two arrays of words differ by few bits, and by how many."""
    bits = np.zeros(first.shape[1], np.uint16)
    for one, other in zip(first, second, strict=True):
        bits += np.bitwise_count(one ^ other)
    near = np.flatnonzero(bits <= MOST_DIFFERING_BITS)
    return near, bits[near].astype(np.int64)


def _rows(matches: np.ndarray) -> np.ndarray:
    """In place."""
    unmatched = matches == _UNMATCHED
    matches %= 1 << _ROW_BITS
    matches[unmatched] = NO_MATCH
    return matches
