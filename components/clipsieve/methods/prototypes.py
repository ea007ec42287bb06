"""Prototypes of image-text pairs, after PDS (Choi et al., arXiv 2602.19756).

Images and texts are clustered apart. A *cell* is the set of pairs that one image cluster shares with one text cluster,
and a prototype is the mean of a cell. The vectors are read block by block, so only a few numbers per pair are held.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from clipsieve.methods.blockwise import join_blocks
from clipsieve.methods.kmeans import fit_centres, nearest_centre, sample_size

# Gives the unit image and text vectors of these rows, in order, a block at a time.
Read = Callable[[np.ndarray], Iterator[tuple[Tensor, Tensor]]]

REACH_QUANTILE = 0.99


@dataclass(frozen=True)
class Prototypes:
    """Largest first. No two share a pair."""

    image: Tensor
    text: Tensor
    members: list[np.ndarray]  # the rows behind each, in the order that they were given
    pair_rows: np.ndarray  # the member nearest each prototype, by image and text together
    caption_rows: np.ndarray  # the member whose caption is nearest each text prototype
    matched: int  # how many come from the one-to-one matching
    reach: float  # the distance, as 1 − cosine, within which nearly all members' images lie from their prototype


def best_aligned(cosines: np.ndarray, domains: np.ndarray, drop: float, at_least: int) -> np.ndarray:
    """A mask that drops the share `drop` with the lowest cosines of each domain, or as much as leaves `at_least`.

    The paper cuts all pairs at one cosine, which erases a domain that the model is weak in.
    """
    order, sizes = np.lexsort((cosines, domains)), np.bincount(domains)
    quantiles = join_blocks(((np.arange(size) + 0.5) / size for size in sizes if size), len(order))
    dropped = min(round(drop * len(cosines)), len(cosines) - at_least)
    keep = np.ones(len(cosines), bool)
    keep[order[np.argsort(quantiles, kind="stable")[:dropped]]] = False
    return keep


def find_prototypes(read: Read, rows: np.ndarray, count: int) -> Prototypes:
    """Exactly `count` prototypes of `rows`, which are at least as many and in random order."""
    sample, centres = rows[: sample_size(count)], []
    for side in (0, 1):  # images, then texts
        vectors_of_side = join_blocks((pairs[side].numpy() for pairs in read(sample)), len(sample))
        centres.append(fit_centres(torch.from_numpy(vectors_of_side), count))
    clusters = (np.stack(list(map(nearest_centre, pairs, centres)), 1).astype(np.int32) for pairs in read(rows))
    image_labels, text_labels = join_blocks(clusters, len(rows)).T
    members, matched = choose_cells(image_labels, text_labels, count)
    members = [rows[cell] for cell in members]
    sizes = [len(cell) for cell in members]
    member_rows, owners = np.concatenate(members), torch.from_numpy(np.repeat(np.arange(count, dtype=np.int32), sizes))

    def owned_blocks() -> Iterator[tuple[Tensor, Tensor]]:
        done = 0
        for image, text in read(member_rows):
            yield owners[done : done + len(image)], torch.stack([image, text], 1)
            done += len(image)

    sums = torch.zeros(count, 2, next(read(rows[:1]))[0].shape[1])
    for owner, vectors in owned_blocks():
        sums.index_add_(0, owner, vectors)
    means = sums / torch.tensor(sizes)[:, None, None]
    directions = F.normalize(means, dim=2)
    to_own = (torch.linalg.vecdot(vectors, directions[owner]).numpy() for owner, vectors in owned_blocks())
    cosines = join_blocks(to_own, len(member_rows))

    def best_members(scores: np.ndarray) -> np.ndarray:
        by_cell = np.split(scores, np.cumsum(sizes)[:-1])
        return np.array([cell[own.argmax()] for cell, own in zip(members, by_cell, strict=True)])

    reach = float(np.quantile(1 - cosines[:, 0], REACH_QUANTILE))
    pair_rows, caption_rows = best_members(cosines.sum(1)), best_members(cosines[:, 1])
    return Prototypes(means[:, 0], means[:, 1], members, pair_rows, caption_rows, matched, reach)


def match_clusters(shared: np.ndarray) -> np.ndarray:
    """A mask of the one-to-one matches that share the most pairs in all, less those that share none."""
    matches = np.zeros(shared.shape, bool)
    matches[linear_sum_assignment(shared, maximize=True)] = True
    return matches & (shared > 0)


def choose_cells(image_labels: np.ndarray, text_labels: np.ndarray, count: int) -> tuple[list[np.ndarray], int]:
    """The positions of the pairs in each of `count` cells, largest first, and how many of the cells are matches.

    The paper fills an empty match with its two centres, which pairs an image with an unrelated caption. Here its place
    goes to the largest cell of a cluster that has no prototype yet.
    """
    labels = image_labels.astype(np.int64) * count + text_labels
    shared = np.bincount(labels, minlength=count**2).reshape(count, count)
    matches = match_clusters(shared)
    chosen = np.flatnonzero(matches).tolist()
    has_image, has_text = matches.sum(1) > 0, matches.sum(0) > 0
    spare = np.flatnonzero((shared > 0) & ~matches)
    spare = spare[np.argsort(-shared.ravel()[spare], kind="stable")]
    while len(chosen) < count and len(spare):
        best = int(np.argmin(has_image[spare // count] & has_text[spare % count]))
        chosen.append(spare[best])
        has_image[spare[best] // count] = has_text[spare[best] % count] = True
        spare = np.delete(spare, best)

    order = np.argsort(labels, kind="stable")
    ends, sizes = shared.cumsum(), shared.ravel()
    cells = [order[ends[label] - sizes[label] : ends[label]] for label in chosen]
    while len(cells) < count:  # k-means could not tell enough of the pairs apart
        cells.sort(key=len)
        cells += np.array_split(cells.pop(), 2)
    return sorted(cells, key=lambda cell: (-len(cell), cell[0])), int(matches.sum())
