"""Coverage: the few pairs from which the target's part of the pool is best learned.

1. `reach` finds the pool pairs that are about as near to a target pair as that pair's nearest neighbours are.
2. `regions` groups the target by its images, and `quotas` gives each group its share of the budget.
3. Within a region, `pick` keeps taking the pair that most improves a ridge regression from image to
   caption on all the region's pairs. A repeat of what is taken adds nothing, and a wrong caption does harm.

Pairs are (images, texts) of unit embeddings. The distance of two pairs is 2 − image cosine − text cosine.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from clipsieve.methods.blockwise import join_blocks
from clipsieve.methods.caption_fit import RANDOM_CAPTIONS, lowest_good_fit

Pairs = tuple[Tensor, Tensor]

NEIGHBOUR = 5  # the pool pair whose distance says what "near" means for a target pair
CAPTION_SHARPNESS = 10.0  # the inverse temperature at which a target caption spreads its weight
EVEN_WEIGHT = 16.0  # in target pairs, spread over a whole region: a small target misses classes that matter
RIDGE = 2.0  # in pairs
INTERCEPT = 0.1


def survey(target: Pairs, pool: Iterable[Pairs], pool_size: int) -> list[np.ndarray]:
    """All that `reach` needs of one piece of the pool, which comes block by block.

    For each of its pairs: the nearest target pair, and their similarity and image cosine. For each target pair: its
    highest similarities and image cosines. And the sum of the piece's pairs.
    """
    best = best_images = target[0].new_empty(len(target[0]), 0)
    total = torch.zeros_like(torch.cat(target, 1)[0]).double()  # in double, so that the pairs' order leaves no trace

    def matches() -> Iterator[np.ndarray]:
        nonlocal best, best_images
        for images, texts in pool:
            cosines = target[0] @ images.T
            similarities = torch.addmm(cosines, target[1], texts.T)
            best, best_images = _largest(best, similarities), _largest(best_images, cosines)
            total.add_(torch.cat([images, texts], 1).sum(0, dtype=torch.float64))
            highest, rows = similarities.max(0)
            yield torch.stack([highest, cosines.gather(0, rows[None])[0], rows.to(highest)], 1).cpu().numpy()

    return [join_blocks(matches(), pool_size), best.cpu().numpy(), best_images.cpu().numpy(), total.cpu().numpy()]


def reach(
    target: Pairs, surveys: Iterable[Sequence[np.ndarray]], pool_size: int, mean: Tensor | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each pool pair, its nearest target pair and its closeness: 1 like a neighbour, 0 at the edge of reach.

    The edge lies at twice a neighbour's distance, but no more than halfway to the average pool pair: when pool and
    target differ in style, all distances are large and alike. If the pool lacks a target pair's domain, its
    neighbours are unrelated pairs. A pool image must then also lie halfway from the average to the target's own images.
    `mean` is the average pair, image beside text, if the surveys are only of the nearer part of a pool.
    """
    anchors, width = torch.cat(target, 1), target[0].shape[1]
    best = best_images = torch.empty(len(anchors), 0)
    total = torch.zeros(anchors.shape[1], dtype=torch.float64)

    def matches() -> Iterator[np.ndarray]:
        nonlocal best, best_images
        for found, *summaries in surveys:
            similarities, cosines, sums = map(torch.from_numpy, summaries)
            best, best_images = _largest(best, similarities), _largest(best_images, cosines)
            total.add_(sums)
            yield found

    similarity, image_cosine, nearest = torch.from_numpy(join_blocks(matches(), pool_size)).T
    nearest, mean = nearest.int(), (total / pool_size if mean is None else mean).to(anchors)
    neighbour, average = best[:, -1], (anchors @ mean).cpu()
    span = torch.minimum(2 - neighbour, (neighbour - average) / 2).clamp(min=1e-4)
    closeness = 1 - (neighbour[nearest] - similarity) / span[nearest]

    own = _largest(target[0] @ target[0].T)[:, -1].cpu()
    image_span = ((own - (target[0] @ mean[:width]).cpu()) / 2).clamp(min=1e-4)
    lacking = best_images[:, -1] < own - image_span
    by_image = 1 - (own[nearest] - image_cosine) / image_span[nearest]
    return nearest.numpy(), torch.where(lacking[nearest], torch.minimum(closeness, by_image), closeness).numpy()


def regions(images: Tensor, count: int) -> np.ndarray:
    """A region number for each target image. Captions play no part, so look-alike classes share a region."""
    if min(count, len(images)) < 2:
        return np.zeros(len(images), np.int64)
    distances = torch.cdist(images, images).cpu().numpy()[np.triu_indices(len(images), 1)]
    return np.asarray(fcluster(linkage(distances, "ward"), count, "maxclust") - 1)


def quotas(shares: np.ndarray, sizes: np.ndarray, budget: int, taken: np.ndarray | None = None) -> np.ndarray:
    """The budget in proportion to `shares`. What a group is too small to take goes to the others."""
    sizes = np.minimum(sizes, budget)
    groups = sizes.cumsum().searchsorted(in_turns(shares, sizes, taken)[:budget], "right")
    return np.bincount(groups, minlength=len(sizes))


def in_turns(shares: np.ndarray, sizes: np.ndarray, taken: np.ndarray | None = None) -> np.ndarray:
    """The order in which groups, laid end to end, take turns in proportion to `shares`.

    `taken` counts the turns that each has had already. They are no part of `sizes`, and those that had fewest catch up.
    """
    taken = np.zeros_like(sizes) if taken is None else taken
    turns = ((had + np.arange(size) + 0.5) / share for share, size, had in zip(shares, sizes, taken, strict=True))
    return np.argsort(join_blocks(turns, sizes.sum()), kind="stable")


def pick(pairs: Pairs, target_texts: Tensor, count: int, taken: Sequence[int] = ()) -> np.ndarray:
    """`count` rows of one region's pairs: those `taken`, then the best. Those with a doubtful caption come last."""
    doubted = doubtful(pairs).cpu().numpy()
    doubted[list(taken)] = False
    trusted = np.flatnonzero(~doubted)
    images, texts = pairs[0][trusted], pairs[1][trusted]
    weights, first = caption_weights(texts, target_texts), trusted.searchsorted(taken).tolist()
    picks = most_instructive((images, texts), weights, min(count, len(trusted)), first)
    return np.concatenate([trusted[picks], np.flatnonzero(doubted)])[:count]


def doubtful(pairs: Pairs) -> Tensor:
    """Hygiene's caption check against the region's own captions, which finds swaps between look-alike classes."""
    even = torch.ones_like(pairs[0][:, 0])
    C, G = _gram(pairs[0], even) + INTERCEPT, _gram(pairs[1], even)
    inverse = torch.linalg.inv(C + RIDGE * even.diag())
    from_others = even.diag() - inverse / inverse.diagonal()[:, None]  # predicts each caption, leaving it out
    products = from_others @ G
    fits = products / (torch.linalg.vecdot(products, from_others)[:, None] * G.diagonal()).clamp(min=1e-12).sqrt()
    rows = torch.arange(len(fits))[:, None]
    chance = fits[rows, (rows + 1 + torch.arange(RANDOM_CAPTIONS)) % len(fits)]
    return fits.diagonal() < lowest_good_fit(fits.diagonal(), chance.flatten())


def caption_weights(texts: Tensor, target_texts: Tensor) -> Tensor:
    """Weights, with a mean of 1, under which the captions are about as frequent as in the target."""
    pool, target = (F.normalize(captions - captions.mean(0), eps=1e-4) for captions in (texts, target_texts))
    weights = (CAPTION_SHARPNESS * pool @ target.T).softmax(0).sum(1) + EVEN_WEIGHT / len(texts)
    return weights / weights.mean()


def most_instructive(pairs: Pairs, weights: Tensor, count: int, taken: Sequence[int] = ()) -> np.ndarray:
    """Greedy forward selection for the weighted squared error over all pairs, with exact gains, after those `taken`.

    C is the posterior covariance of the predictions, and G the Gram matrix of the residuals r. Taking pair j moves
    r_i by −r_j C_ij / (C_jj + ridge_j), so each pick is a few passes over two n × n matrices.
    """
    C, G = _gram(pairs[0], weights) + INTERCEPT, _gram(pairs[1], weights)
    ridge = RIDGE / weights.sqrt()  # a pair of a class that the pool lacks counts for more
    barred, product, rows = torch.zeros_like(weights), torch.empty_like(C), []
    for turn in range(count):
        spread = C.diagonal() + ridge
        if turn < len(taken):
            row = taken[turn]
        else:
            agreement = torch.mul(C, G, out=product) @ weights
            overshoot = torch.mul(C, C, out=product) @ weights * G.diagonal() / spread
            row = int(((2 * agreement - overshoot) / spread + barred).argmax())
        rows.append(row)
        barred[row] = -torch.inf
        step = C[row] / spread[row]
        change = torch.stack([step, G[row] - step * G[row, row] / 2])
        C.addr_(step, C[row].clone(), alpha=-1)
        G.addmm_(change.T, change.flip(0), alpha=-1)
    return np.array(rows, dtype=np.int64)


def _largest(*parts: Tensor) -> Tensor:
    """The NEIGHBOUR largest values of each row, over all parts."""
    values = torch.cat(parts, 1)
    return values.topk(min(NEIGHBOUR, values.shape[1])).values


def _gram(vectors: Tensor, weights: Tensor) -> Tensor:
    """Of the centred vectors, scaled to a mean square of 1."""
    centred = vectors - weights @ vectors / len(vectors)
    gram = centred @ centred.T
    return gram / (weights @ gram.diagonal() / len(vectors)).clamp(min=1e-8)
